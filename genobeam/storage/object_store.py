"""`gs://` and `s3://` through fsspec, with bounded retries. `storage` is the way in."""

import importlib.util
import io
import os
import posixpath
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

from genobeam.errors import InputError

T = TypeVar("T")

EXTRAS = {"gs": "gcp", "s3": "aws"}
_MODULES = {"gs": "gcsfs", "s3": "s3fs"}
_RETRY_WAITS = (0.5, 2.0, 8.0, 20.0)
_PAGE = 128 << 10
_READ_AHEAD = 16 << 20
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_URL_SECRET = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=Signature=)[^&\s]+|(?<=[Tt]oken=)[^&\s]+|(?<=Bearer )\S+"
)
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError")


def missing_extra(subject: str, extra: str) -> InputError:
    return InputError(
        f"{subject} the '{extra}' extra. In genobeam's checkout, run: pip install '.[{extra}]'"
    )


def require(scheme: str, subject: str = "") -> None:
    if importlib.util.find_spec(_MODULES[scheme]) is None:
        raise missing_extra(subject or f"{scheme}:// paths need", EXTRAS[scheme])


def without_secrets(text: str) -> str:
    """Another library's message, fit to be shown."""
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return _URL_SECRET.sub("***", text)


def stat(path: str) -> tuple[int, str] | None:
    """Size and version; None for a folder."""
    info = _retried(path, lambda fs: fs.info(path))
    stamp = info.get("ETag") or info.get("generation") or info.get("etag")
    return (int(info["size"]), str(stamp)) if info["type"] == "file" else None


def listing(folder: str) -> dict[str, int]:
    own = folder.partition("://")[2].rstrip("/")  # consoles make a folder as an empty object
    entries = _retried(folder, lambda fs: fs.ls(folder + "/", detail=True))
    sizes = {entry["name"].rstrip("/"): int(entry["size"]) for entry in entries}
    return {posixpath.basename(name): size for name, size in sizes.items() if name != own}


def read(path: str, start: int, size: int | None) -> bytes:
    """Short only at the object's end, as a local read is."""

    def fetch(fs: Any) -> bytes:
        if size is None and not start:
            return bytes(fs.cat_file(path))
        if size:
            with suppress(OSError):  # stores refuse a range past the end; faults recur below
                if len(data := fs.cat_file(path, start=start, end=start + size)) == size:
                    return bytes(data)
        left = fs.info(path)["size"] - start
        wanted = left if size is None else min(size, left)
        return _range(fs, path, start, wanted) if wanted > 0 else b""

    return _retried(path, fetch)


class Reader(io.RawIOBase):
    """Reads by ranges, each retried alone. It reads further ahead the longer it goes in order."""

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
                start, block = at, _retried(self.name, lambda fs: _range(fs, self.name, at, size))
            self._last = start, block
        return self._last


@lru_cache(maxsize=256)
def _page(path: str, stamp: str, start: int, size: int) -> bytes:
    """Remembered, since a track is opened again and again, and its index is read each time."""
    return _retried(path, lambda fs: _range(fs, path, start, size))


def upload(source: str, path: str) -> None:
    """From a whole local file, since a stream that fails midway can leave a partial object.

    An object of another size is taken for a partial one, so racing writers must have equal bytes.
    """

    def put(fs: Any) -> None:
        fs.put_file(source, path)
        if fs.info(path)["size"] != os.path.getsize(source):
            fs.rm_file(path)
            raise OSError("the store kept only part of the object")

    try:
        _retried(path, put)
    except FileNotFoundError:
        raise _no_bucket(path) from None


def write(path: str, content: bytes, mode: str = "overwrite") -> None:
    """A small object, which a store takes whole or not at all. Of racing writers, the last wins."""
    try:
        _retried(path, lambda fs: fs.pipe_file(path, content, mode=mode))
    except FileNotFoundError:
        raise _no_bucket(path) from None


def create(path: str, content: bytes) -> None:
    try:
        write(path, content, mode="create")
    except FileExistsError:
        with suppress(FileNotFoundError):
            if read(path, 0, None) == content:  # a try whose answer was lost had succeeded
                return
        raise


def copy(source: str, target: str) -> None:
    _retried(source, lambda fs: fs.cp_file(source, target))


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        _retried(path, lambda fs: fs.rm_file(path))


def remove_tree(path: str) -> None:
    scheme = path.partition("://")[0]
    with suppress(FileNotFoundError), ThreadPoolExecutor(16) as threads:
        names = _retried(path, lambda fs: fs.find(path))
        list(threads.map(remove, [f"{scheme}://{name}" for name in names]))


def _range(fs: Any, path: str, start: int, size: int) -> bytes:
    data = bytes(fs.cat_file(path, start=start, end=start + size))
    if len(data) != size:
        raise OSError(f"the store sent {len(data):,} of {size:,} bytes")
    return data


def _no_bucket(path: str) -> InputError:
    bucket = "/".join(path.split("/")[:3])
    return InputError(f"The bucket {bucket} does not exist. Create it, or check its name.")


def _file_system(scheme: str) -> Any:
    import fsspec.config

    require(scheme)
    if scheme != "s3":
        return fsspec.filesystem(scheme, use_listings_cache=False)
    # Left alone, botocore's and s3fs's retries multiply with ours, to 500 tries.
    settings = {"retries": {"total_max_attempts": 2}}
    settings |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    fs = fsspec.filesystem(scheme, use_listings_cache=False, config_kwargs=settings)
    fs.retries = 1
    return fs


def _retried(path: str, action: Callable[[Any], T]) -> T:
    """Runs `action` on the path's file system, retrying what may be a passing fault."""
    waits = iter(_RETRY_WAITS)
    while True:
        try:
            return action(_file_system(path.partition("://")[0]))
        except InputError:
            raise
        except FileNotFoundError:
            raise FileNotFoundError(2, "No such object", path) from None
        except Exception as error:  # each store's client has its own error types
            if isinstance(error, FileExistsError) or "PreconditionFailed" in str(error.__cause__):
                raise FileExistsError(17, "The object exists", path) from None
            wait = None if _is_lasting(error) else next(waits, None)
            if wait is None:
                reason = without_secrets(f"{type(error).__name__}: {error}").rstrip(".")
                raise OSError(None, reason, path) from None  # the cause may quote a credential
            time.sleep(wait)


def _is_lasting(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or type(error).__name__ in (*_NO_CREDENTIALS, "ParamValidationError")
        or getattr(error, "code", None) in (401, 403)
        or str(error).startswith("Forbidden")
    )
