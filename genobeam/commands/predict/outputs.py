"""Chooses a model's outputs, and finds out what their tracks are."""

import numpy as np

from genobeam.commands.predict.calling import Caller, Outputs
from genobeam.commands.predict.config import PredictConfig
from genobeam.core.arrays import Array
from genobeam.core.notes import Notes
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, counted, quote, some, suggest
from genobeam.tracks.table import TargetsTable

BINS_NEED_AN_AXIS = "If it is a profile, have the model give it an axis of one track as well."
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
    rows = _positions(table)
    for name, values in outputs.items():
        if values.ndim == 2 and _has_tracks_first(values, caller, table, rows):
            caller.turned.add(name)
            outputs[name] = values.T
        if values.ndim == 2 and (name in caller.turned) != caller.channels_first:
            side = "first" if name in caller.turned else "last"
            notes.tell(f"{name} is taken to have its tracks {side}, since the table fits so.")
    widths = {name: values.shape[-1] for name, values in outputs.items() if values.ndim}
    tracks = {name: specs for name, width in widths.items() if width == len(specs)}
    caller.kept = dict.fromkeys(outputs)
    for name in [name for name in widths if name in tracks or len(widths) == 1]:
        if rows is not None and rows.max() < widths[name]:
            notes.tell(
                f"The first column of {config.targets} is taken to give each track's position "
                f"among the model's {widths[name]:,}."
            )
            caller.kept[name], tracks[name] = rows, specs
            outputs[name] = outputs[name].take(rows, axis=-1)
    if table and not tracks:
        shapes = [f"{name} {values.shape}" for name, values in outputs.items()]
        raise InputError(
            f"{config.targets} lists {counted(len(specs), 'track')}, and no output has as many: "
            f"the model gives {some(shapes)}. Give its whole table, and choose with --tracks."
        )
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
        if flat := [name for name in unpaired if outputs[name].ndim == 1]:
            notes.warn(f"--rc does not reverse {some(flat)}, with one axis. {BINS_NEED_AN_AXIS}")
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
        notes.tell(f"Not stored, since they are not numbers for each record: {some(others)}.")
    return {name: usable[name] for name in config.outputs or usable}


def _check_repeatable(first: Outputs, again: Outputs) -> None:
    """Noise far too slight for validation to see could still swamp a variant's effect."""
    for name in first:
        one, other = (outputs[name].astype(np.float64) for outputs in (first, again))
        with np.errstate(invalid="ignore"):
            if np.abs(one - other).max() > _REPEATABLE * np.abs(one).max():
                raise InputError(
                    f"The model's output {quote(name)} differs each time that it is run. Export "
                    "it for inference, with no dropout or random shifts."
                )


def _positions(table: TargetsTable | None) -> Array | None:
    """A table's index column, unless it only counts the rows from 0 or from 1."""
    if table is None or not all(label.isdecimal() for label in table.labels):
        return None
    rows = np.array([int(label[:9]) for label in table.labels])
    only_counts = rows[0] <= 1 and (np.diff(rows) == 1).all()
    return None if only_counts or len(set(rows.tolist())) < len(rows) else rows


def _has_tracks_first(
    values: Array, caller: Caller, table: TargetsTable | None, rows: Array | None
) -> bool:
    """An output has the order of the input, unless the table fits only the other."""
    usual, other = values.shape if caller.channels_first else values.shape[::-1]
    if table is None or len(table.tracks) == usual or (rows is not None and rows.max() < usual):
        return caller.channels_first
    return caller.channels_first != bool(len(table.tracks) == other)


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
