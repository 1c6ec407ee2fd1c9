"""A genome's contigs, and how other files' names for them are matched."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple, Self

import numpy as np

from genobeam.arrays import (
    TEXT,
    Array,
    Coded,
    Columns,
    Ints,
    coded,
    connected,
    numbered,
    text_hashes,
)
from genobeam.errors import InputError, Notes, counted, quote, some, suggest
from genobeam.inputs.delimited import split_lines
from genobeam.inputs.table import unnamed_columns
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans

_FORMS = "Give a UCSC chromAlias file, an NCBI assembly report, or two columns of names."
_NO_NAME = ("", "na", "n/a", "#n/a", "nan", "null", "none", ".", "-")
_UCSC_SOURCES = {"assembly", "custom", "ensembl", "genbank", "gencode", "ncbi", "refseq", "ucsc"}
_NCBI_ROLES = ("-molecule", "-scaffold", "-patch")
_NCBI_NAMES, _NCBI_LENGTH = (0, 4, 6, 9), 8


@dataclass(frozen=True, eq=False)
class Contigs:
    """A genome's contigs, in the order of its FASTA, or those of several genomes in turn.

    Names may repeat between genomes, so there a contig's full name is `GENOME/CONTIG`.
    """

    names: tuple[str, ...]
    lengths: Ints
    aliases: Mapping[str, int | None] = field(default_factory=dict)
    """The contig that each name in --aliases stands for; None if the FASTA lacks it."""
    genomes: tuple[str, ...] = ()
    """Their names. There are none where --fasta is one file."""
    firsts: tuple[int, ...] = (0,)
    """The first contig of each genome."""
    traits: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The other columns of the table of genomes."""

    @classmethod
    def joined(cls, parts: Mapping[str, "Contigs"], traits: Mapping[str, Sequence[str]]) -> Self:
        """Returns the contigs of several genomes, which are given by their names."""
        prefixes = {full_name(genome, ""): part for genome, part in parts.items()}
        names = tuple(prefix + name for prefix, part in prefixes.items() for name in part.names)
        lengths = np.concatenate([part.lengths for part in parts.values()])
        firsts = np.cumsum([0, *(len(part.names) for part in parts.values())])[:-1]
        joined = cls(names, lengths, {}, tuple(parts), tuple(firsts.tolist()), traits)
        if any("/" in genome for genome in parts) and len(set(names)) < len(names):
            raise InputError(
                "Two contigs are both GENOME/CONTIG. Take / out of the genomes' names."
            )
        return joined

    @cached_property
    def genome_of(self) -> Ints:
        """The number of each contig's genome."""
        return np.arange(len(self.firsts)).repeat(np.diff(self.firsts, append=len(self.names)))

    @cached_property
    def hashes(self) -> Array:
        """A uint64 for each contig, from its name."""
        return text_hashes(self.names)

    def of_genome(self, genome: int) -> range:
        """Returns the contigs of one genome."""
        is_last = genome + 1 == len(self.firsts)
        return range(self.firsts[genome], len(self.names) if is_last else self.firsts[genome + 1])

    @cached_property
    def own_names(self) -> tuple[str, ...]:
        """Each contig's name in its FASTA."""
        if not self.genomes:
            return self.names
        cuts = np.array([len(genome) + 1 for genome in self.genomes])[self.genome_of].tolist()
        return tuple(name[cut:] for name, cut in zip(self.names, cuts, strict=True))

    def columns(self, contig: Array) -> Columns:
        """Returns what records on these contigs hold: `chrom`, and any `genome` and its traits."""
        contig = contig.astype(np.min_scalar_type(len(self.names)))
        by_genome = {"genome": self.genomes, **self.traits} if self.genomes else {}
        texts = {name: np.array(cells, TEXT)[self.genome_of] for name, cells in by_genome.items()}
        columns = {name: coded(each, contig) for name, each in texts.items()}
        return {"chrom": coded(self.own_names, contig), **columns}

    @cached_property
    def offsets(self) -> Ints:
        """Where each contig starts on one axis that holds them all, with none touching."""
        return np.cumsum(self.lengths + 1) - (self.lengths + 1)

    def on_axis(self, contig: Array, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """Returns intervals on the common axis, cut to their contigs."""
        offsets, lengths = self.offsets[contig], self.lengths[contig]
        return offsets + starts.clip(0, lengths), offsets + ends.clip(0, lengths)

    def contig_at(self, positions: Array) -> Ints:
        """Returns the contig that holds each position of the common axis."""
        return np.searchsorted(self.offsets, positions, "right") - 1

    def spans(self, which: Array | slice = slice(None)) -> Spans:
        """Returns all the positions of some contigs, or of all, on the common axis."""
        return Spans.union(self.offsets[which], (self.offsets + self.lengths)[which])

    def __contains__(self, name: str) -> bool:
        """Whether it is a contig's name, though among several genomes it may not say whose."""
        return self.find(name) is not None or name in self._in_genomes

    def find(self, name: str) -> int | None:
        """Returns the contig of that name or alias, or else the only one spelled like it."""
        if (exact := self._by_name.get(name)) is not None:
            return exact
        if name in self.aliases:
            return self.aliases[name]
        spellings = self._by_stem.get(_stem(name), ())
        return next(iter(spellings)) if len(spellings) == 1 else None

    def numbers(self, names: Array) -> Ints:
        """Returns the contig that `find` gives for each name, or -1."""
        if isinstance(names, Coded):
            distinct, which = numbered(names)
            return self.numbers(np.array(distinct, object))[which]
        numbers = np.fromiter(map(self._by_name.get, names.tolist(), repeat(-1)), np.int64)
        if (is_other := numbers < 0).any():
            distinct, which = numbered(names[is_other])
            found = [-1 if number is None else number for number in map(self.find, distinct)]
            numbers[is_other] = np.array(found)[which]
        return numbers

    def hint(self) -> str:
        """Returns the end of a message about a name that `find` does not know."""
        if self.genomes:
            return (
                f"--fasta has several genomes, so write a contig as GENOME/CONTIG, such as "
                f"{self.names[0]}, or give a table a column genome. Or build a dataset for each "
                "genome, and read them together with genobeam.combine."
            )
        way_out = "add them to the --aliases file" if self.aliases else "give them with --aliases"
        return f"The FASTA has {some(self.names)}. If its contigs have other names, {way_out}."

    def select(self, names: Iterable[str], flag: str, notes: Notes) -> list[int]:
        """Returns the contigs that an option names, and refuses a name that is unknown.

        A genome's name stands for all its contigs, and a contig's own for that of every genome.
        """
        found, several = {}, list[int]()
        for name in names:
            if name in self.genomes:
                several += self.of_genome(self.genomes.index(name))
            elif (index := self.find(name)) is not None:
                found[name] = index
            elif name in self._in_genomes:
                several += self._in_genomes[name]
            elif self.genomes:
                raise InputError(
                    f"{flag} names {quote(name)}, which is no genome or contig of --fasta."
                    f"{suggest(name, self.genomes)} The genomes are {some(self.genomes)}."
                )
            else:
                raise InputError(
                    f"{flag} names {quote(name)}, which the FASTA lacks."
                    f"{suggest(name, self.names[:10_000])} {self.hint()}"
                )
        self.tell_of_spellings(flag, found, notes)
        return [*found.values(), *several]

    def tell_of_spellings(self, source: str, found: dict[str, int], notes: Notes) -> None:
        """Tells of the names in `found` that the FASTA spells in another way. -1 is no contig."""
        own = {name: self.names[at] for name, at in found.items() if at >= 0}
        if pairs := [f"{name} as {own[name]}" for name in own if name != own[name]]:
            notes.tell(f"{source}: read {some(pairs, 3)}, as the FASTA spells them.")

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    @cached_property
    def _in_genomes(self) -> dict[str, list[int]]:
        """The contigs that have each name, in their own genomes."""
        found: dict[str, list[int]] = {}
        for number, name in enumerate(self.own_names if self.genomes else ()):
            found.setdefault(name, []).append(number)
        return found

    @cached_property
    def _by_stem(self) -> dict[str, set[int | None]]:
        stems: dict[str, set[int | None]] = defaultdict(set)
        for name, index in (*self._by_name.items(), *self.aliases.items()):
            stems[_stem(name)].add(index)
        return stems


def full_name(genome: str, contig: str) -> str:
    """Returns the name of a contig among those of several genomes. It must suit a BED file."""
    return f"{genome.replace(' ', '_')}/{contig}"


def full_names(rows: Mapping[str, Any]) -> Array:
    """Returns the `full_name` of each row's contig."""

    def joined(genomes: Any, contigs: Any) -> Array:
        spaceless = np.strings.replace(np.asarray(genomes, TEXT), " ", "_")
        return np.asarray(spaceless + "/" + np.asarray(contigs, TEXT))

    genome, chrom = rows["genome"], rows["chrom"]
    if (  # as `Contigs.columns` gives them
        isinstance(genome, Coded)
        and isinstance(chrom, Coded)
        and len(genome.texts) == len(chrom.texts) <= len(chrom)
        and np.array_equal(genome.codes, chrom.codes)
    ):
        return coded(joined(genome.texts, chrom.texts), chrom.codes)
    genomes, of_genome = numbered(genome if hasattr(genome, "tolist") else np.array(genome, TEXT))
    chroms, of_chrom = numbered(chrom if hasattr(chrom, "tolist") else np.array(chrom, TEXT))
    pairs, codes = np.unique(of_genome * len(chroms) + of_chrom, return_inverse=True)
    one, other = np.divmod(pairs, len(chroms))
    return coded(joined(np.array(genomes, TEXT)[one], np.array(chroms, TEXT)[other]), codes)


def is_mitochondrion(name: str) -> bool:
    """Whether a name is chrM or MT, in any spelling."""
    return _stem(name) == "m"


def _stem(name: str) -> str:
    stem = name.lower().removeprefix("chr") or name.lower()
    return "m" if stem == "mt" else stem


class _Row(NamedTuple):
    """Names of one sequence."""

    line: int
    names: list[str]
    length: int | None


def with_aliases(contigs: Contigs, path: str, encoding: str | None, notes: Notes) -> Contigs:
    """Returns the same contigs, which now answer to the names in a file too."""
    rows = _without_remarks(path, _rows(TextFile(path, encoding, notes)), contigs, notes)
    if not rows:
        raise InputError(f"{path} has no line with two names. {_FORMS}")
    groups = _groups(rows)
    listed = {name for group in groups for name in group}
    aliases: dict[str, int | None] = {}
    for group in groups:
        found = _contigs_named(group, contigs, listed)
        if len(found) > 1:
            first, second = (contigs.names[index] for index in found[:2])
            lines = [row.line for row in rows if not group.isdisjoint(row.names)]
            raise InputError(
                f"{path}, line {some(lines)}: this makes {quote(first)} and {quote(second)} names "
                "of one contig, but the FASTA has both. Correct or remove it."
            )
        aliases |= dict.fromkeys(sorted(group), found[0] if found else None)
    if all(index is None for index in aliases.values()):
        raise InputError(
            f"{path} names none of the FASTA's contigs: it has {some(rows[0].names)}, and the "
            f"FASTA has {some(contigs.names)}. It may be for another assembly."
        )
    aliased = _without_other_lengths(path, rows, replace(contigs, aliases=aliases), notes)
    _check_crossings(path, rows, aliased, notes)
    return aliased


def _rows(text: TextFile) -> list[_Row]:
    text.check_size()
    table: dict[tuple[str, ...], int] = {}
    for number, cells in split_lines(text):
        if not cells[0].startswith("#"):
            table.setdefault(tuple(cells), number)
    skipped = 1 if _has_row_numbers(list(table)) else 0
    rows = [_row(number, cells[skipped:]) for cells, number in table.items()]
    return [row for row in rows if len(row.names) > 1 or (row.names and row.length)]


def _has_row_numbers(table: list[tuple[str, ...]]) -> bool:
    """Whether R or pandas has numbered the rows. Those numbers are not contigs 1, 2, 3."""
    if len(table) < 2 or max(map(len, table[1:])) < 3:
        return False
    header, *rows = table
    is_unnamed = not header[0] or unnamed_columns(header, rows) == 1
    return is_unnamed and all(cells[0].isdecimal() for cells in rows) and rows[0][0] in ("0", "1")


def _row(line: int, cells: tuple[str, ...]) -> _Row:
    names, length = list(cells), None
    if len(cells) > 6 and cells[1].lower().endswith(_NCBI_ROLES):
        names = [cells[at] for at in _NCBI_NAMES if at < len(cells)]
        if len(cells) > _NCBI_LENGTH and cells[_NCBI_LENGTH].isdecimal():
            length = int(cells[_NCBI_LENGTH])
    elif len(cells) > 2 and cells[2].partition(",")[0].lower() in _UCSC_SOURCES:
        names = names[:2]  # UCSC's database table: alias, chrom, source
    names = [name for name in dict.fromkeys(names) if name.lower() not in _NO_NAME]
    return _Row(line, names, length)


def _without_remarks(path: str, rows: list[_Row], contigs: Contigs, notes: Notes) -> list[_Row]:
    """Removes what rows of more than two names share: a remark, such as "primary"."""
    seen: dict[str, _Row] = {}
    remarks: set[str] = set()
    for row in (row for row in rows if len(row.names) != 2):
        for name in row.names:
            earlier = seen.setdefault(name, row)
            if earlier.names == row.names:
                continue
            if contigs.find(name) is not None:
                raise InputError(
                    f"{path}, lines {earlier.line} and {row.line}: {quote(name)} is given as a "
                    f"name of two contigs. {_FORMS}"
                )
            remarks.add(name)
    if remarks:
        shown = some([quote(name) for name in sorted(remarks)])
        notes.tell(f"{path}: skipped {shown}, which several contigs have in their rows.")
    kept = [row._replace(names=[n for n in row.names if n not in remarks]) for row in rows]
    return [row for row in kept if row.names]


def _groups(rows: list[_Row]) -> list[set[str]]:
    """Returns all the names of each sequence, joining rows that have a name in common."""
    names = dict.fromkeys(name for row in rows for name in row.names)
    number = {name: at for at, name in enumerate(reversed(names))}
    links = np.array([(number[row.names[0]], number[name]) for row in rows for name in row.names])
    groups = defaultdict(set)
    for name, root in zip(number, connected(len(number), *links.T).tolist(), strict=True):
        groups[root].add(name)
    return list(groups.values())


def _contigs_named(group: set[str], contigs: Contigs, listed: set[str]) -> list[int]:
    """Finds a group's contigs. Another spelling counts only if the file lacks their own."""
    found = {contigs.find(name) for name in group}
    indexes = sorted(index for index in found if index is not None)
    exact = [index for index in indexes if contigs.names[index] in group]
    return exact or [index for index in indexes if contigs.names[index] not in listed]


def _without_other_lengths(path: str, rows: list[_Row], contigs: Contigs, notes: Notes) -> Contigs:
    """Removes the aliases of a sequence of another length: GRCh37's MT is not hg19's chrM."""
    found = [(row, at) for row in rows if (at := contigs.find(row.names[0])) is not None]
    differing = [(row, at) for row, at in found if row.length not in (None, contigs.lengths[at])]
    if not differing:
        return contigs
    row, at = differing[0]
    problem = (
        f"{path}, line {row.line}: {contigs.names[at]} has {row.length:,} bp, but "
        f"{contigs.lengths[at]:,} in the FASTA ({counted(len(differing), 'such contig')})."
    )
    if 2 * len(differing) >= len(found):
        raise InputError(f"{problem} Give --aliases the report of the FASTA's own assembly.")
    notes.warn(
        "doubtful-aliases",
        f"{problem} The other names in such a line are not taken for that contig.",
    )
    others = {name: None for row, _ in differing for name in row.names}
    return replace(contigs, aliases={**contigs.aliases, **others})


def _check_crossings(path: str, rows: list[_Row], contigs: Contigs, notes: Notes) -> None:
    """Refuses row numbers that make `2` a name of `chr1`. A file may also say so on purpose."""
    for name, index in contigs.aliases.items():
        other = contigs.aliases.get(f"chr{name}", index)
        if index is not None and other is not None and other != index:
            problem = (
                f"{path} makes {quote(name)} a name of {contigs.names[index]}, but chr{name} a "
                f"name of {contigs.names[other]}."
            )
            firsts = [row.names[0] for row in rows if row.names[0].isdecimal()]
            numbers = list(map(str, range(len(firsts) + 1)))
            if name in firsts and firsts in (numbers[:-1], numbers[1:]):
                raise InputError(f"{problem} Its first column counts the rows, so remove it.")
            notes.warn("doubtful-aliases", f"{problem} Check that each of its columns holds names.")
            return
