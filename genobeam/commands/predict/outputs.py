"""Chooses a model's outputs, and finds out what their tracks are."""

import numpy as np

from genobeam.commands.predict.calling import Caller, Outputs
from genobeam.commands.predict.config import PredictConfig
from genobeam.core.arrays import Array
from genobeam.core.notes import Notes
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, counted, quote, some, suggest
from genobeam.tracks.table import TargetsTable

_REPEATABLE = 1e-5


def choose_outputs(
    caller: Caller,
    config: PredictConfig,
    table: TargetsTable | None,
    dataset: Manifest,
    sample: Array,
    notes: Notes,
) -> Outputs:
    """Completes the caller, and returns the outputs that it now gives for a sample."""
    first, again = (caller.call([caller.placed(sample)])[0] for _ in range(2))
    outputs = _usable(first, caller, config, notes)
    _check_repeatable(outputs, again)
    specs = list(table.tracks if table else dataset.tracks)
    for name, values in outputs.items():
        fits = [size == len(specs) for size in values.shape]
        is_settled = table is not None and len(set(fits)) == 2
        if values.ndim == 2 and (fits[0] if is_settled else caller.channels_first):
            caller.turned.add(name)
            outputs[name] = values.T
    tracks = {n: specs for n, values in outputs.items() if values.shape[-1:] == (len(specs),)}
    caller.kept = dict.fromkeys(outputs)
    if table and not tracks:
        name, rows = _subset(outputs, table, config, notes)
        caller.kept[name], tracks[name] = rows, specs
        outputs[name] = outputs[name].take(rows, axis=-1)
    if config.scores:
        outputs = _only_one(outputs, list(tracks if table else outputs), notes)
        caller.kept = {name: caller.kept[name] for name in outputs}
    if config.rc:
        caller.partners = {n: np.array([t.strand_pair for t in tracks[n]]) for n in tracks}
        if unpaired := [name for name in outputs if name not in tracks]:
            notes.warn(
                f"--rc takes every track of {some(unpaired)} to be unstranded. If some are pairs "
                "of strands, give the model's table with --targets."
            )
    return outputs


def _usable(outputs: Outputs, caller: Caller, config: PredictConfig, notes: Notes) -> Outputs:
    signature = caller.signature
    usable = {n: v for n, v in outputs.items() if v.dtype.kind in "biufV" and v.size}
    if not usable:
        raise InputError(f"{signature} has no numeric output with a row for each record.")
    for name in config.outputs:
        if name not in usable:
            raise InputError(
                f"{signature} has no numeric output {quote(name)} with a row for each record."
                f"{suggest(name, usable)} Give --outputs any of: {some(list(usable), 20)}."
            )
    offered = caller.model.loaded.functions[signature].outputs
    if not config.outputs and (others := sorted(offered.keys() - usable.keys())):
        notes.tell(f"Not stored, as they are no numbers for each record: {some(others)}.")
    return {name: usable[name] for name in config.outputs or usable}


def _check_repeatable(first: Outputs, again: Outputs) -> None:
    """Noise far too slight for validation to see could still swamp a variant's effect."""
    for name in first:
        one, other = (outputs[name].astype(np.float64) for outputs in (first, again))
        with np.errstate(invalid="ignore"):
            if np.abs(one - other).max() > _REPEATABLE * np.abs(one).max():
                raise InputError(
                    f"The model gives another {quote(name)} each time that it is run. Export "
                    "it for inference, with no dropout or random shifts."
                )


def _subset(
    outputs: Outputs, table: TargetsTable, config: PredictConfig, notes: Notes
) -> tuple[str, Array]:
    """A table of some of an output's tracks gives their positions in its index column."""
    (name, values), labels = next(iter(outputs.items())), table.labels
    rows = np.array([int(label[:9]) if label.isdecimal() else -1 for label in labels])
    is_index = values.ndim and 0 <= rows.min() <= rows.max() < values.shape[-1]
    # A table that is numbered from 0 is more likely to be another model's.
    if len(outputs) == 1 and is_index and rows.tolist() != list(range(len(rows))):
        notes.tell(
            f"{config.targets} has {len(rows):,} of the model's {values.shape[-1]:,} tracks. Its "
            "first column is taken to give their positions."
        )
        return name, rows
    shapes = [f"{name} {values.shape}" for name, values in outputs.items()]
    raise InputError(
        f"{config.targets} lists {counted(len(rows), 'track')}, and no output has as many: the "
        f"model gives {some(shapes)}. Give the model's whole table, and choose with --tracks."
    )


def _only_one(outputs: Outputs, names: list[str], notes: Notes) -> Outputs:
    if len(names) > 1:
        raise InputError(f"--scores takes one output. Give --outputs one of: {some(names, 20)}.")
    if len(outputs) > 1:
        notes.tell(f"Scoring the output {names[0]}, which has the tracks of the table.")
    if outputs[names[0]].ndim > 2:
        raise InputError(
            f"--scores needs an output of bins and tracks, and {names[0]} has the shape "
            f"{outputs[names[0]].shape} for each record."
        )
    return {names[0]: outputs[names[0]]}
