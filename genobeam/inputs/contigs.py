"""A genome's contigs, and how other files' names for them are matched."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from genobeam.core.arrays import Array, Ints, numbered
from genobeam.core.notes import Notes
from genobeam.errors import InputError, quote, some, suggest


@dataclass(frozen=True, eq=False)
class Contigs:
    names: tuple[str, ...]
    lengths: Ints
    aliases: Mapping[str, int | None] = field(default_factory=dict)
    """The contig that each name in --aliases stands for; None if the FASTA lacks it."""

    @cached_property
    def offsets(self) -> Ints:
        """Where each contig starts on one axis that holds them all, with none touching."""
        return np.cumsum(self.lengths + 1) - (self.lengths + 1)

    def on_axis(self, contig: Array, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """The intervals on that axis, cut to their contigs."""
        offsets, lengths = self.offsets[contig], self.lengths[contig]
        return offsets + starts.clip(0, lengths), offsets + ends.clip(0, lengths)

    def find(self, name: str) -> int | None:
        """The contig of that name or alias, or else the only one that it is another spelling of."""
        if (exact := self._by_name.get(name)) is not None:
            return exact
        if name in self.aliases:
            return self.aliases[name]
        spellings = self._by_stem.get(_stem(name), ())
        return next(iter(spellings)) if len(spellings) == 1 else None

    def numbers(self, names: Array) -> Ints:
        """The contig that `find` gives for each name, or -1."""
        distinct, which = numbered(names)
        found = [self.find(name) for name in distinct]
        return np.array([-1 if number is None else number for number in found], np.int64)[which]

    def hint(self) -> str:
        """Ends a message about a name that `find` does not know."""
        way_out = "add them to the --aliases file" if self.aliases else "give them with --aliases"
        return f"The FASTA has {some(self.names)}. If its contigs have other names, {way_out}."

    def select(self, names: Iterable[str], flag: str, notes: Notes) -> list[int]:
        """The contigs that an option names."""
        found = {}
        for name in names:
            if (index := self.find(name)) is None:
                raise InputError(
                    f"{flag} names {quote(name)}, which the FASTA lacks."
                    f"{suggest(name, self.names[:10_000])} {self.hint()}"
                )
            found[name] = index
        self.tell_of_spellings(flag, found, notes)
        return list(found.values())

    def tell_of_spellings(self, source: str, found: dict[str, int], notes: Notes) -> None:
        pairs = [f"{name} as {self.names[i]}" for name, i in found.items() if name != self.names[i]]
        if pairs:
            notes.tell(f"{source}: read {some(pairs, 3)}, as the FASTA spells them.")

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _by_stem(self) -> dict[str, set[int | None]]:
        stems: dict[str, set[int | None]] = defaultdict(set)
        for name, index in (*self._by_name.items(), *self.aliases.items()):
            stems[_stem(name)].add(index)
        return stems


def is_mitochondrion(name: str) -> bool:
    return _stem(name) == "m"


def _stem(name: str) -> str:
    stem = name.lower().removeprefix("chr") or name.lower()
    return "m" if stem == "mt" else stem
