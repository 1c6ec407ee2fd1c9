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
        None, (MODEL, "NAME"), "By default, serving_default or else predict_on_batch."
    )
    outputs: Names = option((), (MODEL, "NAMES"), "The outputs to store; by default, all.")
    splits: Names = option((), (MODEL, "NAMES"), "The splits to predict; by default, all.")
    fit: bool = option(False, (MODEL, ""), "Centre-crop, or pad with N, to the model's length.")
    top_k: Whole | None = option(
        None, (MODEL, "K"), "Write a table of each record's K best classes.", ge=1
    )
    batch_size: Whole | None = option(
        None,
        (MODEL, "N"),
        "By default, as many records as hold 65,536 bases.",
        "run",
        ge=1,
        le=65536,
    )
