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
    has_lengths: bool = True
    """Whether the track states its contigs' lengths, which vouch for those that agree."""

    def name(self, contig: int) -> str:
        return str(self.names[contig].decode())

    def holds(self, contigs: Ints) -> Bools:
        """Says whether the track has each of these contigs."""
        return self.held[contigs]

    def check_assembly(self, used: Ints, contigs: Contigs) -> None:
        """Refuses the track unless it agrees with the FASTA on the contigs that have windows."""
        nuclear = [n for n in self.conflicts if not is_mitochondrion(contigs.names[n])]
        way_out = "Use the FASTA that the track was made with"
        if len(nuclear) > 1 and not self.has_lengths:  # nothing shows that the others agree
            wrong = nuclear
        else:
            wrong = np.intersect1d(used, list(self.conflicts)).astype(int).tolist()
            way_out += ", or leave that contig out (--exclude-contigs)"
        if wrong:
            raise InputError(
                f"{self.path} is for another assembly: {self.conflicts[wrong[0]]}. {way_out}."
            )


def match_lengths(path: str, lengths: dict[str, int], contigs: Contigs) -> Match:
    """For a track that lists its contigs. An exact name wins over another spelling."""
    candidates: dict[int, list[str]] = {}
    for name in lengths:
        if (contig := contigs.find(name)) is not None:
            candidates.setdefault(contig, []).append(name)
    names, conflicts, notes = {}, {}, Notes()
    for contig, found in candidates.items():
        own, length = contigs.names[contig], int(contigs.lengths[contig])
        name = own if own in found else found[0]
        if name != own and (len(found) > 1 or (lengths[name] != length and is_mitochondrion(own))):
            continue
        if lengths[name] != length:
            conflicts[contig] = (
                f"its {name} has {lengths[name]:,} bp, and the FASTA's {own} has {length:,}"
            )
        names[contig] = name
    if not names:
        raise InputError(
            f"{path} shares no contig with the FASTA: it has {some(list(lengths))}, and may be "
            f"for another assembly. {contigs.hint()}"
        )
    contigs.tell_of_spellings("Tracks", {name: contig for contig, name in names.items()}, notes)
    spelled = np.array([names.get(contig, "").encode() for contig in range(len(contigs.names))])
    return Match(path, spelled != b"", spelled, conflicts, notes)
