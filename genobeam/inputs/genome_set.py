"""Finds the genomes that --fasta names: in a folder, by a pattern, in a list or in a table."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from natsort import natsorted, ns

from genobeam import storage, tsv
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs.files import InputFile, identify
from genobeam.inputs.paths import names_many, paths_among, places_of
from genobeam.inputs.table import INDEX_NAMES, TableFormat, TableReader, normal_name
from genobeam.inputs.text import TextFile
from genobeam.records.feature import RESERVED
from genobeam.storage import cache
from genobeam.storage.threads import in_threads

ROLE = "genome "
"""What stands before a genome's name in its role among a job's inputs."""

_COMPRESSION = re.compile(r"(?i)(\.(gz|bgz|bz2|xz|zst))+$")
_SUFFIX = re.compile(r"(?i)(?<=.)\.(fa|fas|fasta|fna|fsa|fsa_nt|mfa|2bit)$")
_HEADING = re.compile(rb'(?im)(^|[\t,; "#])(genome|file)([\t,; "]|$)')
_TAKEN = (*RESERVED, "name", "label", "label_mask", "is_peak", "target", "umap", "plan_row")


@dataclass(frozen=True)
class GenomeSet(InputFile):
    """Several genomes, which stand where one FASTA would.

    `path` is their table, or else the folder of the first. `digest` covers their names, their
    content and their traits.
    """

    names: tuple[str, ...] = field(default=(), compare=False)
    files: tuple[InputFile, ...] = field(default=(), compare=False)
    traits: dict[str, list[str]] = field(default_factory=dict, compare=False)
    """The other columns of the table, each with a cell for every genome."""

    @property
    def members(self) -> tuple[InputFile, ...]:
        return self.files


class _Row(NamedTuple):
    name: str
    path: str
    traits: dict[str, str]


def identify_fasta(
    given: str | Sequence[str], notes: Notes, encoding: str | None = None
) -> InputFile:
    """Identifies what --fasta names. It is a `GenomeSet`, unless that is just one FASTA file."""
    paths = [given] if isinstance(given, str) else given
    path = paths[0]
    if len(paths) > 1 or names_many(path):
        found = dict.fromkeys(each for one in paths for each in _files_in(one, notes))
        rows = [_Row(name_of(each), each, {}) for each in found]
        path = storage.parent(rows[0].path)
    elif _is_table(path, encoding):
        rows = _read_table(TextFile(path, encoding, notes), notes)
    else:
        return replace(identify(path), encoding=encoding)
    rows = natsorted(sorted(rows, key=lambda row: row.name), lambda r: r.name, alg=ns.IGNORECASE)
    _check_names(rows)
    identified = in_threads(lambda row: identify(row.path, ends_suffice=True), rows)
    files = tuple(replace(file, encoding=encoding) for file in identified)
    names = tuple(row.name for row in rows)
    traits = {column: [row.traits[column] for row in rows] for column in rows[0].traits}
    digest = cache.key(names, [file.digest for file in files], list(traits.items()))
    stamp = cache.key([(file.path, file.stamp) for file in files])
    size = sum(file.size for file in files)
    return GenomeSet(
        path, size, f"genomes:{digest}", stamp, names=names, files=files, traits=traits
    )


def fasta_inputs(fasta: InputFile) -> dict[str, InputFile]:
    """Returns a FASTA by its role among a job's inputs, and each file of a set by its own."""
    files = zip(fasta.names, fasta.files, strict=True) if isinstance(fasta, GenomeSet) else ()
    return {"fasta": fasta} | {ROLE + name: file for name, file in files}


def name_of(path: str) -> str:
    """Returns a genome's name: that of its file, less the FASTA and compression suffixes."""
    return _SUFFIX.sub("", _COMPRESSION.sub("", posixpath.basename(path)))


def is_named_as_fasta(path: str) -> bool:
    """Returns whether a path has the suffix of a FASTA or a 2bit file."""
    return _SUFFIX.search(_COMPRESSION.sub("", path)) is not None


def refuse_for_many(options: object) -> None:
    """Refuses the options whose files are of one genome, and cannot say which."""
    for name in ("targets", "unmappable", "variants", "alignment", "aliases"):
        if getattr(options, name, None):
            raise InputError(
                f"--{name} is for one genome, and this dataset has several. Build a dataset for "
                "each genome, and read them together with genobeam.combine."
            )


def _files_in(given: str, notes: Notes) -> list[str]:
    if not names_many(given):
        return [given]
    paths = [path for path in paths_among(given) if not path.endswith((".fai", ".gzi"))]
    found = [path for path in paths if is_named_as_fasta(path)]
    others = sorted(tsv.cell(posixpath.basename(path)) for path in set(paths).difference(found))
    if not found:
        holds = f" It has {some(others)}." if others else ""
        raise InputError(
            f"{given} has no FASTA files, which end in .fa, .fasta or .fna.{holds} For files in "
            "folders of their own, give a pattern such as 'genomes/*/*.fna'."
        )
    if others:
        notes.tell(f"{given}: left out {counted(len(others), 'name')} of no FASTA: {some(others)}.")
    return found


def _check_names(rows: list[_Row]) -> None:
    seen: dict[str, _Row] = {}
    for row in rows:
        if not row.name.isprintable():
            raise InputError(f"The genome {quote(row.name)} has unprintable characters. Rename it.")
        if (earlier := seen.setdefault(row.name.replace(" ", "_"), row)) is not row:
            raise InputError(
                f"Two genomes are called {quote(row.name)}: {earlier.path} and {row.path}. Leave "
                "one out, or name them in a table with the columns genome and file."
            )


def _is_table(path: str, encoding: str | None) -> bool:
    with suppress(InputError):  # reading it as a FASTA will say what is wrong
        head = (
            next(TextFile(path, encoding).blocks("replace"), b"") if storage.exists(path) else b""
        )
        is_fasta = head.lstrip().startswith(b">") or b"\n>" in head or is_named_as_fasta(path)
        is_headed = _HEADING.search(head[:2000]) and not head.startswith((b"LOCUS", b"ID  ", b"<"))
        return not is_fasta and bool(is_headed or path.lower().endswith((".csv", ".tsv")))
    return False


class _GenomesFormat(TableFormat):
    def is_row(self, cells: list[str]) -> bool:
        return any(map(is_named_as_fasta, cells))

    def is_header(self, cells: list[str]) -> bool:
        return "file" in map(normal_name, cells)

    def starts_with_row_names(self, header: list[str], rows: list[list[str]]) -> bool:
        return all(row and row[0].isdigit() for row in rows) and max(map(len, rows)) > len(header)


def _read_table(text: TextFile, notes: Notes) -> list[_Row]:
    text.check_size()
    table, rows = TableReader(text, _GenomesFormat()), []
    headings, genome, file = (
        table.dialect.headings,
        table.position("genome"),
        table.position("file"),
    )
    if file is None:
        raise InputError(
            f"{text.path} is not FASTA. A table of genomes needs a header row with the columns "
            "genome and file. Give a table of sequences to --sequences."
        )
    traits = {
        at: heading
        for at, heading in enumerate(headings)
        if heading and at not in (genome, file) and (at or normal_name(heading) not in INDEX_NAMES)
    }
    for heading in traits.values():
        table.position(heading)  # refuses a repeated column
        if normal_name(heading) in _TAKEN or not heading.isprintable():
            splits = " To hold genomes out, name them in --valid and --test."
            raise InputError(
                f"{text.path} has a column {quote(heading)}, which cannot be a feature of the "
                f"records. Rename it.{splits if normal_name(heading) == 'split' else ''}"
            )
    for line, found in table.rows():
        where, cells = f"{text.path}, line {line}", found + [""] * len(headings)
        if len(found) > len(headings):
            raise InputError(f"{where}: more cells than the header has; quote its text.")
        if not cells[file] or (genome is not None and not cells[genome]):
            raise InputError(f"{where}: the row has no {'genome' if cells[file] else 'file'}.")
        places = places_of(cells[file], text.path)
        if (path := next(filter(storage.exists, places), None)) is None:
            raise InputError(f"{where}: there is no file {' or '.join(places)}.")
        name = name_of(path) if genome is None else cells[genome]
        rows.append(_Row(name, path, {heading: cells[at] for at, heading in traits.items()}))
    if not rows:
        raise InputError(f"{text.path} lists no genomes.")
    table.report(notes)
    return rows
