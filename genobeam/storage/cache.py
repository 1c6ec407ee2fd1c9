"""The per-user cache: whatever is made from an input once and used again.

    <root>/genobeam-entries/
        CACHEDIR.TAG            marks the folder as ours; nothing outside it is ever deleted
        <kind>/<key>            an entry, whose time of change is that of its last use
        <kind>/<key>.draft/     an entry that is being made, or deleted
        <kind>/<key>.lock       held while either is done
        running/<id>.draft/     a running job, whose time of change is that of its start

An entry is a folder of files (`entry`), or one value in one file (`content`).

No entry that was used since a running job started is evicted. That protects all that the job's
workers use too, and needs no open file for each entry.
"""

import errno
import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import TypeVar

import platformdirs
import xxhash

from genobeam import storage
from genobeam.errors import GenobeamError, InputError, from_os_error, quote
from genobeam.storage import disk_space

KINDS = ("hashes", "genomes", "headers", "prepared", "tracks", "models", "indexes", "frames")

_LIMITED = KINDS[1:]
"""Hashes are so small and so many that looking at each would cost more than evicting it saves."""
_OURS = "genobeam-entries"
_TAG = "CACHEDIR.TAG"
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# genobeam's cache.\n"
_OWN_NAME = re.compile(r"([0-9a-f]{32}(-[0-9a-f]{32})?|drafts|claims)(\.draft|\.lock)?")
"""A kind's folder may be a link to one that holds a user's files too."""
_CHECKSUMS = ".checksums"
_HASHED_BYTES = 4 << 20
"""A larger file of an entry is checked by its size and time, since every use checks it."""
_LIMIT_VARIABLE = "GENOBEAM_CACHE_GB"
_DEFAULT_GB = 50
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

Data = TypeVar("Data", bytes, memoryview)


def entry(kind: str, key: object, make: Callable[[str], object]) -> str:
    """Returns the folder of an entry, which is made first if it is missing or damaged.

    Of several processes that ask, one makes it and the others wait.

    Args:
        kind: One of `KINDS`.
        key: A JSON-serializable value that holds all that the content depends on.
        make: Writes the entry's files into the empty folder that it is given. That folder is
            then renamed, so the files must not hold its path.
    """
    found = Path(path(kind, _name(key)))
    with suppress(OSError):  # it may be missing, or another user's
        os.utime(found)
    # Eviction takes the lock and then looks at the time, so it cannot miss this use.
    if not os.path.exists(found.with_suffix(".lock")) and _is_whole(found):
        return str(found)
    with _failures_explained(), locked(f"{found}.lock", wait=True):
        if not _is_whole(found):
            _delete(found)
            _publish(found, make)
    return str(found)


def content(kind: str, key: object, make: Callable[[], Data], least: int = 0) -> Data | bytes:
    """Returns what `make` returns, which is kept if it has at least `least` bytes.

    The file starts with a hash of the rest, so it needs no lock, draft or sync: one that is not
    whole is made again. A cache that cannot be written only costs time.
    """
    found = path(kind, _name(key))
    with suppress(OSError), open(found, "rb", buffering=0) as stored:
        checksum, data = stored.read(8), stored.read()
        if checksum == xxhash.xxh3_64_digest(data):
            with suppress(OSError):
                os.utime(found)
            return data
        os.remove(found)
    made = make()
    if memoryview(made).nbytes >= least:
        with suppress(OSError):
            os.makedirs(storage.parent(found), exist_ok=True)
            with open(found, "xb") as file:
                file.write(xxhash.xxh3_64_digest(made))
                file.write(made)
    return made


def forget(kind: str, key: object) -> None:
    """Deletes a value that `content` kept."""
    with suppress(OSError):
        os.remove(path(kind, _name(key)))


def damaged(file: str) -> GenobeamError:
    """Removes a cached file that its reader found damaged, and returns the error to raise."""
    storage.remove(file)
    message = f"{file} was damaged, and is now removed. Run the command again."
    return GenobeamError(message, code="run-again")


def vanished(file: str) -> GenobeamError:
    """Returns the error for a cached file that was deleted while a job used it."""
    message = f"{file} was removed from the cache. Run the command again."
    return GenobeamError(message, code="run-again")


def keep(folder: str) -> None:
    """Counts a use of a folder at `path(kind, name)` whose files its user writes and checks."""
    with suppress(OSError), locked(f"{folder}.lock", wait=True):
        os.makedirs(folder, exist_ok=True)
        os.utime(folder)


def key(*values: object) -> str:
    """Returns a name that differs whenever any of the JSON-serializable values does."""
    return _name(values)


def root() -> str:
    """Returns the folder that the user chose for the cache, which may hold other things too."""
    return storage.absolute(
        os.environ.get("GENOBEAM_CACHE") or platformdirs.user_cache_dir("genobeam")
    )


def path(kind: str, *names: str) -> str:
    """Returns a path in the marked folder, which is made if there is none."""
    ours = storage.join(root(), _OURS)
    if not os.path.exists(storage.join(ours, _TAG)):
        _mark(ours)
    return storage.join(ours, kind, *names)


def _mark(ours: str) -> None:
    if storage.is_remote(ours):
        raise InputError(f"GENOBEAM_CACHE is {root()}. Name a folder on a disk.")
    with suppress(OSError):  # whoever needs to write there will say why it cannot
        os.makedirs(ours, exist_ok=True)
        if not (names := os.listdir(ours)):
            Path(ours, _TAG).write_text(_TAG_TEXT)
        elif _TAG not in names:
            raise GenobeamError(
                f"{ours} has no {_TAG}, so it may not be genobeam's. Move or delete it, "
                "or set GENOBEAM_CACHE to another folder."
            )


def _name(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _publish(found: Path, make: Callable[[str], object]) -> None:
    draft = found.with_suffix(".draft")
    draft.mkdir()
    try:
        make(str(draft))
        checksums = []
        for file in filter(Path.is_file, draft.rglob("*")):
            if file.stat().st_size > _HASHED_BYTES:  # a crash could leave a hole that is not seen
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            checksums.append((str(file.relative_to(draft)), _checksum(file)))
        (draft / _CHECKSUMS).write_text(json.dumps(checksums))
        draft.rename(found)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_whole(found: Path) -> bool:
    try:
        listed = json.loads((found / _CHECKSUMS).read_bytes())
        return all(_checksum(found / name) == checksum for name, checksum in listed)
    except (OSError, ValueError, TypeError):
        return False


def _checksum(file: Path) -> str:
    status = file.stat()
    if status.st_size > _HASHED_BYTES:
        return f"{status.st_size}:{status.st_mtime_ns}"
    return xxhash.xxh3_64_hexdigest(file.read_bytes())


def _delete(found: Path) -> None:
    """Deletes an entry whose lock is held, at one stroke, and any draft of it."""
    draft = found.with_suffix(".draft")
    storage.remove_tree(str(draft))
    with suppress(FileNotFoundError):
        found.rename(draft)
        storage.remove_tree(str(draft))


@contextmanager
def _failures_explained() -> Iterator[None]:
    """Explains a failure to write the cache. One to read an input passes as it is."""
    try:
        yield
    except OSError as error:
        ours, failed = Path(root(), _OURS), Path(str(error.filename))
        is_ours = failed.is_relative_to(ours) or failed in ours.parents
        if not (is_ours or (error.filename is None and error.errno in _NO_SPACE)):
            raise
        error.filename = error.filename or root()
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise GenobeamError(disk_space.cache(root()).full(error)) from None
        raise GenobeamError(
            f"The cache cannot be written. {from_os_error(error)} "
            "Or set GENOBEAM_CACHE to another folder."
        ) from None


@contextmanager
def in_use() -> Iterator[None]:
    """Protects from eviction every entry that any process uses during the block.

    If the cache's disk fills during the block, the error says so.
    """
    _limit()  # a bad one is refused before the job, and not by the trimming after it
    with ExitStack() as stack, disk_space.cache(root()).named_if_full():
        with suppress(OSError):  # where the cache cannot be written or locked, nobody can trim it
            list(_listed("running"))  # deletes the marks of jobs that were killed
            job = path("running", uuid.uuid4().hex)
            stack.enter_context(locked(f"{job}.lock", wait=True))
            os.mkdir(f"{job}.draft")
            stack.callback(shutil.rmtree, f"{job}.draft", ignore_errors=True)
        yield


def trim(reserve: int = 0) -> None:
    """Evicts the least recently used entries, until `reserve` more bytes fit in the limit.

    An old entry stays if it fits in what the newer ones leave, so that a set of bins that is
    over the limit does not take every genome with it.
    """
    free, entries = _limit() - reserve, []
    for kind in _LIMITED:
        entries += [(used, found) for used, found in _listed(kind) if not found.suffix]
    for used, found in sorted(entries, reverse=True):
        size = _size(found)
        if size <= free or not _evict(found, used):
            free -= size


def _evict(found: Path, used: int) -> bool:
    with suppress(OSError), locked(f"{found}.lock", wait=False):
        starts = [started for started, job in _listed("running") if job.suffix == ".draft"]
        if found.stat().st_mtime_ns == used < min(starts, default=math.inf):
            _delete(found)
            return True
    return False


def _listed(kind: str) -> Iterator[tuple[int, Path]]:
    """Yields a kind's times and paths, and deletes the drafts of processes that were killed."""
    for found in Path(path(kind)).glob("*"):
        if not _OWN_NAME.fullmatch(found.name):
            continue
        if found.suffix == ".draft":
            with suppress(OSError), locked(str(found.with_suffix(".lock")), wait=False):
                storage.remove_tree(str(found))
        with suppress(FileNotFoundError):
            yield found.stat().st_mtime_ns, found


def _limit() -> float:
    stated = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_GB)
    with suppress(ValueError):
        if float(stated) >= 0:
            return float(stated) * 1e9
    raise InputError(
        f"{_LIMIT_VARIABLE} is {quote(stated)}. Give a number of gigabytes, such as 200."
    )


def sizes() -> dict[str, int]:
    """Returns the bytes that the cache holds of each kind."""
    return {kind: _size(Path(path(kind))) for kind in KINDS}


def _size(found: Path | os.DirEntry[str]) -> int:
    with suppress(OSError):  # a running job's files come and go
        status = found.stat(follow_symlinks=False)
        return sum(map(_size, os.scandir(found))) if S_ISDIR(status.st_mode) else status.st_size
    return 0


def clear() -> None:
    """Deletes every entry. The mark stays, since a running job may write below it again."""
    for kind in KINDS:
        storage.remove_tree(path(kind))


@contextmanager
def locked(path: str, wait: bool) -> Iterator[None]:
    """Holds a lock file, and removes it afterwards.

    Raises:
        TimeoutError: If another process holds it and `wait` is false.
    """
    from filelock import FileLock  # late, since most readers take no lock

    # A soft lock would outlive a holder that was killed.
    lock = FileLock(path, blocking=wait, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        with suppress(OSError):
            os.remove(path)
        reason = "This file system has no locks (Lustre needs the 'flock' mount option)"
        raise OSError(error.errno, reason, path) from None
    try:
        yield
    finally:
        with suppress(OSError):  # filelock lets nobody keep a lock on a file that was removed
            os.remove(path)
        lock.release()
