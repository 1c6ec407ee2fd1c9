"""Chooses a model's outputs, and finds out what their tracks are."""

import numpy as np

from genobeam.commands.predict.calling import Caller, Outputs
from genobeam.commands.predict.config import PredictConfig
from genobeam.core.arrays import Array
from genobeam.core.notes import Notes
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, counted, quote, some, suggest
from genobeam.tracks.strands import check_reversible, strands_of
from genobeam.tracks.table import TargetsTable
from genobeam.tracks.transforms import TrackSpec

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
            notes.tell(f"{name} has its tracks {side}, since only that axis fits the table.")
    widths = {name: values.shape[-1] for name, values in outputs.items() if values.ndim}
    tracks = {name: specs for name, width in widths.items() if width == len(specs)}
    caller.kept = dict.fromkeys(outputs)
    for name in [name for name in widths if name in tracks or len(widths) == 1]:
        if rows is not None and rows.max() < widths[name]:
            notes.tell(
                f"The first column of {config.targets} gives each track's position "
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
        for name, values in outputs.items():
            is_named = table is not None and len(outputs) == 1
            _check_strands_are_known(name, values, tracks.get(name), dataset, is_named)
        caller.partners = {n: np.array([t.strand_pair for t in tracks[n]]) for n in tracks}
    return outputs


def _check_strands_are_known(
    name: str, values: Array, tracks: list[TrackSpec] | None, dataset: Manifest, is_named: bool
) -> None:
    """Refuses an output whose values for the other strand cannot be lined up with its own.

    `tracks` are those that it has as many of, and `is_named` says that they are surely its own.
    """
    refusal = f"--rc cannot line up the two strands of the output {quote(name)}"
    ways = "or choose other --outputs, or leave --rc out."
    if values.ndim > 2:
        raise InputError(
            f"{refusal}, whose shape is {values.shape}. Have the model give bins and tracks, {ways}"
        )
    labels = {len(dataset.label_names), *map(len, dataset.classes.values())}
    fits_labels = values.ndim == 1 and len(values) in labels
    if tracks is not None:
        check_reversible(tracks, "--rc")
        if fits_labels and not is_named and set(strands_of(tracks)) != {"."}:
            raise InputError(
                f"{refusal}: its {len(values):,} values may be the dataset's labels, or tracks "
                "with pairs of strands. Choose it alone with --outputs and list its values in a "
                f"table for --targets, {ways}"
            )
        return
    if fits_labels or values.shape[-1:] in ((), (1,)):
        return
    if values.ndim == 1:
        raise InputError(
            f"{refusal}: its {len(values):,} values may be bins, or tracks on either strand. "
            f"{BINS_NEED_AN_AXIS} Otherwise list them in a table for --targets, {ways}"
        )
    raise InputError(
        f"{refusal}: some of its {values.shape[1]:,} tracks may be pairs of strands. Give the "
        f"model's table with --targets, {ways}"
    )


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
