"""Identifies input files by content, and notices when one changes."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import xxhash

from genobeam import storage
from genobeam.errors import GenobeamError, InputError
from genobeam.storage import cache

_SMALL = 32 << 20
_END = 1 << 20
_DIGEST = re.compile(rb"(ends-)?xxh128:[0-9a-f]{32}")
_SETTLED_SECONDS = 2  # a file changed more lately may change again within one clock tick


@dataclass(frozen=True)
class InputFile:
    path: str
    size: int
    digest: str
    """`xxh128:...` of all of it, or `ends-xxh128:...` of its size and its two ends."""
    stamp: str
    encoding: str | None = None
    """What --text-encoding says."""

    @property
    def is_hashed_whole(self) -> bool:
        return not self.digest.startswith("ends")

    @property
    def modified(self) -> str:
        """The part of the stamp that a new link or mode leaves alone."""
        return self.stamp.split(":")[0]

    def check_unchanged(self) -> None:
        now = storage.stat(self.path)
        if now is None or now.size != self.size or not self._is_same(now.stamp):
            raise GenobeamError(
                f"{self.path} {'changed' if now else 'disappeared'} while the job was running. "
                "Once it is stable, run the command again, with --overwrite if its content is new."
            )

    def _is_same(self, stamp: str) -> bool:
        """Another stamp may mean only a new link or mode, or another machine's copy."""
        if stamp == self.stamp:
            return True
        same_inode = stamp.split(":")[-1] == self.stamp.split(":")[-1]
        if stamp.split(":")[0] != self.modified and (same_inode or not self.is_hashed_whole):
            return False  # no hash shows an edit that was undone, or one between the two ends
        try:
            return identify(self.path, not self.is_hashed_whole).digest == self.digest
        except InputError:
            return False


@contextmanager
def changes_blamed(files: Iterable[InputFile]) -> Iterator[None]:
    """Where the block fails and an input has changed, reports the change, and not its effect."""
    try:
        yield
    except Exception:
        with suppress(OSError):
            for file in files:
                file.check_unchanged()
        raise


def identify(path: str, ends_suffice: bool = False) -> InputFile:
    """Hashes a file, unless its hash is remembered.

    Args:
        path: The file.
        ends_suffice: Hash only the two ends of a large file.
    """
    try:
        found = storage.stat(path)
        if found is None:
            raise InputError(_not_a_file(path))
        ends_only = ends_suffice and found.size > _SMALL
        real = path if storage.is_remote(path) else os.path.realpath(path)
        memo = cache.path("hashes", cache.key(real, found.size, found.stamp, ends_only))
        with suppress(OSError):
            if _DIGEST.fullmatch(remembered := storage.read(memo)):
                return InputFile(path, found.size, remembered.decode(), found.stamp)
        settled = time.time() - found.changed > _SETTLED_SECONDS
        digest = _hash_ends(path, found.size) if ends_only else _hash(path)
        if (storage.stat(path) or (None,))[:2] != found[:2]:
            raise InputError(f"{path} is still being written. Try again once it is complete.")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    if settled:
        with suppress(OSError):
            storage.write(memo, digest.encode())
    return InputFile(path, found.size, digest, found.stamp)


def _not_a_file(path: str) -> str:
    if os.path.isdir(path):
        return f"{path} is a folder. Name a file in it."
    if os.path.exists(path):
        return f"{path} is a pipe or a device. Save it as a file: inputs are read more than once."
    return f"{path} does not exist."


def _hash(path: str) -> str:
    digest = xxhash.xxh3_128()
    with storage.open_read(path) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return f"xxh128:{digest.hexdigest()}"


def _hash_ends(path: str, size: int) -> str:
    ends = storage.read(path, 0, _END) + storage.read(path, size - _END, _END)
    return f"ends-xxh128:{xxhash.xxh3_128_hexdigest(b'%d:' % size + ends)}"
