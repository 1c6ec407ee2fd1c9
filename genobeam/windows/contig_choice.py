"""Applies --contigs and --exclude-contigs, and finds the contigs that repeat other sequence."""

import fnmatch
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from genobeam.core.arrays import Bools
from genobeam.core.notes import Notes
from genobeam.errors import counted, quote, some
from genobeam.inputs.contigs import Contigs

_ALTERNATES = (
    *("*_alt", "*_fix", "chr*_*_hap[0-9]", "HLA-*", "CHR_H*", "HSCHR*", "HG*_PATCH"),
    *("*decoy*", "hs37d5", "hs38d1*", "chrEBV"),
)
"""As UCSC, the 1000 Genomes Project and Ensembl name them."""
_is_alternate = re.compile("|".join(map(fnmatch.translate, _ALTERNATES))).match


class Choice(NamedTuple):
    chosen: Bools
    named: Bools
    """The contigs that --contigs gives by their exact names."""


def choose(
    contigs: Contigs, wanted: Sequence[str], unwanted: Sequence[str], notes: Notes
) -> Choice:
    """Applies the two options. An exact name is never a pattern, and no pattern overrules it."""
    named, matched = _select(contigs, wanted, "--contigs", notes)
    barred, barred_by_pattern = _select(contigs, unwanted, "--exclude-contigs", notes)
    if not wanted:
        matched[:] = True
    return Choice((named | matched & ~barred_by_pattern) & ~barred, named)


def without_alternates(
    contigs: Contigs, choice: Choice, wanted: Sequence[str], notes: Notes
) -> Bools:
    """The chosen contigs, less the alternate, patch, decoy and HLA ones that the user did not name.

    A pattern names them if it matches nothing else. Where there is no other contig, they stay.
    """
    unnamed = np.flatnonzero(choice.chosen & ~choice.named).tolist()
    found = {contigs.names[n]: n for n in unnamed if _is_alternate(contigs.names[n])}
    for word in wanted if found else ():
        if all(map(_is_alternate, matches := fnmatch.filter(contigs.names, word))):
            found = {name: n for name, n in found.items() if name not in matches}
    if len(found) in (0, choice.chosen.sum()):
        return choice.chosen
    patterns = [pattern for pattern in _ALTERNATES if fnmatch.filter(found, pattern)]
    notes.tell(
        f"Left out {counted(len(found), 'alternate, patch, decoy or HLA contig')} "
        f"({some([*found], 3)}), since reads are not counted on them as elsewhere. To tile "
        f"them too, use --contigs {shlex.quote(','.join([*(wanted or ['*']), *patterns]))}."
    )
    chosen = choice.chosen.copy()
    chosen[list(found.values())] = False
    return chosen


def _select(contigs: Contigs, words: Sequence[str], flag: str, notes: Notes) -> tuple[Bools, Bools]:
    """The contigs that an option names, and those that its patterns match."""
    named, matched = np.zeros((2, len(contigs.names)), bool)
    patterns = [word for word in words if re.search(r"[*?[]", word) and contigs.find(word) is None]
    named[contigs.select([word for word in words if word not in patterns], flag, notes)] = True
    for pattern in patterns:
        found = np.array([fnmatch.fnmatchcase(name, pattern) for name in contigs.names])
        if not found.any():
            notes.warn(f"{flag}: no contig matches {quote(pattern)}. {contigs.hint()}")
        matched |= found
    return named, matched
