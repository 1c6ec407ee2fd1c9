"""`gs://` and `s3://` through fsspec, whose clients do the retrying. `storage` is the way in."""

import io
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from genobeam import imports
from genobeam.errors import InputError, StoreError
from genobeam.storage.threads import in_threads

EXTRAS = {"gs": "gcp", "s3": "aws"}
_PAGE = 128 << 10
_READ_AHEAD = 16 << 20
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_URL_SECRET = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=Signature=)[^&\s]+|(?<=[Tt]oken=)[^&\s]+|(?<=Bearer )\S+"
)
_REFUSALS = ("PartialCredentialsError", "DefaultCredentialsError", "ParamValidationError")
_TO_PAY = {
    "gs": """To pay for reading it, set FSSPEC_GS='{"requester_pays": "YOUR_PROJECT"}'""",
    "s3": """To pay for reading one, set FSSPEC_S3='{"requester_pays": true}'""",
}
_TO_SIGN_IN = (
    "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. To read a public bucket "
    """without them, set FSSPEC_S3='{"anon": true}'"""
)

_clients: set[Any] = set()
"""Clients are kept alive, since a forked process that dropped its parent's would close them."""


def without_secrets(text: str) -> str:
    """Returns another library's message with any credentials hidden."""
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return _URL_SECRET.sub("***", text)


def stat(path: str) -> tuple[int, str] | None:
    """Returns an object's size and version, or None for a folder."""
    with _client(path) as fs:
        info = fs.info(path)
    stamp = info.get("ETag") or info.get("generation") or info.get("etag")
    return (int(info["size"]), str(stamp)) if info["type"] == "file" else None


def listing(folder: str) -> dict[str, int]:
    """Returns the names in a folder, with their sizes."""
    own = folder.partition("://")[2].rstrip("/")  # consoles make a folder as an empty object
    with _client(folder) as fs:
        entries = fs.ls(folder + "/", detail=True)
    sizes = {entry["name"].rstrip("/"): int(entry["size"]) for entry in entries}
    return {posixpath.basename(name): size for name, size in sizes.items() if name != own}


def read(path: str, start: int, size: int | None) -> bytes:
    """Returns a range of an object's bytes, which is short only if it passes the end."""
    if size is None and not start:
        with _client(path) as fs:
            return bytes(fs.cat_file(path))
    if size:
        with suppress(StoreError):  # a range may pass the end; a true fault recurs below
            return _range(path, start, size)
    with _client(path) as fs:
        left = fs.info(path)["size"] - start
    wanted = left if size is None else min(size, left)
    return _range(path, start, wanted) if wanted > 0 else b""


class RangeReader(io.RawIOBase):
    """An object as a file, which reads further ahead the longer it is read in order.

    It may be used after a fork.

    fsspec's read-ahead has one block size, and forgets its block when the file is closed. With
    small blocks it makes 14 times the requests for a file that is read in order, and with large
    ones it fetches 100 times the bytes for a few windows of a bigWig.
    """

    def __init__(self, path: str) -> None:
        if (found := stat(path)) is None:
            raise FileNotFoundError(2, "No such object", path)
        self.name, (self._size, self._stamp) = path, found
        self._at, self._last = 0, (0, b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        start, block = self._block(len(buffer))
        piece = memoryview(block)[self._at - start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._at += len(piece)
        return len(piece)

    def _block(self, wanted: int) -> tuple[int, bytes]:
        at, (start, block) = self._at, self._last
        if not start <= at < start + len(block):
            if at == start + len(block):
                wanted = max(wanted, min(4 * len(block), _READ_AHEAD))
            if wanted <= _PAGE:
                start = at - at % _PAGE
                block = _page(self.name, self._stamp, start, min(_PAGE, self._size - start))
            else:
                size = min(wanted, self._size - at)
                start, block = at, _range(self.name, at, size)
            self._last = start, block
        return self._last


@lru_cache(maxsize=256)
def _page(path: str, stamp: str, start: int, size: int) -> bytes:
    """Returns a small range, and keeps it: a track's index is read each time that it is opened."""
    return _range(path, start, size)


def upload(source: str, path: str) -> None:
    """Uploads a whole local file. A stream that failed midway could leave a partial object.

    An object of another size is taken for a partial one, so racing writers must have equal bytes.
    fsspec's transactions do not serve: all of a client's threads would share one.
    """
    with _client(path, writing=True) as fs:
        try:
            fs.put_file(source, path)
        except Exception:  # an upload in parts cannot go on once its last reply is lost
            fs.put_file(source, path)
        if fs.info(path)["size"] != os.path.getsize(source):
            fs.rm_file(path)
            raise OSError("the store kept only part of the object")


def write(path: str, content: bytes, mode: str = "overwrite") -> None:
    """Writes a small object, whole or not at all. Of racing writers, the last wins."""
    with _client(path, writing=True) as fs:
        fs.pipe_file(path, content, mode=mode)


def create(path: str, content: bytes) -> None:
    """Writes a small object, or raises FileExistsError if there is one."""
    try:
        write(path, content, mode="create")
    except FileExistsError:
        with suppress(FileNotFoundError):
            if read(path, 0, None) == content:  # a try whose answer was lost had succeeded
                return
        raise


def copy(source: str, target: str) -> None:
    """Copies an object within its store."""
    with _client(source) as fs:
        fs.cp_file(source, target)


def remove(path: str) -> None:
    """Removes an object, if there is one."""
    with suppress(FileNotFoundError), _client(path) as fs:
        fs.rm_file(path)


def remove_tree(path: str) -> None:
    """Removes a folder's objects one by one, since fsspec's `rm` takes `[` for a pattern."""
    scheme = path.partition("://")[0]
    with suppress(FileNotFoundError):
        with _client(path) as fs:
            names = fs.find(path)
        list(in_threads(remove, [f"{scheme}://{name}" for name in names]))


def _range(path: str, start: int, size: int) -> bytes:
    """Returns the bytes as stored, so an object with gzip Content-Encoding is a gzip file."""
    with _client(path, as_stored=True) as fs:
        data = bytes(fs.cat_file(path, start=start, end=start + size))
        if len(data) != size:
            raise OSError(f"the store sent {len(data):,} of {size:,} bytes")
    return data


def _file_system(scheme: str, as_stored: bool) -> Any:
    """Returns a store's client. fsspec keeps one for each process and set of arguments."""
    import fsspec.config

    if scheme == "s3":
        settings = {"retries": {"total_max_attempts": 6}}
        settings |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        fs = fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=settings)
        fs.retries = 2  # s3fs's own, for a reply that is cut short; they multiply with botocore's
        return fs
    # gcsfs's default class also speaks gRPC, which hangs in a forked process.
    from gcsfs.core import GCSFileSystem

    fs = GCSFileSystem(use_listings_cache=False)
    if as_stored:
        session = fs.session_kwargs | {"auto_decompress": False}
        return GCSFileSystem(use_listings_cache=False, session_kwargs=session)
    return fs


@contextmanager
def _client(path: str, as_stored: bool = False, writing: bool = False) -> Iterator[Any]:
    """Yields the path's file system. Errors lose their cause, which may quote a credential."""
    scheme = path.partition("://")[0]
    imports.require(EXTRAS[scheme], f"A {scheme}:// path")
    try:
        fs = _file_system(scheme, as_stored)
        _clients.add(fs)
        yield fs
    except FileNotFoundError:
        if writing:
            bucket = "/".join(path.split("/")[:3])
            problem = f"The bucket {bucket} does not exist. Create it, or check its name."
            raise InputError(problem) from None
        raise FileNotFoundError(2, "No such object", path) from None
    except Exception as error:  # each store's client has its own error types
        if isinstance(error, FileExistsError) or "PreconditionFailed" in str(error.__cause__):
            raise FileExistsError(17, "The object exists", path) from None
        reason = without_secrets(f"{type(error).__name__}: {error}").rstrip(".")
        if "Bucket is requester pays" in reason:  # gcsfs has no type or code for it
            problem = f"{path} is in a requester-pays bucket. {_TO_PAY[scheme]}."
            raise InputError(problem, "requester-pays") from None
        if type(error).__name__ == "NoCredentialsError":
            raise InputError(
                f"{path} needs credentials. {_TO_SIGN_IN}.", "no-credentials"
            ) from None
        if isinstance(error, PermissionError) and scheme == "s3" and not writing:
            reason += f". S3 says the same of a requester-pays bucket. {_TO_PAY[scheme]}"
        if _is_refusal(error):
            raise OSError(None, reason, path) from None
        raise StoreError(f"The store failed at {path}: {reason}. Try again later.") from None


def _is_refusal(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or type(error).__name__ in _REFUSALS
        or getattr(error, "code", None) in (401, 403)
        or str(error).startswith("Forbidden")
    )
