"""All access to inputs and datasets: local paths directly, `gs://` and `s3://` through fsspec.

A file written here appears whole or not at all.
"""

import io
import os
import posixpath
import re
import shutil
import stat as modes
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from genobeam.arrays import Ints
from genobeam.errors import InputError
from genobeam.storage import disk_space, object_store
from genobeam.storage.threads import in_threads

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")

ReadRanges: TypeAlias = Callable[[Ints, Ints], list[memoryview]]
"""Takes starts and ends. A range that passes the end of the file comes back short."""

_LOCAL_GAP = 1 << 12
_REMOTE_GAP = 1 << 18
"""Ranges this close are fetched together, with the bytes between them."""


class Stat(NamedTuple):
    """A file's size and version."""

    size: int
    stamp: str
    """Differs after any write to the file."""
    changed: float
    """When a local file last changed; 0 for an object, whose stamp is exact."""


def is_remote(path: str) -> bool:
    """Returns whether a path is a URL, such as an object's."""
    return _SCHEME.match(path) is not None


def absolute(path: str | os.PathLike[str], base: str = "") -> str:
    """Returns the one spelling of a user's path. A relative one starts at `base`."""
    text = os.fspath(path).removeprefix("file://")
    if not text or "\0" in text:
        raise InputError(f"{text!r} is not a path.")
    if scheme := _SCHEME.match(text):
        if scheme[1] not in object_store.EXTRAS:
            raise InputError(
                f"{scheme[0]} paths are not supported. Use a local path, gs:// or s3://."
            )
        bucket, *names = text[scheme.end() :].split("/")
        if "@" in bucket or ":" in bucket or "?" in text:
            raise InputError(
                f"A {scheme[0]} path must not hold credentials. Put them in the environment."
            )
        if not bucket:
            raise InputError(f"A {scheme[0]} path must start with a bucket's name.")
        return scheme[0] + bucket + posixpath.normpath("/".join(["/.", *names])).rstrip("/")
    text = os.path.expanduser(text)
    if is_remote(base) and not os.path.isabs(text):
        return absolute(join(base, text))
    return os.path.abspath(os.path.join(base, text))


def join(folder: str, *names: str) -> str:
    """Returns a path below a folder, local or remote."""
    return "/".join((folder.rstrip("/"), *names))


def parent(path: str) -> str:
    """Returns the folder that holds a path."""
    return posixpath.dirname(path)


def stat(path: str) -> Stat | None:
    """Returns the size and version of a regular file, or None if there is none."""
    try:
        if is_remote(path):
            about = object_store.stat(path)
            return Stat(*about, changed=0) if about else None
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not modes.S_ISREG(found.st_mode):
        return None
    stamp = f"{found.st_mtime_ns}:{found.st_ctime_ns}:{found.st_ino}"
    return Stat(found.st_size, stamp, found.st_ctime)


def exists(path: str) -> bool:
    """Returns whether there is a regular file at a path."""
    return stat(path) is not None


def listing(folder: str) -> dict[str, int]:
    """Returns the names in a folder, with their sizes. A missing folder is empty."""
    try:
        if is_remote(folder):
            return object_store.listing(folder)
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return {name: (stat(join(folder, name)) or (0,))[0] for name in names}


def open_read(path: str) -> BinaryIO:
    """Opens a file or an object for reading, at any position."""
    if is_remote(path):
        return io.BufferedReader(object_store.RangeReader(path))
    return open(path, "rb")


def read(path: str, start: int = 0, size: int | None = None) -> bytes:
    """Returns a range of a file's bytes, which is short if it passes the end."""
    if is_remote(path):
        return object_store.read(path, start, size)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(-1 if size is None else size)


@contextmanager
def open_ranges(path: str) -> Iterator[ReadRanges]:
    """Opens a file or an object, and yields a function that reads many ranges of it."""
    if is_remote(path):

        def fetch(spans: list[tuple[int, int]]) -> list[bytes]:
            return list(in_threads(lambda span: read(path, *span), spans))

        yield lambda starts, ends: _read_ranges(fetch, starts, ends, _REMOTE_GAP)
        return
    with open_read(path) as file:

        def pread(spans: list[tuple[int, int]]) -> list[bytes]:
            return [os.pread(file.fileno(), size, start) for start, size in spans]

        yield lambda starts, ends: _read_ranges(pread, starts, ends, _LOCAL_GAP)


def _read_ranges(
    fetch: Callable[[list[tuple[int, int]]], list[bytes]], starts: Ints, ends: Ints, gap: int
) -> list[memoryview]:
    if not len(starts):
        return []
    between = starts[1:] - ends[:-1]
    cuts = [0, *(np.flatnonzero((between < 0) | (between > gap)) + 1).tolist(), len(starts)]
    lows, highs, groups = starts.tolist(), ends.tolist(), list(pairwise(cuts))
    fetched = fetch([(lows[first], highs[last - 1] - lows[first]) for first, last in groups])
    pieces = []
    for (first, last), content in zip(groups, fetched, strict=True):
        data, origin = memoryview(content), lows[first]
        pieces += [data[lows[at] - origin : highs[at] - origin] for at in range(first, last)]
    return pieces


@contextmanager
def temporary_file(name: str) -> Iterator[str]:
    """Yields a path in a temporary folder. If its disk fills, the error says so."""
    with (
        disk_space.temporary().named_if_full(),
        tempfile.TemporaryDirectory(prefix="genobeam-") as folder,
    ):
        try:
            yield join(folder, name)
        except OSError as error:
            if error.errno and error.filename is None:
                error.filename = join(folder, name)
            raise


@contextmanager
def local_copy(path: str) -> Iterator[str]:
    """Yields a local path with the file's content, for libraries that take nothing else."""
    if not is_remote(path):
        yield path
        return
    with temporary_file(posixpath.basename(path)) as copy:
        download(path, copy)
        yield copy


def download(path: str, copy: str) -> None:
    """Copies a file or an object to a local path."""
    with open_read(path) as source, open(copy, "wb") as target:
        shutil.copyfileobj(source, target, 8 << 20)


@contextmanager
def publish(path: str, drafts: str | None = None) -> Iterator[BinaryIO]:
    """Yields a seekable file that appears at `path`, synced, only if the block ends well.

    Args:
        path: Where it appears.
        drafts: A folder on the same disk for the unfinished file; by default, beside `path`.
    """
    if is_remote(path):
        with temporary_file("upload") as spool:
            with open(spool, "w+b") as whole:
                yield whole
            object_store.upload(spool, path)
        return
    folder = drafts or parent(path)
    _make_folder(folder)
    draft = join(folder, f".{uuid.uuid4().hex}.draft")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move(draft, path)
    except BaseException as error:
        with suppress(OSError):
            os.remove(draft)
        if isinstance(error, OSError) and error.errno and error.filename in (None, draft):
            error.filename = path
        raise


def write(path: str, content: bytes, drafts: str | None = None) -> None:
    """Replaces a small file. Others may be writing other content to it at the same time."""
    if is_remote(path):
        object_store.write(path, content)
    else:
        with publish(path, drafts) as file:
            file.write(content)


def create(path: str, content: bytes) -> None:
    """Writes a small file, or raises FileExistsError if there is one."""
    if is_remote(path):
        object_store.create(path, content)
    else:
        _make_folder(parent(path))
        with open(path, "xb") as file:
            file.write(content)


def move(source: str, target: str) -> None:
    """Renames a file: atomically on a disk, and by way of a copy in an object store."""
    if is_remote(source):
        object_store.copy(source, target)
        remove(source)
        return
    _make_folder(parent(target))
    os.replace(source, target)
    _sync_folder(parent(target))


def remove(path: str) -> None:
    """Removes a file, if there is one."""
    with suppress(FileNotFoundError):
        if is_remote(path):
            object_store.remove(path)
        else:
            os.remove(path)
            _sync_folder(parent(path))


def remove_tree(path: str) -> None:
    """Removes a file, or a folder and all below it."""
    if is_remote(path):
        object_store.remove_tree(path)
    elif os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        remove(path)


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
        _sync_folder(parent(folder))


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
