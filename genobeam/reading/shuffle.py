"""A shuffle buffer whose draws can be played again without the records."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

Item: TypeAlias = tuple[int, bytes]
"""A record's number, and the record."""
Logs: TypeAlias = dict[str, list[int]]
"""The log of each dataset's buffer."""

UNREAD = b""
BUFFER_BYTES = 256 << 20
ITEM_BYTES = 128  # Python's own, for each record held
_DRAINING = 0


class ShuffleBuffer:
    """Holds `most` records, or without that number as many as fit in BUFFER_BYTES.

    How many fit depends on the records' sizes, and decides each draw. So `log` notes each change,
    as the number of the draw and then the number of records held. Given the log of an earlier
    run, the first `skip` draws need no sizes.
    """

    def __init__(self, most: int | None, log: list[int] | None, skip: int) -> None:
        self._most, self._items, self._bytes = most, list[Item](), 0
        self.can_replay = most is not None or log is not None
        self._replayed = 0 if log is None else skip
        changes = zip((log or [])[::2], (log or [])[1::2], strict=True)
        self._logged = {draw: held for draw, held in changes if draw < skip}
        self.log = [number for change in self._logged.items() for number in change]
        self._draws, self._held = 0, _DRAINING

    def shuffled(self, stream: Iterator[Item], random: np.random.Generator) -> Iterator[Item]:
        items = self._items
        for item in stream:
            items.append(item)
            self._bytes += len(item[1]) + ITEM_BYTES
            while items and self._is_full():
                self._note(len(items))
                at = int(random.random() * len(items))
                items[at], items[-1] = items[-1], items[at]
                self._bytes -= len(items[-1][1]) + ITEM_BYTES
                yield items.pop()
        self._note(_DRAINING)
        random.shuffle(items)
        while items:
            yield items.pop()

    def fill_in(self, fetch: Callable[[Sequence[int]], list[bytes]]) -> None:
        """Reads the records that entered while draws were played again."""
        if self._items and self.can_replay:
            numbers = [number for number, _ in self._items]
            self._items[:] = zip(numbers, fetch(numbers), strict=True)
            self._bytes = sum(len(data) + ITEM_BYTES for _, data in self._items)

    def _is_full(self) -> bool:
        if self._most is not None:
            return len(self._items) >= self._most
        if self._draws < self._replayed:
            return len(self._items) == self._logged.get(self._draws, self._held)
        return self._bytes > BUFFER_BYTES

    def _note(self, held: int) -> None:
        if held != self._held and self._draws >= self._replayed:
            self.log += [self._draws, held]
        self._draws, self._held = self._draws + 1, held
