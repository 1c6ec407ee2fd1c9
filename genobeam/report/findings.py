"""Finds what in a dataset may be a mistake, and words it as warnings."""

import math
from collections.abc import Iterator

import numpy as np

from genobeam.dataset.manifest import Manifest
from genobeam.errors import Notes, Warnings, counted, some
from genobeam.report.signals import ReportedTrack, TrackTable
from genobeam.report.summary import Summary
from genobeam.tracks.strands import strands_of
from genobeam.windows import leakage

_MANY_UNKNOWN = 0.1
"""Of a split's bases."""
_MANY_BLANK = 0.05
"""Of a split's windows, where more than half of each is unknown."""
_MANY_TILES = 0.25
_NAMED = 5


def warnings(summary: Summary) -> Warnings:
    """Returns the manifest's warnings and then the report's own, each with its code."""
    manifest, tables, places = summary.manifest, summary.tables, summary.places
    found = {
        "track-values": (warning for table in tables for warning in _tracks(table)),
        "track-likeness": (warning for table in tables for warning in _likeness(table, manifest)),
        "missing-classes": _classes(summary),
        "unknown-bases": _unknown(summary),
        "leakage": _leakage(summary),
        "dropped": dropped(manifest, tiled=not (places and places.has_dropped_rows)),
    }
    return manifest.coded_warnings | {text: code for code in found for text in found[code]}


def tell(manifest: Manifest, notes: Notes) -> None:
    """Notes a dataset's warnings, and what a user who sees no summary of it has to know."""
    notes.warnings |= manifest.coded_warnings
    if manifest.dropped and "dropped" not in manifest.warning_codes:
        notes.tell(_drops(manifest, tiled=True))
    schema = manifest.record_schema
    if any(schema.features[name].dtype == "float32" for name in schema.targets):
        notes.tell("The targets are stored as float32, which takes twice the space of float16.")
    for column, classes in list(manifest.classes.items())[:_NAMED]:
        numbered = [f"{number} = {name}" for number, name in enumerate(classes)]
        notes.tell(f"The label classes of column {column} are {some(numbered, 10)}.")


def fault(track: ReportedTrack, table: TrackTable) -> str:
    """Returns what is wrong with a track in a few words, or nothing if it is sound."""
    if not math.isfinite(track.maximum):
        return "not finite"
    if track.is_empty:
        return "all zero"
    if _is_negative(track, table):
        return "never positive"
    if track.number in table.likeness.duplicates:
        return f"copy of #{table.likeness.duplicates[track.number]}"
    swapped = table.likeness.swapped
    if swapped and (
        track.number in swapped or table.signal.specs[track.number].strand_pair in swapped
    ):
        return "strands swapped?"
    return "mostly clipped" if _is_mostly_clipped(track, table) else ""


def _is_negative(track: ReportedTrack, table: TrackTable) -> bool:
    """Returns whether coverage is never positive. A model's output is allowed to be."""
    return bool(table.signal.specs) and track.maximum <= 0 and not track.is_empty


def _is_mostly_clipped(track: ReportedTrack, table: TrackTable) -> bool:
    """Returns whether most of a track's signal is clipped, unless it is of peak calls."""
    if not track.clipped or table.signal.specs[track.number].sum_stat == "peak":
        return False
    return track.clipped > (1 - track.zero) / 2


def _tracks(table: TrackTable) -> Iterator[str]:
    if broken := [track.name for track in table.tracks if not math.isfinite(track.maximum)]:
        yield f"{_are(len(broken))} NaN or infinite in some bins: {some(broken)}."
    if empty := [track.name for track in table.tracks if track.is_empty]:
        advice = " Check the files, their contig names and the scale." if table.signal.specs else ""
        yield f"{_are(len(empty))} zero in every bin of every record: {some(empty)}.{advice}"
    if negative := [track.name for track in table.tracks if _is_negative(track, table)]:
        yield (
            f"{_are(len(negative))} negative or zero in every bin: {some(negative)}. To turn over "
            "a minus strand that is stored as negatives, change the sign of its scale."
        )
    clipped = [
        f"{track.name} ({(track.clipped or 0) / (1 - track.zero):.0%})"
        for track in table.tracks
        if _is_mostly_clipped(track, table)
    ]
    if clipped:
        sample = f", in a sample of {table.sampled_bins:,} bins" if table.is_sampled else ""
        yield (
            f"{_are(len(clipped))} clipped in most bins that are not zero{sample}: "
            f"{some(clipped)}. Raise clip, or lower scale."
        )


def _likeness(table: TrackTable, manifest: Manifest) -> Iterator[str]:
    tracks, specs, likeness = table.tracks, table.signal.specs, table.likeness
    copies = sorted(likeness.duplicates.items())
    if named := [f"{tracks[one].name} of {tracks[other].name}" for one, other in copies]:
        yield (
            f"{_are(len(named))} a copy of another, apart from scale: {some(named)}. "
            "Check for a file that is listed twice."
        )
    plus = [at for at, strand in enumerate(strands_of(specs)) if strand == "+"]

    def pairs(chosen: list[int]) -> str:
        return some(
            [f"{tracks[at].name} and {tracks[specs[at].strand_pair].name}" for at in chosen]
        )

    if likeness.swapped:
        yield (
            f"The strands may be swapped in {pairs(likeness.swapped)}: the other pairs of tracks "
            "have their signal on the opposite strand. Check the files, or the type of library."
        )
    elif manifest.options.get("stranded") and manifest.options.get("anchor") == "tss":
        means = [abs(track.mean) for track in tracks]
        if antisense := [at for at in plus if means[specs[at].strand_pair] > 2 * means[at]]:
            yield (
                f"The strands may be swapped in {pairs(antisense)}: most of the signal is on the "
                "strand opposite to the genes. Check the files, or the type of library."
            )


def _are(tracks: int) -> str:
    return f"{counted(tracks, 'track')} {'is' if tracks == 1 else 'are'}"


def _classes(summary: Summary) -> Iterator[str]:
    missing = []
    for label in summary.labels:
        column = f" of column {label.name}" if len(summary.labels) > 1 else ""
        for name, counts in label.classes.items():
            if splits := [split for split, count in counts.items() if not count]:
                missing.append(f"{name}{column} from {some(splits, 3)}")
    if missing:
        named = missing[:_NAMED]
        if len(missing) > _NAMED:
            named.append(f"and {len(missing) - _NAMED:,} more")
        subject = "A class is" if len(missing) == 1 else f"{len(missing):,} classes are"
        yield f"{subject} missing from a split: {'; '.join(named)}."


def _unknown(summary: Summary) -> Iterator[str]:
    found, is_sampled = [], False
    for split, sample in summary.samples.items():
        share, blank = sample.unknown.mean(), np.mean(sample.unknown > 0.5)
        if share > _MANY_UNKNOWN or blank > _MANY_BLANK:
            mostly = f" (and most of {blank:.0%} of its windows)" if blank else ""
            found.append(f"{share:.0%} of {split}{mostly}")
            is_sampled |= summary.is_sampled(split)
    if found:
        basis = ", judging by a sample" if is_sampled else ""
        yield (
            f"Many bases are unknown (N){basis}: {some(found)}. "
            "Padding past a contig's end counts too; see build's --max-n and --edge."
        )


def _leakage(summary: Summary) -> Iterator[str]:
    """Warns of overlaps, unless the dataset's own command applied --leakage."""
    if summary.leakage and summary.manifest.command not in ("build", "convert", "WriteDataset"):
        yield leakage.describe(summary.leakage)


def dropped(manifest: Manifest, tiled: bool) -> Iterator[str]:
    """Warns of any row that was dropped, but of tiles only where many were: some always are."""
    count, codes = sum(manifest.dropped.values()), set(manifest.coded_warnings.values())
    told = {
        "skipped-rows": manifest.bad_rows,
        "boundary-rows": manifest.dropped.get("split boundary"),
    }
    # The warnings of an older dataset all have the code "other".
    if any(count == told[code] and codes & {code, "other"} for code in told):
        return
    if count > (_MANY_TILES * (count + sum(manifest.splits.values())) if tiled else 0):
        yield _drops(manifest, tiled)


def _drops(manifest: Manifest, tiled: bool) -> str:
    count = sum(manifest.dropped.values())
    total = count + sum(manifest.splits.values())
    kind = "window" if tiled or manifest.options.get("negatives") else "row"
    reasons = ", ".join(f"{n:,} ({why})" for why, n in manifest.dropped.items())
    return f"Dropped {count:,} of {counted(total, kind)}: {reasons}. dropped.tsv lists each."
