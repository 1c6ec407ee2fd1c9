"""Keeps what is made from a track in the cache, and keeps the cache to a size.

Validation goes round all the tracks again and again, so a cache that holds only some of them
would never be hit. To keep memory flat, values wait in a nameless temporary file, and their arrays
are mapped from it. The file lasts as long as the genome's `Contigs`.

A build holds a lock file in the folder that it uses, and such a folder is never trimmed.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from genobeam.storage import cache


@contextmanager
def in_use(folder: str) -> Iterator[None]:
    """Protects a build's folder for the block. If that ends well, the cache is then trimmed."""
    with cache.in_use():
        cache.keep(folder)
        yield
    cache.trim()


def trim(room_for: int = 0) -> None:
    cache.trim(room_for)
