"""Applies --negatives: adds background windows that match the rows' GC content."""

from dataclasses import replace

import numpy as np

from genobeam import limits
from genobeam.arrays import TEXT, Array, Bools, Columns
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs import bed
from genobeam.inputs.genome import Genome
from genobeam.inputs.labels import Labels
from genobeam.intervals import Spans
from genobeam.jobs.choose_splits import SplitRule
from genobeam.options.build import BuildConfig
from genobeam.tracks.binning import Grid
from genobeam.windows import negatives
from genobeam.windows.negatives import gc_shares
from genobeam.windows.windows import Origin, Windows

BACKGROUND = "background"
_CLOSE = 2
"""Percentage points of GC."""
_WELL_MATCHED = 0.9


def with_negatives(
    rows: Windows,
    labels: Labels | None,
    chosen: Bools,
    gaps: Spans,
    rule: SplitRule,
    config: BuildConfig,
    genome: Genome,
    grid: Grid | None,
    notes: Notes,
) -> Windows:
    """Returns the rows, followed by their negatives, which lie on the `chosen` contigs.

    Where the `labels` have a column of classes, it gains the class `background`.
    """
    ratio = config.negatives or 0.0
    wanted = np.rint(ratio * np.array(list(rows.counts().values()))).astype(np.int64)
    if len(rows) + wanted.sum() > limits.WINDOWS:
        raise InputError(
            f"--negatives {ratio:g} would pass the limit of {limits.WINDOWS:,} windows."
        )
    free = _free_bases(rows, chosen, gaps, config, genome, notes)
    found = negatives.candidates(rows.contigs, free, config.length, wanted.sum(), config.seed)
    if config.unmappable and grid is not None:
        shares = grid.unmappable_shares(found.contig, found.start + config.crop)
        found = found.take(shares < config.unmappable_max)
    found = _in_splits(found, rows, rule)
    found = found.take(~negatives.touches_another_split(found, rows))
    gc = gc_shares(genome, *map(np.append, rows.on_axis(), found.on_axis()))
    rows_gc, found_gc = gc[: len(rows)], gc[len(rows) :]
    matched = negatives.match(found, found_gc, rows, rows_gc, ratio, config.seed)
    found = found.take(matched.chosen)
    _report(found, wanted, matched.distances, rows_gc, found_gc[matched.chosen], config, notes)
    return _joined(rows, found, _features(rows, len(found), labels, config, notes))


def _free_bases(
    rows: Windows, chosen: Bools, gaps: Spans, config: BuildConfig, genome: Genome, notes: Notes
) -> Spans:
    """Returns the known bases of the rows' contigs that no row, gap or blacklist covers."""
    contigs, origin = rows.contigs, rows.drops.origin
    ends = np.maximum(origin.end, origin.start + 1)
    barred = [Spans.union(*contigs.on_axis(origin.contig, origin.start, ends)), gaps]
    barred += [Spans.union(*rows.on_axis(config.crop)), genome.unknown]
    if config.blacklist:
        barred.append(
            bed.read_spans(
                config.blacklist,
                contigs,
                notes,
                config.skip_bad_rows,
                encoding=config.text_encoding,
            )
        )
    used = chosen & np.isin(np.arange(len(chosen)), rows.contig)
    return contigs.spans(used).without(Spans.joined(barred))


def _features(
    rows: Windows, count: int, labels: Labels | None, config: BuildConfig, notes: Notes
) -> Columns:
    """Returns the negatives' names and labels."""
    features = {
        name: np.zeros((count, *column.shape[1:]), column.dtype)
        for name, column in rows.features.items()
    }
    if "name" in features:
        features["name"] = np.full(count, BACKGROUND, TEXT)
    if labels is None:
        return features
    if config.label_type == "auto":
        _check_zero_is_no_class(rows.features["label"].reshape(len(rows), -1), labels)
    values = features["label"].reshape(count, len(labels.names))
    for at, name in enumerate(labels.names):
        if classes := labels.classes.get(name):
            if BACKGROUND not in classes:
                classes.append(BACKGROUND)
            values[:, at] = classes.index(BACKGROUND)
    masked = ", masked as missing" if "label_mask" in features else ""
    notes.tell(f"A negative's label is 0, or the class {BACKGROUND}{masked}.")
    return features


def _check_zero_is_no_class(values: Array, labels: Labels) -> None:
    """Refuses whole numbers that may name classes, if 0 is among them.

    Several columns of 0 and 1 are tasks, in each of which a negative is rightly 0.
    """
    if values.shape[1] > 1 and np.isin(values, (0, 1)).all():
        return
    for name, column in zip(labels.names, values.T, strict=True):
        if name not in labels.classes and (column == 0).any() and not (column % 1).any():
            raise InputError(
                f"The label {quote(name)} has whole numbers, and 0 is among them. If they name "
                "classes, use --label-type class, which gives the negatives a class of their "
                "own. If 0 means no signal, use --label-type number."
            )


def _report(
    found: Windows,
    wanted: Array,
    distances: Array,
    rows_gc: Array,
    found_gc: Array,
    config: BuildConfig,
    notes: Notes,
) -> None:
    """Records how well the negatives match, and warns or stops if they are too few or poor."""
    ratio = config.negatives
    if wanted.sum() and not len(found):
        raise InputError(
            f"--negatives found no stretch of {config.length:,} bp that is clear of "
            "rows' windows, gaps, blacklisted and unknown bases, on a contig that has rows. "
            "Use a shorter --length, or fewer rows."
        )
    if not len(found):
        raise InputError(f"--negatives {ratio:g} gives no window for so few rows.")
    close = float(np.mean(distances <= _CLOSE))
    quality = (
        f"{close:.1%} are within {_CLOSE} percentage points of their row's GC content, and the "
        f"mean GC is {found_gc.mean():.1%} against the rows' {rows_gc.mean():.1%}"
    )
    notes.record(str(config.intervals), negatives=f"{len(found):,}; {quality}")
    counts = zip(found.counts().items(), wanted.tolist(), strict=True)
    if short := [f"{name} has {n:,} of {want:,}" for (name, n), want in counts if n < want]:
        notes.warn(
            "few-negatives",
            f"There is too little free sequence for --negatives {ratio:g}: "
            f"{some(short, 8)}. Of the {counted(len(found), 'negative')}, {quality}.",
        )
    elif close < _WELL_MATCHED:
        notes.warn(
            "negatives-gc",
            f"The free sequence has too few windows with the rows' GC. Of the negatives, "
            f"{quality}. Fewer --negatives would match better.",
        )


def _in_splits(found: Windows, rows: Windows, rule: SplitRule) -> Windows:
    """Puts each candidate in the split of its region, or else in that of the nearest row."""
    names = rows.split_names
    if len(found) and (placed := rule.by_region(found)) is not None:
        numbers = [names.index(name) if name in names else -1 for name in placed.split_names]
        found, split = placed, np.array(numbers, np.int64)[placed.split]
    else:
        split = negatives.nearest_splits(found, rows)
        split[rule.would_move(replace(found, split=split, split_names=names))] = -1
    return replace(found, split=split.astype(np.int16), split_names=names).take(split >= 0)


def _joined(rows: Windows, found: Windows, features: Columns) -> Windows:
    """Appends the negatives to the rows. In the account of origins they are on no line."""
    old, count = rows.drops.origin, len(found)
    assert old.line is not None
    origin = Origin(
        np.append(old.contig, found.contig),
        np.append(old.start, found.start),
        np.append(old.end, found.end),
        np.append(old.line, np.zeros(count, np.int64)),
    )
    both = {name: np.concatenate([rows.features[name], features[name]]) for name in features}
    both["is_peak"] = np.repeat([1, 0], [len(rows), count])
    return replace(
        rows,
        origin=np.append(rows.origin, len(old.start) + np.arange(count)),
        features=both,
        drops=replace(rows.drops, origin=origin),
        contig=np.append(rows.contig, found.contig),
        start=np.append(rows.start, found.start),
        end=np.append(rows.end, found.end),
        minus=np.append(rows.minus, found.minus),
        split=np.append(rows.split, found.split),
    )
