"""Places windows: as tiles of the chosen contigs, on the rows of a table, or on variants."""

import fnmatch
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from genobeam import limits
from genobeam.arrays import Array, Bools, Columns, Ints, numbered
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs.bed import Rows
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.vcf import Variants
from genobeam.intervals import Spans, ranges
from genobeam.windows.splits import split_order
from genobeam.windows.windows import Drops, Origin, Windows

Edge: TypeAlias = Literal["pad", "shift", "drop", "error"]

_ALTERNATES = (
    *("*_alt", "*_fix", "chr*_*_hap[0-9]", "HLA-*", "CHR_H*", "HSCHR*", "HG*_PATCH"),
    *("*decoy*", "hs37d5", "hs38d1*", "chrEBV"),
)
"""Alternate, patch, decoy and HLA contigs, as UCSC, 1000 Genomes and Ensembl name them."""
_is_alternate = re.compile("|".join(map(fnmatch.translate, _ALTERNATES))).match


def tile(
    contigs: Contigs, chosen: Bools, gaps: Spans, length: int, crop: int, stride: int, notes: Notes
) -> Windows:
    """Tiles the chosen contigs between their gaps, in genome order.

    A labelled span starts at each region's start, and one that ends flush is kept.
    """
    span = length - 2 * crop
    regions = contigs.spans(chosen).without(gaps)
    sizes = regions.ends - regions.starts
    counts = np.maximum((sizes - span) // stride + 1, 0)
    if not counts.any():
        raise _nothing_fits(contigs, chosen, int(sizes.max(initial=0)), span, crop)
    if counts.sum() > limits.TILES:
        raise InputError(
            f"That is {counts.sum():,} windows, over the limit of {limits.TILES:,} in one "
            "dataset. Use a larger --stride, or fewer --contigs."
        )
    if (short := counts == 0).any():
        notes.tell(
            f"Too short for a window of {span:,} bp: {short.sum():,} of "
            f"{counted(len(sizes), 'region' if len(gaps) else 'contig')}, with "
            f"{sizes[short].sum() / sizes.sum():.1%} of the bases."
        )
    contig, starts = contigs.contig_at(regions.starts), ranges(0, counts)
    starts *= stride
    starts += np.repeat(regions.starts - contigs.offsets[contig], counts)
    narrow = np.int32 if contigs.lengths.max() < 2**31 else np.int64  # it is kept for every tile
    firsts = starts.astype(narrow)
    origin = Origin(np.repeat(contig.astype(np.int32), counts), firsts, firsts + span)
    starts -= crop
    return Windows.of(Drops(contigs, origin), starts, starts + length)


def _nothing_fits(
    contigs: Contigs, chosen: Bools, longest_region: int, span: int, crop: int
) -> InputError:
    if not chosen.any():
        return InputError("--contigs and --exclude-contigs leave no contig.")
    longest = int(np.argmax(np.where(chosen, contigs.lengths, -1)))
    if contigs.lengths[longest] >= span:
        found = f"The longest stretch between --gaps has {longest_region:,} bp"
    else:
        found = f"The longest contig, {contigs.names[longest]}, has {contigs.lengths[longest]:,} bp"
    fits = f"--length {1 << longest_region.bit_length() - 1}" if longest_region else "fewer gaps"
    if crop and longest_region:
        fits += " --crop 0"
    if chosen.sum() > 20 and contigs.lengths[longest] < 10_000:
        fits += ". For a record of each whole sequence, give the file to --sequences"
    return InputError(
        f"No window fits. {found}, and a window's labelled span needs {span:,}. Try {fits}."
    )


def from_rows(rows: Rows, contigs: Contigs, length: int | None, mirror: bool = True) -> Windows:
    """Returns a window of `length` centred on each row or, with no length, each row as it is."""
    drops = Drops(contigs, Origin(rows.contig, rows.start, rows.end, rows.line), rows.bad)
    features: Columns = {}
    if "name" in rows.text:
        features["name"] = rows.text["name"]
    start = rows.start if length is None else _starts(rows, length, mirror)
    end = rows.end if length is None else start + length
    windows = replace(Windows.of(drops, start, end, features), minus=rows.minus)
    return with_splits(windows, rows.text["split"]) if "split" in rows.text else windows


def with_splits(windows: Windows, splits: Array) -> Windows:
    """Puts each window in the split that is named for it."""
    found, which = numbered(splits)
    names = tuple(sorted(found, key=split_order))
    split = np.array([names.index(name) for name in found], np.int16)[which]
    return replace(windows, split_names=names, split=split)


def _starts(rows: Rows, length: int, mirror: bool) -> Ints:
    """Returns the starts. A window that cannot be centred leans along its contig or its strand."""
    forward = rows.anchor - length // 2
    if not mirror:
        return forward
    backward = rows.anchor - rows.anchor_between_bases - (length - 1) // 2
    return np.where(rows.minus, backward, forward)


def from_variants(
    variants: Variants, contigs: Contigs, length: int, index: int | None = None
) -> Windows:
    """Returns a window for each variant, with REF's first base at `index` or else the middle."""
    position = variants.features["position"]
    ends = position + np.strings.str_len(variants.features["ref"])
    drops = Drops(
        contigs, Origin(variants.contig, position, ends, variants.line), variants.left_out
    )
    start = position - (length // 2 if index is None else index)
    return Windows.of(drops, start, start + length, variants.features)


def whole_contigs(contigs: Contigs) -> Windows:
    """Returns each FASTA record as a window."""
    start = np.zeros(len(contigs.names), np.int64)
    origin = Origin(np.arange(len(start)), start, contigs.lengths)
    return Windows.of(Drops(contigs, origin), start, contigs.lengths)


def check_lengths(windows: Windows, path: str) -> Windows:
    """Holds windows of their own lengths to the limit, and drops those with no bases."""
    lengths = windows.end - windows.start
    if len(over := np.flatnonzero(lengths > limits.WINDOW_LENGTH)):
        raise InputError(
            f"{_describe(windows, over[0], path)} has {lengths[over[0]]:,} bases, over the limit "
            f"of {limits.WINDOW_LENGTH:,} for one record ({len(over):,} in all). "
            "Shorten or exclude them, or tile without --variable-length."
        )
    return windows.drop(lengths == 0, "no bases")


def fit_to_contigs(windows: Windows, edge: Edge, path: str, notes: Notes) -> Windows:
    """Applies --edge to the windows whose stored bases leave their contig."""
    lengths = windows.contigs.lengths[windows.contig]
    outside = (windows.start < 0) | (windows.end > lengths)
    if not outside.any():
        return windows
    how_many = counted(int(outside.sum()), "window")
    if edge == "error":
        raise InputError(
            f"{_describe(windows, int(np.argmax(outside)), path)} gives a window that leaves its "
            f"contig ({how_many} in all). Use --edge pad, shift or drop."
        )
    if edge == "drop":
        return windows.drop(outside, "leaves its contig")
    if edge == "pad":
        notes.tell(f"Padded {how_many} with N past a contig's end; see --edge.")
        return windows
    size = windows.end - windows.start
    start = np.maximum(np.minimum(windows.start, lengths - size), 0)
    notes.tell(f"Shifted {how_many} to fit inside a contig.")
    shifted = replace(windows, start=start, end=start + size)
    return shifted.drop(size > lengths, "longer than its contig")


def warn_of_repeats(windows: Windows, path: str, notes: Notes) -> None:
    """Warns of rows that repeat within a split. Those across splits are left to --leakage."""
    starts = np.sort(windows.on_axis()[0])
    if (starts[1:] > starts[:-1]).all():  # which is much quicker to tell
        return
    origin, rows = windows.drops.origin, windows.origin
    keys = [windows.minus, windows.split, origin.end[rows], origin.start[rows]]
    keys += [windows.start, windows.contig]
    order = np.lexsort(keys)
    repeats = np.logical_and.reduce([key[order][1:] == key[order][:-1] for key in keys])
    if repeats.any():
        first = _describe(windows, int(order[1:][repeats].min()), path)
        count = counted(int(repeats.sum()), "repeat")
        notes.warn(
            "repeated-rows",
            f"{first} repeats another row of its split, and counts twice ({count}).",
        )


def _describe(windows: Windows, index: int, path: str) -> str:
    origin, row = windows.drops.origin, windows.origin[index]
    line = "" if origin.line is None else f", line {origin.line[row]}"
    name = windows.contigs.names[origin.contig[row]]
    return f"{path}{line}: {name}:{origin.start[row]}-{origin.end[row]}"


class Choice(NamedTuple):
    """The contigs to use, as a mask."""

    chosen: Bools
    named: Bools
    """The contigs that --contigs gives by their exact names."""


def choose(
    contigs: Contigs, wanted: Sequence[str], unwanted: Sequence[str], notes: Notes
) -> Choice:
    """Applies --contigs and --exclude-contigs.

    An exact name is never a pattern, and no pattern overrules it.
    """
    named, matched = _select(contigs, wanted, "--contigs", notes)
    barred, barred_by_pattern = _select(contigs, unwanted, "--exclude-contigs", notes)
    if not wanted:
        matched[:] = True
    return Choice((named | matched & ~barred_by_pattern) & ~barred, named)


def without_alternates(
    contigs: Contigs, choice: Choice, wanted: Sequence[str], notes: Notes
) -> Bools:
    """Returns the chosen contigs, less the alternate ones that the user did not name.

    A pattern names them if it matches nothing else. Where there is no other contig, they stay.
    """
    unnamed = np.flatnonzero(choice.chosen & ~choice.named).tolist()
    found = {contigs.names[n]: n for n in unnamed if _is_alternate(contigs.own_names[n])}
    own = {name: contigs.own_names[number] for name, number in found.items()}
    for word in wanted if found else ():
        if all(map(_is_alternate, matches := set(fnmatch.filter(contigs.own_names, word)))):
            found = {name: n for name, n in found.items() if own[name] not in matches}
    if len(found) in (0, choice.chosen.sum()):
        return choice.chosen
    patterns = [
        pattern for pattern in _ALTERNATES if fnmatch.filter(map(own.__getitem__, found), pattern)
    ]
    notes.tell(
        f"Left out {counted(len(found), 'alternate, patch, decoy or HLA contig')} "
        f"({some([*found], 3)}), since reads are not counted on them as elsewhere. To tile "
        f"them too, use --contigs {shlex.quote(','.join([*(wanted or ['*']), *patterns]))}."
    )
    chosen = choice.chosen.copy()
    chosen[list(found.values())] = False
    return chosen


def _select(contigs: Contigs, words: Sequence[str], flag: str, notes: Notes) -> tuple[Bools, Bools]:
    """Returns the contigs that an option names, and those that its patterns match."""
    named, matched = np.zeros((2, len(contigs.names)), bool)
    patterns = [word for word in words if re.search(r"[*?[]", word) and contigs.find(word) is None]
    named[contigs.select([word for word in words if word not in patterns], flag, notes)] = True
    for pattern in patterns:
        matches = re.compile(fnmatch.translate(pattern)).match
        found = np.fromiter(map(matches, contigs.own_names), bool)
        if contigs.genomes:
            found |= np.fromiter(map(matches, contigs.names), bool)
            found |= np.fromiter(map(matches, contigs.genomes), bool)[contigs.genome_of]
        if not found.any():
            notes.warn(
                "unmatched-contigs", f"{flag}: no contig matches {quote(pattern)}. {contigs.hint()}"
            )
        matched |= found
    return named, matched
