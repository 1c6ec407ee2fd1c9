"""What the cluster tests share: a folder in a store, and commands in processes of their own."""

import contextlib
import gzip
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import fsspec
from cluster.relay import Relay
from helpers import COMMAND, fasta_text, random_bases, write_bigwig

SHARD_UPLOAD = r"^(PUT|POST) .*/tfrecords/"


@dataclass
class Place:
    """An empty folder of a bucket, reached without genobeam's code, and a small job there."""

    url: str
    inputs: str
    relay: Relay

    @property
    def out(self):
        return f"{self.url}/out"

    @property
    def fs(self):
        return fsspec.filesystem(self.url.partition(":")[0], use_listings_cache=False)

    def build(self, *more, out=None):
        return ["build", f"{self.inputs}/job.yaml", "--out", out or self.out, *more]

    def names(self, folder=None):
        folder = folder or self.out
        prefix = folder.partition("://")[2] + "/"
        return sorted(name.removeprefix(prefix) for name in self.fs.find(folder))

    def files(self, folder=None):
        """Returns each file's content, without the inputs' paths that two of them name."""
        folder = folder or self.out
        files = {name: self.fs.cat_file(f"{folder}/{name}") for name in self.names(folder)}
        if "manifest.json" in files:
            files["manifest.json"] = None
        if "report.html" in files:  # its command gives a URL whole, and a local path relative
            files["report.html"] = files["report.html"].replace(f"{self.inputs}/".encode(), b"")
        return files

    def receipts(self):
        return self.names(f"{self.out}/.genobeam/receipts")


def local_files(folder):
    return {
        str(path.relative_to(folder)): None if path.name == "manifest.json" else path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def example_job(name, blanks, place, folder):
    """Puts a job from configs/ in a store with its blanks filled in, beside the inputs it names."""
    text = (Path(__file__).parents[2] / "configs" / name).read_text()
    for blank, value in blanks.items():
        text = text.replace(blank, value)
    lengths = {f"chr{n}": 200_000 for n in (1, 2, 3)}
    genome = fasta_text({name: random_bases(size, name) for name, size in lengths.items()})
    write_bigwig(folder / "a.bw", lengths, [(name, 90_000, 99_000, 2) for name in lengths])
    files = {
        name: text.encode(),
        "genome.fa.gz": gzip.compress(genome.encode()),
        "a.bw": (folder / "a.bw").read_bytes(),
        "targets.txt": b"\tfile\tsum_stat\n0\ta.bw\tsum\n",
    }
    for file, content in files.items():
        place.fs.pipe_file(f"{place.url}/{file}", content)
    return f"{place.url}/{name}"


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


@contextlib.contextmanager
def started(words):
    with subprocess.Popen(
        [*COMMAND, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def running(process):
    """True; or fails with what the process said."""
    assert process.poll() is None, process.communicate()
    return True
