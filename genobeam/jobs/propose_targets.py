"""The `targets` command, which proposes a table of tracks from their values and metadata."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from genobeam import storage
from genobeam.arrays import Array
from genobeam.errors import InputError, Notes, counted, some
from genobeam.inputs.table import TableFormat, TableReader, normal_name
from genobeam.inputs.text import TextFile
from genobeam.options.build import PresetOptions
from genobeam.options.groups import BinOptions
from genobeam.tracks import discovery
from genobeam.tracks.formats import FORMATS
from genobeam.tracks.spec import TRANSFORMS, Track, TrackSpec
from genobeam.tracks.table import TargetsTable

_ACCESSION = re.compile(r"ENCFF\d{3}[A-Z]{3}")
_KEYS = ("file accession", "accession")
_ASSAYS = {"CAGE": "cage", "DNASE": "dnase", "ATAC": "atac", "CHIP": "chip", "RNA": "rna-seq"}
"""By the name that the published tables use, a word that ENCODE's names for the assay hold."""
_OUTPUTS = {"CAGE": "cage", "DNASE": "dnase", "ATAC": "atac", "RNA": "rna_seq", "PRO-CAP": "procap"}
_HISTONE = re.compile(r"H(2A|2B|3|4)([KRSTF.]|$)")
_SAMPLE_COLUMNS = (
    *("experiment accession", "biological replicate(s)", "technical replicate(s)"),
    *("file assembly", "file analysis title"),
)
_COLUMNS = ("identifier", "file", "clip", "clip_soft", "scale", "sum_stat", "strand_pair")


class _Options(PresetOptions, BinOptions):
    """The bins and the transform that the numbers are proposed for."""


def write_table(
    files: Sequence[str],
    out: str,
    preset: str | None,
    metadata_file: str | None,
    overwrite: bool,
    notes: Notes,
) -> TargetsTable:
    """Writes a targets table with proposed numbers. Each row's `reason` says why it has them."""
    if storage.exists(out) and not overwrite:
        raise InputError(f"{out} exists, and may have been edited. Give --overwrite to replace it.")
    options = _Options(targets=files, preset=preset)
    tracks = discovery.listed_tracks(files, None, notes)
    specs, metadata = [track.spec for track in tracks], [TrackMetadata()] * len(tracks)
    if metadata_file:
        metadata = _read_metadata(metadata_file, specs, notes)
        specs = _described(specs, metadata)
    tracks = [track._replace(spec=spec) for track, spec in zip(tracks, specs, strict=True)]
    specs = discovery.upright(tracks, {at for at, one in enumerate(metadata) if one.strand == "-"})
    discovery.tell_of_strands(specs, notes)
    discovery.warn_of_lone_strands(specs, notes)
    rows, cells = [], []
    proposals: dict[int, tuple[Rule, str]] = {}
    has_heads = bool(TRANSFORMS[options.transform].heads)
    for at, spec in enumerate(specs):
        if has_heads:
            asked = "" if metadata[at].output else " Fill in output."
            proposals[at] = Rule("sum", 1, None, None), f"The model scales and clips it.{asked}"
        elif at not in proposals:
            pair = sorted({at, spec.strand_pair})
            strands = [tracks[n] for n in pair]
            found = _propose(strands, metadata[at].assay, options.transform, options.bin)
            proposals |= dict.fromkeys(pair, found)
        rule, reason = proposals[at]
        rows.append(spec.model_copy(update=rule._asdict() | {"scale": rule.scale * spec.scale}))
        cells.append(dict.fromkeys(_COLUMNS, "") | {"file": _from_table(spec.file, out)})
        if has_heads:
            cells[-1]["output"] = metadata[at].output
        if FORMATS[spec.format].read_columns:
            cells[-1] |= {"count": "", "shift": ""}
        cells[-1] |= {"description": "", "reason": reason}
    table = TargetsTable(tuple(rows), tuple(cells))
    table.warn_of_formulas(notes)
    storage.write(out, table.text())
    return table


def _from_table(file: str, table: str) -> str:
    """Returns a file's path, relative to the table if it lies beside or below it."""
    folder = storage.parent(table)
    return os.path.relpath(file, folder) if file.startswith(folder + "/") else file


class TrackMetadata(NamedTuple):
    """What ENCODE's metadata says of a track."""

    assay: str = ""
    """A key of `_ASSAYS`, or else what ENCODE calls it."""
    description: str = ""
    strand: str = ""
    sample: tuple[str, ...] = ()
    """The same for the two strands of one signal."""
    output: str = ""
    """AlphaGenome's name for the assay, if it has one."""


def _read_metadata(path: str, specs: Sequence[TrackSpec], notes: Notes) -> list[TrackMetadata]:
    """Reads each track's metadata, which is found by its name or by an accession in its name."""
    rows, found = _rows(path, notes), []
    for spec in specs:
        keys = [spec.identifier, *_ACCESSION.findall(spec.identifier)]
        found.append(next((_parsed(rows[key]) for key in keys if key in rows), TrackMetadata()))
    absent = [specs[at].identifier for at, own in enumerate(found) if own == TrackMetadata()]
    if len(absent) == len(specs):
        raise InputError(
            f"{path} lists none of these tracks: it has {some(list(rows), 3)}, and the files are "
            f"called {some(absent, 3)}. Keep the accession in each file's name."
        )
    if absent:
        notes.warn(
            "missing-metadata",
            f"{path} does not list {counted(len(absent), 'track')}: {some(absent)}.",
        )
    return found


def _described(specs: Sequence[TrackSpec], metadata: Sequence[TrackMetadata]) -> list[TrackSpec]:
    """Returns the specs with descriptions, and with known strands named `+` and `-`."""
    changes: list[dict[str, object]] = [
        {"description": own.description} if own.description else {} for own in metadata
    ]
    samples = defaultdict(list)
    for at, own in enumerate(metadata):
        if own.strand and specs[at].strand_pair == at:
            samples[own.sample].append(at)
            changes[at] |= {"identifier": specs[at].identifier + own.strand, "lone_strand": True}
    for members in samples.values():
        if sorted(metadata[at].strand for at in members) == ["+", "-"]:
            for at, other in (members, members[::-1]):
                changes[at] |= {"strand_pair": other, "lone_strand": False}
    return [spec.model_copy(update=change) for spec, change in zip(specs, changes, strict=True)]


class _MetadataFormat(TableFormat):
    """Tells the rows of ENCODE's metadata by their accessions."""

    def is_row(self, cells: list[str]) -> bool:
        return any(map(_ACCESSION.fullmatch, cells))

    def is_header(self, cells: list[str]) -> bool:
        return not set(map(normal_name, _KEYS)).isdisjoint(map(normal_name, cells))

    def starts_with_row_names(self, header: list[str], rows: list[list[str]]) -> bool:
        return rows[0][0].isdigit() and super().starts_with_row_names(header, rows)


def _rows(path: str, notes: Notes) -> dict[str, dict[str, str]]:
    """Reads each accession's cells, by their column's normal name."""
    table = TableReader(TextFile(path, notes=notes), _MetadataFormat())
    key = table.position(*_KEYS)
    if key is None or table.position("assay") is None:
        raise InputError(f"{path} needs the columns 'File accession' and 'Assay', as ENCODE's has.")
    names = list(map(normal_name, table.dialect.headings))
    return {
        cells[key]: dict(zip(names, cells, strict=False))
        for chunk in table.chunks()
        for cells in zip(*map(chunk.column, range(len(names))), strict=True)
    }


def _parsed(row: dict[str, str]) -> TrackMetadata:
    def cell(name: str) -> str:
        return row.get(normal_name(name), "")

    stated = cell("assay").lower().replace("rampage", "cage")
    assay = next((name for name, word in _ASSAYS.items() if word in stated), cell("assay"))
    target = re.sub(r"-(human|mouse)$", "", cell("experiment target"))
    description = ":".join(filter(None, [assay, target, cell("biosample term name")]))
    side, _, signal = cell("output type").lower().partition(" strand ")
    strand = {"plus": "+", "minus": "-"}.get(side, "")
    output = _OUTPUTS.get(assay.upper(), "")
    if assay == "CHIP" and target:
        output = "chip_histone" if _HISTONE.match(target) else "chip_tf"
    return TrackMetadata(assay, description, strand, (signal, *map(cell, _SAMPLE_COLUMNS)), output)


class Rule(NamedTuple):
    """The numbers of one row of a targets table."""

    sum_stat: str
    scale: float
    clip_soft: float | None
    clip: float | None


_BORZOI = {
    "CAGE": Rule("sum", 1, 384, 768),
    "DNASE": Rule("mean", 2, 32, 128),
    "CHIP": Rule("mean", 2, 32, 128),
    "ATAC": Rule("sum", 1, 64, 256),
    "RNA": Rule("sum_sqrt", 0.3, 384, 768),
}
"""The commonest row of each assay in Borzoi's human table; for ATAC, that of its bulk tracks."""
_BASENJI2 = {name: rule._replace(clip=None) for name, rule in _BORZOI.items() if name != "RNA"}
"""Its table, which Enformer shares, has the same numbers but no hard clip."""
_FOR_COUNTS = "CAGE"
_HIGH = 99.9
_FITS = (1 / 1000, 2)
"""How the highest bins may compare with the soft clip before the numbers are changed."""


def _propose(strands: list[Track], assay: str, transform: str, width: int) -> tuple[Rule, str]:
    """Returns the rule for a track or a pair, whose scale is positive, and the reasons for it."""
    track = strands[0]
    if FORMATS[track.spec.format].read_columns:
        return Rule("sum", 1, None, None), "It holds reads. Fill in count or shift."
    if FORMATS[track.spec.format].holds_peaks:
        return Rule("max", 1, None, None), "It holds peaks, so a bin is 1 if a peak touches it."
    rule, reason = _published(assay, transform)
    samples = [_pooled(each, width, is_mean=rule.sum_stat == "mean") for each in strands]
    if not any(map(len, samples)):
        return rule, f"{reason} Its sample is all zero, so check the file."
    high = max(float(np.percentile(pooled, _HIGH)) for pooled in samples if len(pooled))
    pool = "mean" if rule.sum_stat == "mean" else "sum"
    where = "a sample" if len(strands) == 1 else "a sample of the strand with more signal"
    reason += f" In {where}, {_HIGH}% of the bins that are not zero have a {pool} up to {high:.3g}"
    ratio = high / _pooled_at_clip(rule, transform)
    if _FITS[0] <= ratio <= _FITS[1]:
        return rule, f"{reason}, so the rule is kept."
    how = "would be clipped" if ratio > 1 else "would be tiny"
    return _fitted(rule, ratio, transform), f"{reason}. These {how}, so they are rescaled."


def _published(assay: str, transform: str) -> tuple[Rule, str]:
    model, table = ("Basenji2", _BASENJI2) if transform == "basenji2" else ("Borzoi", _BORZOI)
    if assay in table:
        return table[assay], f"It starts from {model}'s rule for {assay}."
    lacking = f"{model} has no rule for {assay}" if assay else "The assay is unknown"
    return table[_FOR_COUNTS], f"{lacking}, so it starts from {model}'s rule for counts."


def _pooled(track: Track, width: int, is_mean: bool) -> Array:
    """Returns the sizes of the sampled bins that are not zero."""
    sums = [np.add.reduceat(b, np.arange(0, len(b), width)) for b in discovery.sample(track)]
    pooled = np.abs(np.concatenate([np.zeros(0), *sums])) / (width if is_mean else 1)
    return np.asarray(pooled[pooled > 0])


def _pooled_at_clip(rule: Rule, transform: str) -> float:
    arithmetic = TRANSFORMS[transform]
    pooled = float(arithmetic.statistics[rule.sum_stat].unsquash(np.array(rule.clip_soft)))
    return pooled / rule.scale if arithmetic.scales_first else pooled


def _fitted(rule: Rule, ratio: float, transform: str) -> Rule:
    """Moves the soft clip to the highest bins, and keeps the targets in the published range."""
    arithmetic = TRANSFORMS[transform]
    if arithmetic.scales_first:
        return rule._replace(scale=_round(rule.scale / ratio))
    assert rule.clip_soft is not None
    high = np.array(ratio * _pooled_at_clip(rule, transform))
    factor = float(arithmetic.statistics[rule.sum_stat].squash(high)) / rule.clip_soft
    clip = rule.clip and _round(rule.clip * factor)
    return Rule(rule.sum_stat, _round(rule.scale / factor), _round(rule.clip_soft * factor), clip)


def _round(value: float) -> float:
    return float(f"{value:.2g}")
