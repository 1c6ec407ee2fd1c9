"""The Flink cluster of deploy/local_flink.py, started as a user starts it."""

import contextlib
import json
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
from cluster.servers import WORK

SCRIPT = Path(__file__).parents[2] / "deploy/local_flink.py"


@dataclass
class Flink:
    master: str
    pids: dict
    flags: list

    def get(self, path):
        with urllib.request.urlopen(f"http://{self.master}/{path}", timeout=60) as response:
            return json.load(response)


def script(command):
    words = [sys.executable, SCRIPT, command, "--work", WORK]
    return subprocess.run(words, capture_output=True, text=True)


@contextlib.contextmanager
def cluster():
    started = script("start")
    assert started.returncode == 0, started.stderr
    try:
        yield Flink(**json.loads((WORK / "flink.json").read_text()))
    finally:
        script("stop")


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
