"""Identifies input files by content, and notices when one changes."""

import gzip
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import xxhash
from isal import igzip, isal_zlib

from genobeam import storage
from genobeam.errors import GenobeamError, InputError
from genobeam.storage import cache
from genobeam.storage.threads import in_threads

_SMALL = 32 << 20
_END = 1 << 20
_UNPACKED = 4 << 20
"""A gzip file of up to this size is unpacked to be hashed, which takes some 30 ms."""
_MOST_UNPACKED = 256 << 20
_HASH_VERSION = 2
_SETTLED_SECONDS = 2  # a file changed more lately may change again within one clock tick


@dataclass(frozen=True)
class InputFile:
    """An input file, as it was when it was identified."""

    path: str
    size: int
    digest: str
    """`xxh128:...` of all of it, `gzip-xxh128:...` of what a gzip file holds or, for a bulky
    object, `object-xxh128:...` of its ends and stamp."""
    stamp: str
    encoding: str | None = None
    """What --text-encoding says."""
    ends_suffice: bool = False
    """As given to `identify`."""
    columns: tuple[str, ...] | None = None
    """What --columns says, if the file is a table of sequences that stands in for a FASTA."""

    @property
    def modified(self) -> str:
        """The part of the stamp that a new link or mode leaves alone."""
        return self.stamp.split(":")[0]

    def has_hash(self, recorded: str) -> bool:
        """Returns whether a manifest's hash, of any kind that manifests hold, is this file's."""
        if recorded.startswith("ends-") and self.size > _SMALL:
            return recorded == _hash_ends(self.path, self.size)
        if recorded.startswith("xxh128:") and self.digest.startswith("gzip-"):
            with storage.open_read(self.path) as file:  # a gzip file that is known by its bytes
                return recorded == _hash_rest(file)
        return recorded == self.digest

    @property
    def members(self) -> tuple["InputFile", ...]:
        """The files that it stands for: itself, unless it is a set of them."""
        return (self,)

    def check_unchanged(self) -> None:
        """Raises an error if the file is gone, or its content has changed."""
        if self.members[0] is not self:
            each: Any = in_threads if storage.is_remote(self.members[0].path) else map
            list(each(InputFile.check_unchanged, self.members))
            return
        now = storage.stat(self.path)
        if now is None or now.size != self.size or not self._is_same(now.stamp):
            raise GenobeamError(
                f"{self.path} {'changed' if now else 'disappeared'} while the job was running. "
                "Once it is stable, run the command again, with --overwrite if its content is new.",
                code="run-again",
            )

    def cached(self, kind: str, how: object, make: Callable[[str], object]) -> str:
        """Returns the folder of a `cache.entry` that is made from this file's content.

        `make` writes its files, and `how` is whatever else they depend on. A file that `make`
        refuses is forgotten, so that it leaves nothing in the cache.
        """

        def make_from_this_content(folder: str) -> None:
            with self.held_still():
                make(folder)

        how = how if self.columns is None else (how, self.columns)
        try:
            return cache.entry(kind, (self.digest, self.encoding, how), make_from_this_content)
        except InputError:
            for ends_only in (False, True):
                cache.forget("hashes", _hash_key(self.path, self.size, self.stamp, ends_only))
            raise

    @contextmanager
    def held_still(self) -> Iterator[None]:
        """Fails unless the block can have read only this content, so that its result may be kept.

        A file that is swapped out and back has its hash again, but not its stamp.
        """
        before = self._stamps()
        yield
        self.check_unchanged()
        if self._stamps() != before:
            raise GenobeamError(
                f"{self.path} was moved or altered while it was read. Run the command again.",
                code="run-again",
            )

    def _stamps(self) -> tuple[storage.Stat | None, int]:
        link = os.lstat(self.path).st_ctime_ns if os.path.islink(self.path) else 0
        return storage.stat(self.path), link

    def _is_same(self, stamp: str) -> bool:
        """Returns whether the content is the same. A new link, mode or copy changes the stamp."""
        if stamp == self.stamp:
            return True
        same_inode = stamp.split(":")[-1] == self.stamp.split(":")[-1]
        if same_inode and stamp.split(":")[0] != self.modified:
            return False  # no hash shows an edit that was undone
        try:
            return identify(self.path, self.ends_suffice).digest == self.digest
        except InputError:
            return False


@contextmanager
def changes_blamed(files: Iterable[InputFile]) -> Iterator[None]:
    """Reports an input's change in place of its effect, if the block fails after one."""
    try:
        yield
    except Exception:
        with suppress(OSError):
            for file in files:
                file.check_unchanged()
        raise


def identify(path: str, ends_suffice: bool = False) -> InputFile:
    """Hashes a file, unless its hash is remembered.

    `ends_suffice` is for one of many bulky files. A large one in an object store is then not
    downloaded: its ends and the store's own stamp identify it.
    """
    try:
        found = storage.stat(path)
        if found is None:
            raise InputError(_not_a_file(path))
        if ends_suffice and found.size > _SMALL and storage.is_remote(path):
            ends = _remembered(path, found, ends_only=True)
            digest = f"object-xxh128:{xxhash.xxh3_128_hexdigest((ends + found.stamp).encode())}"
        elif ends_suffice or found.size > _SMALL or storage.is_remote(path):
            digest = _remembered(path, found, ends_only=False)
        else:
            digest = _compute(path, found, ends_only=False)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    return InputFile(path, found.size, digest, found.stamp, ends_suffice=ends_suffice)


def _remembered(path: str, found: storage.Stat, ends_only: bool) -> str:
    if time.time() - found.changed <= _SETTLED_SECONDS:
        return _compute(path, found, ends_only)
    key = _hash_key(path, found.size, found.stamp, ends_only)
    return cache.content("hashes", key, lambda: _compute(path, found, ends_only).encode()).decode()


def _hash_key(path: str, size: int, stamp: str, ends_only: bool) -> object:
    real = path if storage.is_remote(path) else os.path.realpath(path)
    return _HASH_VERSION, real, size, stamp, ends_only


def _compute(path: str, found: storage.Stat, ends_only: bool) -> str:
    digest = _hash_ends(path, found.size) if ends_only else _hash(path, found.size)
    now = storage.stat(path)
    if now is None or (now.size, now.stamp) != (found.size, found.stamp):
        raise InputError(f"{path} is still being written. Try again once it is complete.")
    return digest


def _not_a_file(path: str) -> str:
    if os.path.isdir(path):
        return f"{path} is a folder. Name a file in it."
    if os.path.exists(path):
        return f"{path} is a pipe or a device. Save it as a file: inputs are read more than once."
    return f"{path} does not exist."


def _hash(path: str, size: int) -> str:
    """Returns a file's digest, without the time and the name that gzip puts in its header."""
    with storage.open_read(path) as file:
        head = file.read(4096)
        # bgzip has neither, but an extra field, and its indexes depend on its very bytes.
        if head[:3] != b"\x1f\x8b\x08" or head[3:4] not in (b"\0", b"\x08"):
            file.seek(0)
            return _hash_rest(file)
        if size <= _UNPACKED:  # then the level of compression makes no difference either
            file.seek(0)
            with suppress(EOFError, gzip.BadGzipFile, isal_zlib.error, OverflowError):
                return "gzip-" + _hash_rest(igzip.open(file), _MOST_UNPACKED)
        file.seek(max(head.find(b"\0", 10) + 1, 10) if head[3] else 10)
        return "gzip-" + _hash_rest(file)


def _hash_rest(file: BinaryIO, most: float = float("inf")) -> str:
    digest = xxhash.xxh3_128()
    while block := file.read(1 << 20):
        digest.update(block)
        if (most := most - len(block)) < 0:
            raise OverflowError
    return f"xxh128:{digest.hexdigest()}"


def _hash_ends(path: str, size: int) -> str:
    ends = storage.read(path, 0, _END) + storage.read(path, size - _END, _END)
    return f"ends-xxh128:{xxhash.xxh3_128_hexdigest(b'%d:' % size + ends)}"
