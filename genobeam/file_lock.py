"""A lock that the operating system releases when its holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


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
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # the last holder has just removed the folder
            if os.path.isdir(os.path.dirname(path)):
                raise
            continue
        try:
            fcntl.flock(descriptor, mode)
            # A lock on a file that its last holder has since removed would exclude nobody.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)
