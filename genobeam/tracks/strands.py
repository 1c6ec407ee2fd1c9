"""What the names of tracks say of their strands."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from genobeam.errors import InputError, some
from genobeam.tracks.spec import TrackSpec

HOW_TO_PAIR = (
    "In a targets table, set a track's strand_pair to the row of its opposite strand, or to its "
    "own row, with no lone_strand, if it is not stranded."
)

_CLEAR_WORDS = {"plus": "minus", "forward": "reverse", "fwd": "rev"}
_OPPOSITES = _CLEAR_WORDS | {"+": "-", "pos": "neg", "positive": "negative", "pl": "mn"}
_OPPOSITES |= {"str1": "str2", "sense": "antisense", "watson": "crick", "fw": "rv"}
_OPPOSITES |= {"strand1": "strand2", "top": "bottom", "f": "r", "p": "m"}
"""Only the clear words pair tracks. The others may mean something else, or either strand."""
_PLUS_OF = {minus: plus for plus, minus in _OPPOSITES.items()}
_TELLING_ALONE = {"+", "-", "pos", "neg", "str1", "str2", "watson", "crick"}
_WORD = re.compile(
    r"(?i:(?<![a-z])str(?:and)?[12](?!\d)|(?:plus|minus|forward|reverse|fwd|rev)(?=strand))"
    r"|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\+|-(?![A-Za-z\d])"
)
_WORD_ENDING = re.compile(r"(?i)(plus|minus|forward|reverse|fwd|rev)(?=strand|[^a-z]|$)")
_OF_FILES = re.compile(
    r"(?i)strand(ed)?|raw|sig(nal)?|cov(erage)?|counts?|reads|r|rep(licate)?|all|uniq(ue)?|sorted"
    r"|merged|scaled|norm(ali[sz]ed)?|[crt]pm|[rf]pkm|out|hg|mm|txt|tsv|gz|bw|w|bigwig|bedgraph"
)
"""Words that may follow a strand. Any other, as in `plus_serum`, may make it a condition."""
_WEAK_WORDS = {"strand1", "strand2", "top", "bottom", "f", "r", "p", "m"}
"""They count only in a name that has no other word for a strand."""
_PROTEIN = re.compile(r"(?i)(?<![a-z])(CD\d+[a-z]{0,2}?(\+|-|plus|minus|pos|neg)|rev[-_ ]?erb)")


class _Side(NamedTuple):
    """The last word of a name that could stand for a strand."""

    pair: tuple[str, str, str]
    """The same for both strands: what precedes the word, the word for plus, and what follows."""
    word: str
    ends_name: bool
    stands_alone: bool
    """It is not the end of a longer word, as in `surplus`."""

    @property
    def is_minus(self) -> bool:
        return self.word in _PLUS_OF

    @property
    def is_clear(self) -> bool:
        before, plus, after = self.pair
        if re.match(r"[._ -]?strand", after):
            return plus in _CLEAR_WORDS
        if plus == "plus" and (not self.ends_name or re.search(r"(?<![a-z])cd\d+[._ -]$", before)):
            return False
        return plus in _CLEAR_WORDS


def _side(name: str) -> _Side | None:
    masked = _PROTEIN.sub(lambda found: "0" * len(found[0]), name)
    found = [word for word in _WORD.finditer(masked) if word[0].lower() in _OPPOSITES | _PLUS_OF]
    words = [word for word in found if word[0].lower() not in _WEAK_WORDS]
    weak = [word for word in found if not masked[word.end() :][:1].isdigit()]  # as in R1 or p53
    if not (candidates := words or list(_WORD_ENDING.finditer(masked)) or weak):
        return None
    word, (start, end) = candidates[-1][0].lower(), candidates[-1].span()
    pair = name[:start].lower(), _PLUS_OF.get(word, word), name[end:].lower()
    ends_name = all(map(_OF_FILES.fullmatch, _WORD.findall(masked[end:])))
    return _Side(pair, word, ends_name, stands_alone=bool(words))


def pair_by_name(names: Sequence[str]) -> list[int]:
    """Returns the position of each name's opposite strand, or its own. One clear word differs."""
    sides = {at: side for at, side in enumerate(map(_side, names)) if side and side.is_clear}
    places = {(side.pair, side.is_minus): at for at, side in sides.items()}
    counts, pairs = Counter(side.pair for side in sides.values()), list(range(len(names)))
    for at, side in sides.items():
        if counts[side.pair] == 2:
            pairs[at] = places.get((side.pair, not side.is_minus), at)
    return pairs


def is_named_minus(name: str) -> bool:
    """Returns whether a name clearly says that it is a minus strand."""
    side = _side(name)
    return side is not None and side.is_clear and side.is_minus and side.stands_alone


def look_stranded(names: Sequence[str]) -> list[bool]:
    """Returns whether each name may be one strand: by a telling word, or by its opposite."""
    sides = list(map(_side, names))
    present = {(side.pair, side.is_minus) for side in sides if side}
    return [
        side is not None
        and (
            (side.pair, not side.is_minus) in present
            or (side.stands_alone and side.pair[1] in _CLEAR_WORDS)
            or (side.ends_name and side.word in _TELLING_ALONE)
        )
        for side in sides
    ]


def check_reversible(
    tracks: Sequence[TrackSpec], what: str, chosen: Iterable[int] | None = None
) -> None:
    """Refuses to reverse-complement a track that may be one strand, and has no pair.

    Args:
        tracks: All those of a dataset or a model.
        what: The option that would, as the subject of a sentence.
        chosen: The positions of those that are used, if not all are.
    """
    places = range(len(tracks)) if chosen is None else chosen
    if alone := [tracks[at].identifier for at in places if _is_alone(tracks[at], at)]:
        raise InputError(f"{what} needs the opposite strand of {some(alone)}. {HOW_TO_PAIR}")


def _is_alone(track: TrackSpec, at: int) -> bool:
    return track.strand_pair == at and bool(
        track.lone_strand or (track.reads and track.reads.strand)
    )


def strands_of(tracks: Sequence[TrackSpec]) -> list[str]:
    """Returns each track's strand: `+`, `-`, or `.` if it has no pair.

    Where neither a pair's names nor its rule for counting tell, the first of the two is `+`.
    """
    strands = ["."] * len(tracks)
    for at, track in enumerate(tracks):
        if (pair := track.strand_pair) > at:
            is_turned = _is_plus_of(tracks[pair], track)
            strands[at], strands[pair] = ("-", "+") if is_turned else ("+", "-")
    return strands


def joint_name(plus: str, minus: str) -> str:
    """Returns one name for a pair: that of its plus strand, without the strand."""
    if not _are_named_as_pair(plus, minus):
        return plus.removesuffix("+") or plus
    side = _side(plus)
    assert side is not None
    before, word, _ = side.pair
    joint = plus[: len(before)].rstrip("._- ") + plus[len(before) + len(word) :]
    return joint.strip("._- ") or plus


def _is_plus_of(plus: TrackSpec, minus: TrackSpec) -> bool:
    if plus.reads and plus.reads.strand:
        return plus.reads.strand == "+"
    if plus.identifier.endswith("+") and minus.identifier.endswith("-"):
        return True
    return _are_named_as_pair(plus.identifier, minus.identifier)


def _are_named_as_pair(plus: str, minus: str) -> bool:
    one, other = _side(plus), _side(minus)
    if one is None or other is None or one.pair != other.pair:
        return False
    return other.is_minus and not one.is_minus and one.word in (*_CLEAR_WORDS, "+")
