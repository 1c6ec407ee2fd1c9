"""Keeps two runs out of one output.

A local folder has a file lock, which dies with its holder. Where the job can outlive the process
that started it, or the output is an object store, there is a lease, which the job must renew.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import pydantic
from pydantic import BaseModel

from genobeam import storage
from genobeam.dataset.output import LOCKS, Output
from genobeam.errors import GenobeamError, OutputBusyError, StoreError
from genobeam.storage.cache import locked


class _Terms(BaseModel):
    owner: str
    expires: float
    host: str = ""
    process: int = 0
    """With `host`, the process that the job cannot outlive, if there is one."""

    def is_live(self) -> bool:
        if self.process and self.host == _machine():
            try:
                os.kill(self.process, 0)
            except ProcessLookupError:
                return False
            except PermissionError:
                pass
        return time.time() < self.expires


@dataclass(frozen=True)
class Lease:
    """A run's hold on an output, which ends unless it is renewed.

    Leases are numbered and created exclusively, and the highest number holds the output.
    """

    folder: str
    number: int
    terms: _Terms
    seconds: float

    def check(self) -> None:
        """Raises an OutputBusyError if another run has taken the output."""
        self._stored_terms()

    def renew(self) -> None:
        """Extends the lease by its full time, from now."""
        self._end_at(time.time() + self.seconds)

    def suspend(self) -> None:
        """Frees the output, but lets a job that starts later go on if no run came between."""
        self._end_at(0)

    def release(self) -> None:
        """Frees the output, unless another run has taken it."""
        with suppress(OutputBusyError):
            self.check()
            for number in _numbers(self.folder):
                storage.remove(_lease_path(self.folder, number))
            if not storage.is_remote(self.folder):
                _remove_if_empty(self.folder, storage.parent(self.folder))

    @contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Renews the lease in the background for as long as the block runs."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(self.seconds / 10):
                with suppress(GenobeamError, OSError):  # a loss is found when work is published
                    self._renew_if_due()

        self._renew_if_due()
        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _stored_terms(self) -> _Terms:
        number, terms = _current(self.folder)
        if number != self.number or terms is None or terms.owner != self.terms.owner:
            raise OutputBusyError("This run lost its lease on the output, so it has stopped.")
        return terms

    def _renew_if_due(self) -> None:
        if self._stored_terms().expires - time.time() < self.seconds * 0.8:
            with suppress(OSError, StoreError):  # many workers renew, and one success is enough
                self.renew()

    def _end_at(self, moment: float) -> None:
        self.check()
        terms = self.terms.model_copy(update={"expires": moment})
        storage.write(_lease_path(self.folder, self.number), terms.model_dump_json().encode())


@dataclass
class Hold:
    """A held output, with its lease if a file lock is not enough."""

    lease: Lease | None = None
    handed_over: bool = False
    """A job that goes on by itself has the lease now, and will release it."""

    def end(self) -> None:
        """Releases the lease, unless it was handed over."""
        if self.lease is not None and not self.handed_over:
            self.lease.release()


@contextmanager
def hold(output: Output, lease_seconds: float, on_cluster: bool) -> Iterator[Hold]:
    """Holds the output, and leaves no empty folder behind.

    Raises:
        OutputBusyError: If a live run holds it.
    """
    folder, is_local = output.work(LOCKS), not storage.is_remote(output.folder)
    with ExitStack() as stack:
        if is_local:
            made_for_the_run = [folder, output.work()]
            if not os.path.exists(output.folder):
                made_for_the_run.append(output.folder)
            stack.callback(_remove_if_empty, *made_for_the_run)
            try:
                stack.enter_context(locked(storage.join(folder, "process"), wait=False))
            except (TimeoutError, FileNotFoundError):  # the latter as a holder removes the folder
                raise _busy(output) from None
        number, terms = _current(folder)
        if terms and terms.is_live():
            left = terms.expires - time.time()
            raise _busy(output, f" If that run is dead, its lease ends in {left:.0f} s.")
        held = Hold()
        if on_cluster or not is_local or number:
            held.lease = _take(output, number + 1, lease_seconds, on_cluster)
            stack.callback(held.end)
            stack.enter_context(held.lease.kept_alive())
        yield held


def _take(output: Output, number: int, seconds: float, on_cluster: bool) -> Lease:
    terms = _Terms(owner=uuid.uuid4().hex, expires=time.time() + seconds)
    if not on_cluster:
        terms = terms.model_copy(update={"host": _machine(), "process": os.getpid()})
    lease = Lease(output.work(LOCKS), number, terms, seconds)
    try:
        storage.create(_lease_path(lease.folder, number), terms.model_dump_json().encode())
        lease.check()
    except (FileExistsError, OutputBusyError):
        raise _busy(output) from None
    return lease


def _current(folder: str) -> tuple[int, _Terms | None]:
    number = max(_numbers(folder), default=0)
    if number == 0:
        return 0, None
    try:
        return number, _Terms.model_validate_json(storage.read(_lease_path(folder, number)))
    except (FileNotFoundError, pydantic.ValidationError):
        return number, None


def _numbers(folder: str) -> list[int]:
    names = [name.removeprefix("lease-") for name in storage.listing(folder)]
    return sorted(int(name) for name in names if name.isdigit())


def _lease_path(folder: str, number: int) -> str:
    return storage.join(folder, f"lease-{number}")


def _machine() -> str:
    """Names the space in which process numbers mean the same."""
    with suppress(OSError):
        return f"{socket.gethostname()}:{os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _busy(output: Output, more: str = "") -> OutputBusyError:
    return OutputBusyError(f"Another run is writing to {output.folder}. Wait for it to end.{more}")


def _remove_if_empty(*folders: str) -> None:
    with suppress(OSError):
        for folder in folders:
            os.rmdir(folder)
