"""The options of `predict`."""

from typing import ClassVar

from genobeam.commands.derived.config import FromDatasetOptions
from genobeam.options.groups import MODEL, START
from genobeam.options.kinds import Names, Path, Whole, option


class PredictConfig(FromDatasetOptions):
    command: ClassVar[str] = "predict"

    model: Path = option(
        ..., (START, "DIR"), "A SavedModel. It is code: use only one that you trust.", "input"
    )
    signature: str | None = option(
        None,
        (MODEL, "NAME"),
        "The SavedModel function to call. The default is serving_default, or else "
        "predict_on_batch.",
    )
    outputs: Names = option(
        (), (MODEL, "NAMES"), "The model's outputs to use. The default is all of them."
    )
    splits: Names = option(
        (), (MODEL, "NAMES"), "The splits to predict. The default is all of them."
    )
    fit: bool = option(
        False,
        (MODEL, ""),
        "Crop each window around its centre, or pad it with N, to the length that the model takes.",
    )
    top_k: Whole | None = option(
        None, (MODEL, "K"), "Write a table of each record's K best classes.", ge=1
    )
    batch_size: Whole | None = option(
        None,
        (MODEL, "N"),
        "How many records go through the model at once. The default is as many as hold 65,536 "
        "bases.",
        "run",
        ge=1,
        le=65536,
    )
