"""Runs a model on every view of a record that is needed: each allele, at each shift."""

from itertools import islice

import numpy as np

from genobeam.commands.predict.calling import Caller, Outputs
from genobeam.core.arrays import Array
from genobeam.records.schema import Record, Schema

BY_RIGHT = "alt_by_right"
"""An indel's ALT sequence, with its right flank where the reference has it."""
Predicted = dict[str, list[Outputs]]
"""By the name of a sequence, its outputs at each shift."""


class Views:
    """Alleles that follow one another at one site share the reference's prediction."""

    def __init__(
        self, caller: Caller, schema: Schema, shifts: tuple[int, ...], compensates: bool
    ) -> None:
        self._caller, self._schema, self._shifts = caller, schema, shifts
        self._compensates = compensates
        self._site: tuple[str, int] | None = None
        self._reference: list[Outputs] = []

    def predict(self, records: list[Record]) -> list[Predicted]:
        sequences = list(map(self._sequences, records))
        rows = [
            self._caller.placed(one_hot, shift)
            for own in sequences
            for one_hot in own.values()
            for shift in self._shifts
        ]
        outputs, found = iter(self._caller.predict(rows)), []
        for own in sequences:
            predicted = {name: list(islice(outputs, len(self._shifts))) for name in own}
            self._reference = predicted.setdefault("sequence", self._reference)
            found.append(predicted)
        return found

    def _sequences(self, record: Record) -> dict[str, Array]:
        schema = self._schema
        length = schema.length or int(record["length"])
        found = {name: schema.codec.decode(record[name], length) for name in schema.sequences}
        if "alt_sequence" not in found or "position" not in record:
            return found
        at = int(record["position"] - record["start"])
        removed, added = len(record["ref"]), len(record["alt"])
        if self._compensates and removed != added and at + removed < length:
            allele = np.array(
                [[letter == base for base in "ACGT"] for letter in record["alt"].upper()]
            )
            padding = np.zeros((max(removed - added, 0), 4))
            parts = [padding, found["sequence"][:at], allele, found["sequence"][at + removed :]]
            found[BY_RIGHT] = np.concatenate(parts, dtype=np.float32)[-length:]
        site, self._site = self._site, (record["chrom"], int(record["start"]))
        if site == self._site:
            del found["sequence"]
        return found
