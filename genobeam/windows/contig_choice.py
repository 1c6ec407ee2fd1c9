"""Applies --contigs and --exclude-contigs, and warns of contigs that repeat other sequence."""

import fnmatch
import re
import shlex
from collections.abc import Sequence

import numpy as np

from genobeam.core.arrays import Bools
from genobeam.core.notes import Notes
from genobeam.errors import counted, quote, some
from genobeam.inputs.contigs import Contigs

_ALTERNATES = (
    *("*_alt", "*_fix", "*_hap*", "*decoy*", "hs37d5", "hs38d1*", "HLA-*"),
    *("CHR_H*", "HSCHR*", "HG*_PATCH"),
)
"""As UCSC, the 1000 Genomes Project and Ensembl name them."""


def choose(contigs: Contigs, wanted: Sequence[str], unwanted: Sequence[str], notes: Notes) -> Bools:
    """An exact name wins: it is never read as a pattern, and no pattern overrules it."""
    named, matched = _select(contigs, wanted, "--contigs", notes)
    barred, barred_by_pattern = _select(contigs, unwanted, "--exclude-contigs", notes)
    if not wanted:
        matched[:] = True
    return (named | matched & ~barred_by_pattern) & ~barred


def warn_of_alternates(
    contigs: Contigs, chosen: Bools, wanted: Sequence[str], unwanted: Sequence[str], notes: Notes
) -> None:
    """Those that --contigs names one by one were meant."""
    is_alternate = re.compile("|".join(map(fnmatch.translate, _ALTERNATES))).match
    meant = {contigs.find(name) for name in wanted}
    names = [contigs.names[n] for n in np.flatnonzero(chosen).tolist() if n not in meant]
    found = list(filter(is_alternate, names))
    if found and len(found) < chosen.sum():
        patterns = [pattern for pattern in _ALTERNATES if fnmatch.filter(found, pattern)]
        notes.warn(
            f"The FASTA has {counted(len(found), 'alternate, patch, decoy or HLA contig')} "
            f"({some(found, 3)}). Such contigs repeat other sequence, which can then be in two "
            f"splits. To leave them out, use --exclude-contigs "
            f"{shlex.quote(','.join([*unwanted, *patterns]))}."
        )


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
