"""A second, plain route from letters to a prediction, for validation to compare with."""

import numpy as np

from genobeam.commands.predict.calling import Caller, Outputs
from genobeam.core.arrays import Array
from genobeam.errors import quote
from genobeam.validation import plain_sequence
from genobeam.validation.checks import Mismatch

_TOLERANCE = 0.02
"""Of an output's largest value. Batches of another size, and GPUs, sum in another order."""
ANY_BASE = "?"
"""An unknown base that the model is given as a quarter of each, where N is none of them."""
_OPPOSITE = str.maketrans("ACGT", "TGCA")


class Alone:
    """Runs the model on one sequence at a time, unless they were prepared, and on none twice."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._known: dict[tuple[str, int], Outputs] = {}

    def prepare(self, sequences: list[tuple[str, int]], shifts: tuple[int, ...]) -> None:
        """Predicts sequences in batches, each moved by its own amount and by each shift."""
        keys = [(letters, shift + moved) for shift in shifts for letters, moved in sequences]
        inputs = [self._seen(*key) for key in keys]
        if len(set(map(len, inputs))) == 1:
            self._known |= zip(keys, self._both_strands(inputs), strict=True)

    def check(self, letters: str, shifts: tuple[int, ...], stored: Outputs) -> None:
        for output, values in stored.items():
            each = [self.predict(letters, shift)[output].astype(np.float64) for shift in shifts]
            expected = sum(each[1:], each[0]) / len(each)
            slack = _TOLERANCE * np.abs(expected).max() + 1e-6
            if not np.abs(values.astype(np.float32) - expected).max() <= slack:
                raise Mismatch(
                    f"the model's output {quote(output)} differs when the record is run alone. "
                    "Export the model for inference, with no dropout or batch statistics"
                )

    def predict(self, letters: str, shift: int) -> Outputs:
        if (letters, shift) not in self._known:
            (self._known[letters, shift],) = self._both_strands([self._seen(letters, shift)])
        return self._known[letters, shift]

    def _seen(self, letters: str, shift: int) -> str:
        length = self._caller.length or len(letters)
        margin = "N" * (length + abs(shift))
        first = len(margin) + len(letters) // 2 - length // 2 - shift
        return (margin + letters + margin)[first : first + length]

    def _both_strands(self, inputs: list[str]) -> list[Outputs]:
        found, partners = self._caller.call(list(map(_one_hot, inputs))), self._caller.partners
        if partners is None:
            return found
        opposites = [_one_hot(letters.translate(_OPPOSITE)[::-1]) for letters in inputs]
        for forward, reverse in zip(found, self._caller.call(opposites), strict=True):
            for name, values in reverse.items():
                values = np.flip(values, axis=0) if values.ndim > 1 else values
                values = values[..., partners[name]] if name in partners else values
                forward[name] = (forward[name].astype(np.float64) + values) / 2
        return found


def _one_hot(letters: str) -> Array:
    encoded = plain_sequence.encode(letters.replace(ANY_BASE, "N"), "float32")
    one_hot = np.frombuffer(encoded, np.float32).reshape(-1, 4).copy()
    one_hot[np.frombuffer(letters.encode(), np.uint8) == ord(ANY_BASE)] = 0.25
    return one_hot
