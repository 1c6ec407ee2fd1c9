"""The options of `predict`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from genobeam.errors import InputError, quote, suggest
from genobeam.inputs import numbers
from genobeam.options.groups import FromDatasetOptions
from genobeam.options.kinds import (
    MODEL,
    SCORING,
    START,
    WINDOW_SIZE,
    AnyCase,
    Names,
    Path,
    Whole,
    flag,
    names_of,
    option,
)
from genobeam.predict.models import names_a_function
from genobeam.predict.scores import SCORES, Script
from genobeam.tracks.spec import ClipRule, TransformName


def _scores(given: tuple[str, ...]) -> tuple[str, ...]:
    known = {name.lower(): name for name in SCORES}
    for name in given:
        if name.lower() not in known:
            raise ValueError(
                f"there is no score {quote(name)}.{suggest(name, SCORES)} The scores are "
                f"{', '.join(SCORES)}"
            )
    return tuple(dict.fromkeys(known[name.lower()] for name in given))


def _shifts(value: object) -> tuple[int, ...]:
    return tuple(dict.fromkeys(map(numbers.whole_number, names_of(value))))


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|mps|(gpu|cuda)(:\d{1,4})?", name):
        raise ValueError(f"{quote(name)} is not cpu, gpu, mps, or a GPU's number, as in gpu:1")
    return name


class PredictConfig(FromDatasetOptions):
    """The options of `predict`."""

    command: ClassVar[str] = "predict"

    model: Path = option(
        ...,
        (START, "MODEL"),
        "A SavedModel, a .keras file, a PyTorch export (.pt2), a TorchScript file, or "
        "module:function for a function that returns a torch.nn.Module. A model is code: use only "
        "one that you trust.",
        "input",
    )
    signature: str | None = option(
        None,
        (MODEL, "NAME"),
        "The SavedModel function to call. The default is serving_default, or else "
        "predict_on_batch.",
    )
    channels: Annotated[Literal["first", "last"], AnyCase] | None = option(
        None,
        (MODEL, "ORDER"),
        "Whether the model takes (batch, 4, length) or (batch, length, 4). The default is found "
        "from the model.",
    )
    outputs: Names = option(
        (),
        (MODEL, "NAMES"),
        "The model's outputs to use. The default is all of them.",
        repeats="joined",
    )
    targets: Path | None = option(
        None,
        (MODEL, "TABLE"),
        "The model's own targets table, which names its tracks, pairs their strands, and says how "
        "they were transformed.",
        "input",
    )
    rc: bool = option(
        False,
        (MODEL, ""),
        "Average the predictions for both strands. --targets or the dataset must say how the "
        "tracks pair.",
    )
    shifts: Annotated[tuple[int, ...], BeforeValidator(_shifts)] = option(
        (),
        (MODEL, "BP,..."),
        "Average over these shifts of the sequence, such as 0,1,-1. The default is 0.",
        repeats="joined",
    )
    splits: Names = option(
        (), (MODEL, "NAMES"), "The splits to predict. The default is all of them.", repeats="joined"
    )
    fit: bool = option(
        False,
        (MODEL, ""),
        "Crop each window around its centre, or pad it with N, to the length that the model takes.",
    )
    float32: bool = option(
        False,
        (MODEL, ""),
        "Store predictions as float32. The default is float16, unless the targets or the first "
        "predictions need float32.",
    )
    top_k: Whole | None = option(
        None,
        (MODEL, "K"),
        "For a classifier, write a table of the K highest-scoring classes of each record.",
        ge=1,
        excludes="scores",
    )
    batch_size: Whole | None = option(
        None,
        (MODEL, "N"),
        "How many records go through the model at once. The default makes a batch of about "
        "65,536 bases.",
        "run",
        ge=1,
        le=65536,
    )
    device: Annotated[str, AfterValidator(_device), AnyCase] | None = option(
        None,
        (MODEL, "NAME"),
        "Where the model runs: cpu, gpu, gpu:N, or mps for PyTorch on Apple's GPUs. By default "
        "TensorFlow takes a GPU if it finds one, and PyTorch takes the CPU.",
        "run",
    )
    scores: Annotated[Names, AfterValidator(_scores)] = option(
        (),
        (SCORING, "NAMES"),
        f"Score each variant, instead of storing its predictions. Any of {', '.join(SCORES)}.",
        repeats="joined",
    )
    transform: Annotated[TransformName, AnyCase] | None = option(
        None,
        (SCORING, "NAME"),
        "The arithmetic that made the model's targets, which is undone before scoring. The "
        "default comes from a dataset's targets.txt, or from the variants' preset.",
        needs="scores",
    )
    script: Annotated[Script, AnyCase] | None = option(
        None,
        (SCORING, "NAME"),
        "Whose scoring scripts to equal. The default is borzoi under the borzoi transform, and "
        "baskerville otherwise.",
        needs="scores",
    )
    clip: Annotated[ClipRule, AnyCase] | None = option(
        None,
        (SCORING, "RULE"),
        "Whether the targets table's clip column was soft or hard, as in build.",
        needs="scores",
    )
    tracks: Names = option(
        (),
        (SCORING, "NAMES"),
        "Score only these tracks, given by identifier or by position from 0.",
        repeats="joined",
        needs="scores",
    )
    genes: Path | None = option(
        None,
        (SCORING, "GTF"),
        "Also score each gene of this GTF or GFF3 file, over its exons and on its strand.",
        "input",
        needs="scores",
    )
    bin: Whole | None = option(
        None,
        (SCORING, "BP"),
        "Width of the model's bins in base pairs, for genes, local tracks and correlations. By "
        "default it comes from the dataset's preset, bin or crop, or from the model itself.",
        **WINDOW_SIZE,
    )
    indels: Annotated[Literal["average", "stitch"], AnyCase] | None = option(
        None,
        (SCORING, "HOW"),
        "Predict an indel with each of its flanks lined up, and either average the two scores or "
        "stitch the two predictions. By default baskerville averages, and Borzoi lines up neither.",
    )
    keep_predictions: bool = option(
        False, (SCORING, ""), "Store the predictions as well as the scores.", needs="scores"
    )

    @property
    def runs_users_code(self) -> bool:
        return names_a_function(self.model)

    def resolved(self) -> dict[str, Any]:
        """Adds the name of a model that is a function, which no file's content gives."""
        return super().resolved() | ({"model": self.model} if names_a_function(self.model) else {})

    @model_validator(mode="after")
    def _check_scores(self) -> Self:
        if self.indels == "average" and not self.scores:  # older manifests record stitch for all
            raise InputError("--indels has no effect without --scores.")
        for name in ("transform", "clip"):
            if self.is_set(name) and not self.targets:
                raise InputError(f"{flag(name)} has no effect without --targets.")
        if self.targets and not (self.scores or self.rc):
            raise InputError("--targets has no effect without --scores or --rc.")
        return self
