"""Real genobeam processes, held at a chosen step from outside the product."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

PATIENCE = 180
RESUME = "Run the same command again to resume."

# Gates; see site/sitecustomize.py.
PLAN = ("open", r"genome\.index w", 1)
BIN = ("os.rename", r"\.f16$", 2)
WRITE = ("os.rename", r"\.tfr(\.next)?$", 3)
VALIDATE = ("open", r"\.tfr r$", 1)
SWAP = ("os.rename", r"/statistics\.json$", 1)
TENSORFLOW = ("import", r"^tensorflow$", 1)
"""Saves the seconds that the import takes, in a run that ends before validation."""


def tree(folder):
    """Every file below a folder, with its content."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def stamps(folder):
    """What any write, rename or removal below a folder would change."""
    found = {path: path.stat() for path in (folder, *folder.rglob("*"))}
    return {path: (stat.st_ino, stat.st_ctime_ns) for path, stat in found.items()}


def looks_finished(folder):
    return (folder / "manifest.json").exists() or (folder / "statistics.json").exists()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return found


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Run:
    """A command in a process group of its own."""

    def __init__(self, folder, command, env=(), stderr=None, **gates):
        self.folder, self._seen = folder, set()
        folder.mkdir()
        path = [str(Path(__file__).parent / "site"), *filter(None, [os.getenv("PYTHONPATH")])]
        hooks = {
            "PYTHONPATH": os.pathsep.join(path),
            "FAULT_GATES": json.dumps([str(folder), gates]),
        }
        with open(folder / "out", "w") as out, open(folder / "err", "w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=stderr or err,
                env=os.environ | hooks | dict(env),
                start_new_session=True,
            )
        self._top = psutil.Process(self.process.pid)

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def err(self):
        return (self.folder / "err").read_text()

    @property
    def message(self):
        """Standard error, from where progress ends."""
        return "".join(line for line in self.err.splitlines(True) if "% (" not in line)

    def logged(self, event):
        """(process, text) of each such event."""
        lines = map(json.loads, (self.folder / "log").read_text().splitlines())
        return [(pid, text) for pid, kind, text in lines if kind == event]

    def family(self):
        """The live processes among the command and all that it was ever seen to start."""
        with suppress(psutil.NoSuchProcess):
            self._seen |= {self._top, *self._top.children(recursive=True)}
        return list(filter(is_running, self._seen))

    def reach(self, gate, count=1):
        """Waits until so many processes stand at a gate, and returns their ids."""

        def arrived():
            pids = [int(path.suffix[1:]) for path in self.folder.glob(f"{gate}.*")]
            assert self.process.poll() is None, self.err
            return pids if len(pids) >= count else None

        pids = wait_for(arrived)
        self.family()
        return pids

    def open(self, gate):
        (self.folder / f"{gate}-open").touch()

    def signal_all(self, number):
        os.killpg(self.process.pid, number)

    def wait(self):
        return self.process.wait(PATIENCE)

    def kill(self):
        """SIGKILL for the whole job at one instant."""
        if self.family():
            with suppress(ProcessLookupError):
                self.signal_all(signal.SIGKILL)
        self.process.wait()
        wait_for(lambda: not self.family())
