"""Pairs a track's contigs with the FASTA's."""

from dataclasses import dataclass

import numpy as np

from genobeam.core.arrays import Array, Bools, Ints
from genobeam.core.notes import Notes
from genobeam.errors import InputError, some
from genobeam.inputs.contigs import Contigs, is_mitochondrion


@dataclass(frozen=True)
class Match:
    """Each array has an item for each contig of the FASTA."""

    path: str
    held: Bools
    """Whether the track has the contig."""
    names: Array
    """The track's own name for it, in UTF-8."""
    conflicts: dict[int, str]
    """For each contig that cannot be the FASTA's, how it differs."""
    notes: Notes

    def name(self, contig: int) -> str:
        return str(self.names[contig].decode())

    def holds(self, contigs: Ints) -> Bools:
        """Whether the track has each of these contigs, which windows lie on and so must agree."""
        for contig in contigs.tolist() if self.conflicts else ():
            if contig in self.conflicts:
                raise InputError(
                    f"{self.path} is for another assembly: {self.conflicts[contig]}. Use the FASTA "
                    "that the track was made with, or leave that contig out (--exclude-contigs)."
                )
        return self.held[contigs]


def match_lengths(
    path: str, lengths: dict[str, int], contigs: Contigs, may_be_short: bool = False
) -> Match:
    """For a track that lists its contigs. An exact name wins over another spelling."""
    candidates: dict[int, list[str]] = {}
    for name in lengths:
        if (contig := contigs.find(name)) is not None:
            candidates.setdefault(contig, []).append(name)
    names, conflicts, short, notes = {}, {}, [], Notes()
    for contig, found in candidates.items():
        own, length = contigs.names[contig], int(contigs.lengths[contig])
        name = own if own in found else found[0]
        if name != own and (len(found) > 1 or (lengths[name] != length and is_mitochondrion(own))):
            continue
        if lengths[name] < length and may_be_short:
            short.append(name)
        elif lengths[name] != length:
            conflicts[contig] = (
                f"its {name} has {lengths[name]:,} bp, and the FASTA's {own} has {length:,}"
            )
        names[contig] = name
    if not names:
        raise InputError(
            f"{path} shares no contig with the FASTA: it has {some(list(lengths))}, and may be "
            f"for another assembly. {contigs.hint()}"
        )
    if short:
        notes.warn(f"{path} ends early on {some(short)}; the rest reads as 0. Check its assembly.")
    contigs.tell_of_spellings("Tracks", {name: contig for contig, name in names.items()}, notes)
    spelled = np.array([names.get(contig, "").encode() for contig in range(len(contigs.names))])
    return Match(path, spelled != b"", spelled, conflicts, notes)
