"""A lock that the operating system releases when its holder dies."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(path: str, wait: bool) -> Iterator[None]:
    """Holds a lock file, and removes it afterwards.

    Raises:
        TimeoutError: If another process holds it and `wait` is false.
    """
    # A soft lock would outlive a holder that was killed.
    lock = FileLock(path, blocking=wait, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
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
