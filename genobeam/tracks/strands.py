"""What the names of tracks say of their strands."""

import re
from collections.abc import Iterator, Sequence

from genobeam.tracks.transforms import TrackSpec

_WORDS = (("plus", "minus"), ("forward", "reverse"), ("fwd", "rev"), ("+", "-"))
_STRAND_WORD = re.compile(
    r"(?i)(?<![a-z])(plus|minus|forward|reverse|fwd|rev|pos|neg|pl|mn|str[12])(?![a-z])"
)
"""The last few may mean something else, or either strand, so they pair nothing."""


def pair_by_name(names: Sequence[str]) -> list[int]:
    """The position of each name's opposite strand, or its own. The two differ in one word."""
    places = {name.lower(): at for at, name in enumerate(names)}
    pairs = list(range(len(names)))
    for at, name in enumerate(names):
        for minus, _ in _as_minus(name):
            other = places.get(minus, at)
            if pairs[at] == at and pairs[other] == other:
                pairs[at], pairs[other] = other, at
    return pairs


def names_a_strand(name: str) -> bool:
    return _STRAND_WORD.search(name) is not None


def strands_of(tracks: Sequence[TrackSpec]) -> list[str]:
    """`+`, `-`, or `.` for a track with no pair.

    Where neither a pair's names nor its rule for counting tell, the first of the two is `+`.
    """
    strands = ["."] * len(tracks)
    for at, track in enumerate(tracks):
        if (pair := track.strand_pair) > at:
            is_turned = _is_plus_of(tracks[pair], track)
            strands[at], strands[pair] = ("-", "+") if is_turned else ("+", "-")
    return strands


def joint_name(plus: str, minus: str) -> str:
    """One name for a pair: that of its plus strand, without the strand."""
    shared = (rest for name, rest in _as_minus(plus) if name == minus.lower())
    return next(shared, plus.removesuffix("+")) or plus


def _is_plus_of(plus: TrackSpec, minus: TrackSpec) -> bool:
    if plus.reads and plus.reads.strand:
        return plus.reads.strand == "+"
    if plus.identifier.endswith("+") and minus.identifier.endswith("-"):
        return True
    return any(name == minus.identifier.lower() for name, _ in _as_minus(plus.identifier))


def _as_minus(name: str) -> Iterator[tuple[str, str]]:
    """For each word in it for the plus strand, the last first: the lower-case name that the minus
    strand would have, and the name without that word."""
    for plus, minus in _WORDS:
        for found in reversed(list(re.finditer(re.escape(plus), name, re.IGNORECASE))):
            before, after = name[: found.start()], name[found.end() :]
            yield (before + minus + after).lower(), (before.rstrip("._- ") + after).strip("._- ")
