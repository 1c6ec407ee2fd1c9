"""A lock that the operating system releases when its holder dies."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_TRIES = 10


@contextmanager
def locked(path: str, wait: bool) -> Iterator[None]:
    """Holds a lock file, and removes it afterwards.

    Raises:
        BlockingIOError: If another process holds it and `wait` is false.
    """
    descriptor = _acquire(path, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    try:
        yield
    finally:
        with suppress(OSError):
            os.remove(path)
        os.close(descriptor)


def _acquire(path: str, mode: int) -> int:
    while True:
        descriptor = _open(path)
        try:
            fcntl.flock(descriptor, mode)
            # A lock on a file that its last holder has since removed would exclude nobody.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return descriptor
        except BaseException as error:
            os.close(descriptor)
            if isinstance(error, OSError) and error.errno in _UNSUPPORTED:
                reason = "This file system has no locks (Lustre needs the 'flock' mount option)"
                raise OSError(error.errno, reason, path) from None
            raise
        os.close(descriptor)


def _open(path: str) -> int:
    def attempt() -> int:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    for _ in range(_TRIES):
        with suppress(FileNotFoundError, FileExistsError):  # the last holder removes the folder
            return attempt()
    return attempt()
