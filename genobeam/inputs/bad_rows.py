"""Gathers the rows of an input that cannot be used, and then refuses the file or warns."""

from dataclasses import dataclass, field
from typing import NamedTuple

from genobeam.errors import InputError, Notes, counted
from genobeam.inputs.contigs import Contigs

UNKNOWN, PAST_END, NO_STRAND = "unknown contig", "past the contig's end", "no strand"
"""The reasons that several formats share."""
_SHOWN = 5


class BadRow(NamedTuple):
    """A row that cannot be used, as dropped.tsv lists it."""

    line: int
    chrom: str
    start: str
    end: str
    reason: str
    """One of a few short phrases, for counting."""
    detail: str


@dataclass
class BadRows:
    """One file's bad rows."""

    path: str
    skip: bool | None
    """What --skip-bad-rows says. None for a file that it does not apply to."""
    rows: list[BadRow] = field(default_factory=list)
    count: int = 0

    def add(self, row: BadRow) -> None:
        """Counts a row, and keeps it if it may be shown or listed."""
        self.count += 1
        if self.skip or len(self.rows) < 1000:
            self.rows.append(row)

    def assembly_hint(self, contigs: Contigs) -> str:
        """Returns the likely cause of rows that have no place in the genome, if there are any."""
        reasons = {row.reason for row in self.rows}
        if PAST_END in reasons:
            return "The rows may be for another assembly than the FASTA."
        return contigs.hint() if UNKNOWN in reasons else ""

    def settle(self, total: int, notes: Notes, hint: str = "") -> None:
        """Refuses the file, or warns, if any of its `total` rows is bad."""
        if not self.count:
            return
        self.rows.sort()
        if self.skip and self.count < total:
            first = self.rows[0]
            notes.warn(
                "skipped-rows",
                f"{self.path}: skipped {counted(self.count, 'bad row')}, "
                f"the first on line {first.line}: {first.detail}. {hint}".strip(),
            )
            return
        lines = [f"{self.path}: {self.count:,} of {counted(total, 'row')} cannot be used."]
        lines += [f"  line {row.line}: {row.detail}" for row in self.rows[:_SHOWN]]
        if self.count > _SHOWN:
            lines.append(f"  and {self.count - _SHOWN:,} more")
        lines += [hint] if hint else []
        or_skip = ", or leave them out with --skip-bad-rows, which lists each"
        lines.append(f"Correct them{or_skip if self.skip is False else ''}.")
        raise InputError("\n".join(lines))
