"""Rows that cannot be used: refused together, or with --skip-bad-rows set aside."""

from dataclasses import dataclass, field
from typing import NamedTuple

from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted

OR_SKIP = ", or leave them out with --skip-bad-rows, which lists each"
_SHOWN = 5


class BadRow(NamedTuple):
    line: int
    chrom: str
    start: str
    end: str
    reason: str
    """One of a few short phrases, for counting."""
    detail: str


@dataclass
class BadRows:
    path: str
    skip: bool
    rows: list[BadRow] = field(default_factory=list)
    count: int = 0

    def add(self, row: BadRow) -> None:
        self.count += 1
        if self.skip or len(self.rows) < 1000:
            self.rows.append(row)

    def settle(self, total: int, notes: Notes, hint: str = "") -> None:
        """Refuses the file, or warns, if any of its `total` rows is bad."""
        if not self.count:
            return
        self.rows.sort()
        if self.skip and self.count < total:
            first = self.rows[0]
            notes.warn(
                f"{self.path}: skipped {counted(self.count, 'bad row')}, "
                f"the first on line {first.line}: {first.detail}. {hint}".strip()
            )
            return
        lines = [f"{self.path}: {self.count:,} of {counted(total, 'row')} cannot be used."]
        lines += [f"  line {row.line}: {row.detail}" for row in self.rows[:_SHOWN]]
        if self.count > _SHOWN:
            lines.append(f"  and {self.count - _SHOWN:,} more")
        lines += [hint] if hint else []
        lines.append(f"Correct them{'' if self.skip else OR_SKIP}.")
        raise InputError("\n".join(lines))
