"""Writes the table."""

import os
from collections.abc import Sequence

from genobeam import storage
from genobeam.commands.build.config import BuildConfig
from genobeam.commands.targets import metadata
from genobeam.commands.targets.proposal import Rule, propose
from genobeam.core.notes import Notes
from genobeam.errors import InputError
from genobeam.tracks import made_table
from genobeam.tracks.formats import FORMATS
from genobeam.tracks.table import TargetsTable

_COLUMNS = ("identifier", "file", "clip", "clip_soft", "scale", "sum_stat", "strand_pair")


def write_table(
    files: Sequence[str],
    out: str,
    preset: str | None,
    metadata_file: str | None,
    overwrite: bool,
    notes: Notes,
) -> TargetsTable:
    """Each row's cell `reason` says why it has its numbers."""
    if storage.exists(out) and not overwrite:
        raise InputError(f"{out} exists, and may have been edited. Give --overwrite to replace it.")
    build = BuildConfig(fasta=out, targets=files, preset=preset)  # for its bins and transform
    tracks = made_table.listed_tracks(files, None, notes)
    specs, abouts = [track.spec for track in tracks], [metadata.About()] * len(tracks)
    if metadata_file:
        abouts = metadata.read_metadata(metadata_file, specs, notes)
        specs = metadata.described(specs, abouts)
    tracks = [track._replace(spec=spec) for track, spec in zip(tracks, specs, strict=True)]
    specs = made_table.upright(tracks, {at for at, one in enumerate(abouts) if one.strand == "-"})
    made_table.tell_of_strands(specs, notes)
    made_table.warn_of_lone_strands(specs, notes)
    rows, cells = [], []
    proposals: dict[int, tuple[Rule, str]] = {}
    for at, spec in enumerate(specs):
        if at not in proposals:
            pair = sorted({at, spec.strand_pair})
            found = propose([tracks[n] for n in pair], abouts[at].assay, build.transform, build.bin)
            proposals |= dict.fromkeys(pair, found)
        rule, reason = proposals[at]
        rows.append(spec.model_copy(update=rule._asdict() | {"scale": rule.scale * spec.scale}))
        cells.append(dict.fromkeys(_COLUMNS, "") | {"file": _from_table(spec.file, out)})
        if FORMATS[spec.format].read_columns:
            cells[-1] |= {"count": "", "shift": ""}
        cells[-1] |= {"description": "", "reason": reason}
    table = TargetsTable(tuple(rows), tuple(cells))
    table.warn_of_formulas(notes)
    storage.write(out, table.text())
    return table


def _from_table(file: str, table: str) -> str:
    """Relative where the file is in the table's folder or below, so that both can be moved."""
    folder = storage.parent(table)
    return os.path.relpath(file, folder) if file.startswith(folder + "/") else file
