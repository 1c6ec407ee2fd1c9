"""What ENCODE's metadata.tsv says of track files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted, some
from genobeam.inputs.table import Table, normal_name
from genobeam.tracks.transforms import TrackSpec

_ACCESSION = re.compile(r"ENCFF\d{3}[A-Z]{3}")
_KEYS = ("file accession", "accession")
_ASSAYS = {"CAGE": "cage", "DNASE": "dnase", "ATAC": "atac", "CHIP": "chip", "RNA": "rna-seq"}
"""By the name that the published tables use, a word that ENCODE's names for the assay hold."""
_SAMPLE_COLUMNS = (
    *("experiment accession", "biological replicate(s)", "technical replicate(s)"),
    *("file assembly", "file analysis title"),
)


class About(NamedTuple):
    assay: str = ""
    """A key of `_ASSAYS`, or else what ENCODE calls it."""
    description: str = ""
    strand: str = ""
    sample: tuple[str, ...] = ()
    """The same for the two strands of one signal."""


def read_metadata(path: str, specs: Sequence[TrackSpec], notes: Notes) -> list[About]:
    """For each track. One is known by its name, or by an accession within its name."""
    rows, found = _rows(path, notes), []
    for spec in specs:
        keys = [spec.identifier, *_ACCESSION.findall(spec.identifier)]
        found.append(next((_about(rows[key]) for key in keys if key in rows), About()))
    absent = [spec.identifier for spec, one in zip(specs, found, strict=True) if one == About()]
    if len(absent) == len(specs):
        raise InputError(
            f"{path} lists none of these tracks: it has {some(list(rows), 3)}, and the files are "
            f"called {some(absent, 3)}. Keep the accession in each file's name."
        )
    if absent:
        notes.warn(f"{path} does not list {counted(len(absent), 'track')}: {some(absent)}.")
    return found


def described(specs: Sequence[TrackSpec], abouts: Sequence[About]) -> list[TrackSpec]:
    """With descriptions, and with the strands that the metadata knows named `+` and `-`."""
    changes: list[dict[str, object]] = [
        {"description": about.description} if about.description else {} for about in abouts
    ]
    samples = defaultdict(list)
    for at, about in enumerate(abouts):
        if about.strand and specs[at].strand_pair == at:
            samples[about.sample].append(at)
            changes[at] |= {"identifier": specs[at].identifier + about.strand, "lone_strand": True}
    for members in samples.values():
        if sorted(abouts[at].strand for at in members) == ["+", "-"]:
            for at, other in (members, members[::-1]):
                changes[at] |= {"strand_pair": other, "lone_strand": False}
    return [spec.model_copy(update=change) for spec, change in zip(specs, changes, strict=True)]


def _rows(path: str, notes: Notes) -> dict[str, dict[str, str]]:
    """By accession, the cells by their column's normal name."""

    def is_header(cells: list[str]) -> bool:
        return not set(map(normal_name, _KEYS)).isdisjoint(map(normal_name, cells))

    table = Table(path, lambda cells: any(map(_ACCESSION.fullmatch, cells)), is_header, notes=notes)
    key = table.position(*_KEYS)
    if table.header is None or key is None or table.position("assay") is None:
        raise InputError(f"{path} needs the columns 'File accession' and 'Assay', as ENCODE's has.")
    names = list(map(normal_name, table.header))
    return {
        cells[key]: dict(zip(names, cells, strict=False))
        for chunk in table.chunks()
        for cells in zip(*map(chunk.column, range(len(names))), strict=True)
    }


def _about(row: dict[str, str]) -> About:
    def cell(name: str) -> str:
        return row.get(normal_name(name), "")

    stated = cell("assay").lower().replace("rampage", "cage")
    assay = next((name for name, word in _ASSAYS.items() if word in stated), cell("assay"))
    target = re.sub(r"-(human|mouse)$", "", cell("experiment target"))
    description = ":".join(filter(None, [assay, target, cell("biosample term name")]))
    side, _, signal = cell("output type").lower().partition(" strand ")
    strand = {"plus": "+", "minus": "-"}.get(side, "")
    return About(assay, description, strand, (signal, *map(cell, _SAMPLE_COLUMNS)))
