"""Chooses a build's windows, their labels, their negatives and their order."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from genobeam import limits
from genobeam.arrays import TEXT, Array, Bools, Columns
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genome import Genome
from genobeam.inputs.labels import Labels
from genobeam.intervals import Spans
from genobeam.jobs.choose_splits import SplitRule, assign_splits
from genobeam.jobs.given_rows import given_windows
from genobeam.jobs.selection import Selection, separate
from genobeam.jobs.targets import spans_in
from genobeam.options.build import BuildConfig
from genobeam.records.batches import concatenate
from genobeam.tracks.binning import Grid
from genobeam.tracks.discovery import measured_contigs
from genobeam.windows import negatives, placing
from genobeam.windows.flanks import with_flanks
from genobeam.windows.subsample import pool, subsample
from genobeam.windows.windows import Origin, Windows, in_record_order

if TYPE_CHECKING:
    from genobeam.jobs.build import BuildJob


BACKGROUND = "background"
"""The name and the class of a negative."""
_CLOSE_GC = 2
"""The percentage points of GC within which a negative is close to its row."""
_WELL_MATCHED = 0.9


def select_windows(
    job: "BuildJob",
    genome: Genome,
    grid: Grid | None,
    previous: StoredDataset | None,
    notes: Notes,
) -> Selection:
    """Places, filters, splits and orders a build's windows, and keeps the splits apart.

    `grid` has the build's bins, if it has any. `previous` is the version whose splits it keeps.
    """
    config, contigs = job.config, genome.contigs
    measured = measured_contigs(job.targets.tracks, contigs) if job.targets else None
    chosen, unmeasured = _chosen_contigs(config, contigs, measured, notes)
    gaps, labels, mirrored = spans_in(config.gaps, config, contigs, notes), None, True
    if config.tiles:
        stride = config.stride or config.span
        windows = placing.tile(
            contigs, chosen & ~unmeasured, gaps, config.length, config.crop, stride, notes
        )
    else:
        windows, labels, mirrored = _given(job, contigs, chosen, notes)
        windows = windows.drop(unmeasured[windows.contig], "contig in no track")
        windows = windows.drop(gaps.overlaps(*windows.on_axis(config.crop)), "in a gap")
    windows = _filtered(windows, config, genome, grid)
    if config.is_library and config.homology != "off" and config.homology_length is None:
        windows = with_flanks(windows, genome, notes)

    whole = len(windows)
    all_test = config.variants and (config.valid, config.test, config.folds) == (None, None, None)
    shuffled = bool(config.negatives) or not (windows.split_names or all_test)
    if all_test and not (windows.split_names or config.splits_from):
        windows = replace(windows, split_names=("test",))
    windows, rule = assign_splits(windows, job, genome, previous, notes)
    if config.intervals:
        placing.warn_of_repeats(windows, config.intervals, notes)
    if config.subsample:
        windows = pool(windows, config.subsample, config.seed)
    if config.negatives:
        free = _free_bases(windows, chosen, gaps, config, genome, notes)
        found = _negatives(windows, free, rule, config, genome, grid, notes)
        features = _negatives_features(windows, len(found), labels, config, notes)
        windows = _with_negatives(windows, found, features)
    windows = in_record_order(windows, config.seed, shuffled)

    classes, names = (labels.classes, labels.names) if labels else ({}, [])
    selection = separate(
        Selection(windows, shuffled, mirrored, classes, names),
        config.crop,
        genome,
        config,
        notes,
        found=None if config.negatives else rule.found,  # that search saw only the rows
        is_dealt=rule.is_dealt,
        # A new window gives way to one of the previous version, and a negative to a row.
        seniority=2 * rule.were_stored(windows).view(np.uint8) + windows.features.get("is_peak", 0),
    )
    selection = replace(selection, regions=rule.regions(selection.windows, config.seed))
    if not config.subsample:
        return selection
    few = subsample(selection.windows, config.subsample, config.seed)
    # What the manifest says of leaks and near-copies must be true of these records.
    trial = replace(selection, windows=few)
    trial = separate(trial, config.crop, genome, config, Notes(), is_dealt=rule.is_dealt)
    notes.tell(f"--subsample builds {len(trial.windows):,} of {counted(whole, 'window')}.")
    return trial


def _chosen_contigs(
    config: BuildConfig, contigs: Contigs, measured: Bools | None, notes: Notes
) -> tuple[Bools, Bools]:
    """Returns the contigs to use, and those of them to leave out because no track has them."""
    choice = placing.choose(contigs, config.contigs, config.exclude_contigs, notes)
    chosen, held_out = choice.chosen, np.zeros(len(contigs.names), bool)
    names = [n for c in (config.valid, config.test) if isinstance(c, tuple) for n in c]
    held_out[[number for number in map(contigs.find, names) if number is not None]] = True
    if config.tiles:
        meant = choice._replace(named=choice.named | held_out)
        chosen = placing.without_alternates(contigs, meant, config.contigs, notes)
    if measured is None:
        return chosen, np.zeros_like(chosen)
    unmeasured = chosen & ~measured & ~choice.named
    way_out = "To keep them with targets of 0, name every contig to use in --contigs."
    fatal = unmeasured & held_out
    listed = [contigs.names[at] for at in np.flatnonzero(fatal if fatal.any() else unmeasured)]
    if fatal.any() or 0 < len(listed) == chosen.sum():
        raise InputError(
            f"No track has {some(listed)}, so windows there would have false targets. "
            f"Check the tracks, or choose other contigs. {way_out}"
        )
    if listed and config.tiles:
        notes.tell(
            f"Left out {counted(len(listed), 'contig')} that no track has ({some(listed, 3)}). "
            f"{way_out}"
        )
    return chosen, unmeasured


def _given(
    job: "BuildJob", contigs: Contigs, chosen: Bools, notes: Notes
) -> tuple[Windows, Labels | None, bool]:
    """Returns a window for each row, variant or FASTA record on the chosen contigs."""
    config = job.config
    path = config.intervals or config.variants or job.fasta.path
    windows, labels, mirrored = given_windows(job, contigs, notes)
    if len(windows) > limits.WINDOWS:
        raise InputError(f"{path} gives more than the limit of {limits.WINDOWS:,} windows.")
    windows = windows.drop(~chosen[windows.contig], "contig not chosen")
    if config.variable_length:
        windows = placing.check_lengths(windows, path)
    return placing.fit_to_contigs(windows, config.edge, path, notes), labels, mirrored


def _filtered(windows: Windows, config: BuildConfig, genome: Genome, grid: Grid | None) -> Windows:
    """Drops the windows with too many unknown bases or unmappable bins."""
    most = config.resolved()["max_n"]

    def are_unknown(part: Windows) -> Array:
        # A tile's flanks past its contig are N by design, and are not held against it.
        starts, ends = part.on_axis()
        unknown, sizes = genome.unknown.covered(starts, ends), ends - starts
        return np.asarray(unknown == sizes if most is None else unknown / sizes.clip(1) > most)

    reason = "no known base" if most is None else "unknown bases"
    windows = windows.drop(windows.each(are_unknown), reason)
    windows = windows.drop(_are_unmappable(windows, config, grid), "unmappable")
    if not len(windows):
        counts = windows.drops.counts()
        reasons = ", ".join(f"{count:,} for {quote(why)}" for why, count in counts.items())
        raise InputError(
            f"No window is left, having dropped {reasons}. Loosen the option that drops them: "
            "--max-n, --edge, --contigs, --gaps or --unmappable-max."
        )
    return windows


def _are_unmappable(windows: Windows, config: BuildConfig, grid: Grid | None) -> Bools:
    if not config.unmappable or grid is None:
        return np.zeros(len(windows), bool)
    shares = grid.unmappable_shares(windows.contig, windows.start + config.crop)
    return shares >= config.unmappable_max


def _free_bases(
    rows: Windows, chosen: Bools, gaps: Spans, config: BuildConfig, genome: Genome, notes: Notes
) -> Spans:
    """Returns the known bases of the rows' contigs that no row, gap or blacklist covers."""
    contigs, origin = rows.contigs, rows.drops.origin
    ends = np.maximum(origin.end, origin.start + 1)
    barred = [Spans.union(*contigs.on_axis(origin.contig, origin.start, ends)), gaps]
    barred += [Spans.union(*rows.on_axis(config.crop)), genome.unknown]
    barred.append(spans_in(config.blacklist, config, contigs, notes))
    used = chosen & np.isin(np.arange(len(chosen)), rows.contig)
    return contigs.spans(used).without(Spans.joined(barred))


def _negatives(
    rows: Windows,
    free: Spans,
    rule: SplitRule,
    config: BuildConfig,
    genome: Genome,
    grid: Grid | None,
    notes: Notes,
) -> Windows:
    """Returns windows in the `free` bases that match the rows' GC content, in their splits."""
    ratio = config.negatives or 0.0
    wanted = np.rint(ratio * np.array(list(rows.counts().values()))).astype(np.int64)
    if len(rows) + wanted.sum() > limits.WINDOWS:
        raise InputError(
            f"--negatives {ratio:g} would pass the limit of {limits.WINDOWS:,} windows."
        )
    found = negatives.candidates(rows.contigs, free, config.length, wanted.sum(), config.seed)
    found = rule.place_further(found.take(~_are_unmappable(found, config, grid)), rows)
    found = found.take(~negatives.touches_another_split(found, rows))
    gc = negatives.gc_shares(genome, *map(np.append, rows.on_axis(), found.on_axis()))
    rows_gc, found_gc = gc[: len(rows)], gc[len(rows) :]
    matched = negatives.match(found, found_gc, rows, rows_gc, ratio, config.seed)
    found, found_gc = found.take(matched.chosen), found_gc[matched.chosen]
    if wanted.sum() and not len(found):
        raise InputError(
            f"--negatives found no stretch of {config.length:,} bp that is clear of "
            "rows' windows, gaps, blacklisted and unknown bases, on a contig that has rows. "
            "Use a shorter --length, or fewer rows."
        )
    if not len(found):
        raise InputError(f"--negatives {ratio:g} gives no window for so few rows.")

    close = float(np.mean(matched.distances <= _CLOSE_GC))
    quality = (
        f"{close:.1%} are within {_CLOSE_GC} percentage points of their row's GC content, and the "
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
    return found


def _negatives_features(
    rows: Windows, count: int, labels: Labels | None, config: BuildConfig, notes: Notes
) -> Columns:
    """Returns the negatives' names and labels. A column of classes gains `background`."""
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


def _with_negatives(rows: Windows, found: Windows, features: Columns) -> Windows:
    """Appends the negatives to the rows. In the account of origins they are on no line."""
    old, count = rows.drops.origin, len(found)
    assert old.line is not None
    origin = Origin(
        np.append(old.contig, found.contig),
        np.append(old.start, found.start),
        np.append(old.end, found.end),
        np.append(old.line, np.zeros(count, np.int64)),
    )
    found = replace(found, origin=len(old.start) + np.arange(count))
    arrays = ("contig", "start", "end", "minus", "origin", "split")
    both: dict[str, Any] = {
        name: np.append(getattr(rows, name), getattr(found, name)) for name in arrays
    }
    is_peak = {"is_peak": np.repeat([1, 0], [len(rows), count])}
    features = concatenate([rows.features, features]) | is_peak
    return replace(rows, features=features, drops=replace(rows.drops, origin=origin), **both)
