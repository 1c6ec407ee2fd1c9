"""What a user says of a table's columns: --columns and --label-column."""

import re
from collections.abc import Mapping, Sequence

from genobeam.errors import quote, suggest

ROLES = ("chrom", "start", "end", "name", "strand", "split", "summit", "abs_summit", "width")
NONE = "none"
_MOST_COLUMNS = 1_000_000


def parse_columns(value: object) -> object:
    """Checks --columns, and gives its `role=column` items in one order, for the fingerprint."""
    if isinstance(value, Mapping):
        value = [f"{role}={NONE if column is None else column}" for role, column in value.items()]
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise ValueError("expected items such as chrom=2,start=3,end=4")
    given: dict[str, str] = {}
    for item in filter(str.strip, map(str, items)):
        role, _, column = (part.strip() for part in item.partition("="))
        role, column = role.lower(), NONE if column.lower() == NONE else column
        if role not in ROLES or not column:
            raise ValueError(
                f"{quote(item)} is not ROLE=COLUMN.{suggest(role, set(ROLES) - {role})} "
                f"The roles are {', '.join(ROLES)}"
            )
        if given.setdefault(role, column) != column:
            raise ValueError(f"{role} is given twice")
        if column == NONE and role in ROLES[:3]:
            raise ValueError(f"{role} cannot be {NONE}")
    if "summit" in given and "abs_summit" in given:
        raise ValueError("give either summit or abs_summit")
    return tuple(f"{role}={given[role]}" for role in ROLES if role in given)


def column_number(text: str) -> int | None:
    """The index, from 0, that a number from 1 stands for. None for a name."""
    return int(text) - 1 if re.fullmatch(r"[0-9]{1,8}", text) else None


def expand_range(text: str) -> list[str]:
    """`4-6` as 4, 5 and 6. Anything else stays as it is."""
    ends = re.fullmatch(r"([0-9]{1,8})-([0-9]{1,8})", text)
    if ends is None or not int(ends[1]) <= int(ends[2]) <= _MOST_COLUMNS:
        return [text]
    return [str(number) for number in range(int(ends[1]), int(ends[2]) + 1)]


def as_ranges(indexes: Sequence[int]) -> list[str]:
    """Column indexes as a user would give them: 3, 4, 5 and 8 as `4-6` and `9`."""
    runs: list[list[int]] = []
    for number in (index + 1 for index in indexes):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
