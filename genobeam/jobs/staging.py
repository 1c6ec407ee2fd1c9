"""A plan, laid down in the output's work folder where every worker can reach it."""

import hashlib
import pickle
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import BinaryIO, Self

from genobeam import storage
from genobeam.arrays import Columns
from genobeam.dataset.containers import container_of
from genobeam.dataset.lock import Lease
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.output import Output
from genobeam.dataset.versions import Latest
from genobeam.errors import GenobeamError
from genobeam.inputs.files import InputFile
from genobeam.jobs.source import Shard, Source
from genobeam.version import __version__


@dataclass(frozen=True)
class Stored:
    """A pickled value in a file. Only the bytes that the planner wrote are ever unpickled."""

    path: str
    offset: int
    size: int
    sha256: str

    @classmethod
    def append(cls, value: object, file: BinaryIO, path: str) -> Self:
        """Writes a value at the end of a file that will be published at `path`."""
        data, offset = pickle.dumps(value, pickle.HIGHEST_PROTOCOL), file.tell()
        file.write(data)
        return cls(path, offset, len(data), hashlib.sha256(data).hexdigest())

    def load(self) -> object:
        """Reads the value, and checks that it is what was written."""
        try:
            data = storage.read(self.path, self.offset, self.size)
        except FileNotFoundError:
            raise GenobeamError(
                f"A worker cannot find {self.path}. All workers must reach the output at the "
                "same path, and nothing else may touch it during the run."
            ) from None
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise GenobeamError(
                f"{self.path} has changed during the run. Run the command again.", "run-again"
            )
        return pickle.loads(data)


@dataclass(frozen=True)
class StagedJob:
    """All that the Beam graph holds of a job, whatever its size."""

    job: Stored
    output: Output
    fingerprint: str
    lease: Lease | None = None
    latest: Latest | None = None
    """A pointer to move to this dataset once it is finished."""
    version: str = __version__
    bin_tasks: int = 0
    shards: int = 0
    needs_tensorflow: bool = False
    """Whether writing does, as well as validation."""
    told: tuple[str, ...] | None = None
    """Where no command watches the job, what was logged at its start. Its commit logs the rest."""

    def check_lease(self) -> None:
        """Raises an OutputBusyError if another run has taken over the output."""
        if self.lease is not None:
            self.lease.check()


@dataclass(frozen=True)
class StagedPlan:
    """A plan as the workers have it. Each shard's planned rows are loaded when they are needed."""

    output: Output
    manifest: Manifest
    source: Source
    inputs: list[InputFile]
    shards: list[Shard]
    rows: list[Stored]
    compression_level: int | None
    replacing: bool
    restated: dict[str, str] = field(default_factory=dict)
    """Where validation finds the container's own files, if they differ from the planned ones."""

    @cached_property
    def binned(self) -> Self:
        """The job once its tracks are binned, which settles the dtype of its targets."""
        manifest, source = self.source.settled(self.manifest)
        restated = {}
        if manifest.record_schema != self.manifest.record_schema:
            for name, content in container_of(manifest).side_files().items():
                restated[name] = self.output.work("jobs", "restated", name)
                self.output.put(restated[name], [content])
        return replace(self, manifest=manifest, source=source, restated=restated)

    def locate(self, name: str) -> str:
        """Returns where a file of the new dataset is until the commit."""
        if name in self.restated:
            return self.restated[name]
        if self.replacing or any(info.file == name for info in self.manifest.files):
            return self.output.waiting(name)
        return self.output.path(name)

    def shard_path(self, shard: Shard) -> str:
        """Returns where a shard's main file is until the commit."""
        return self.locate(shard.file)

    def shard_rows(self, index: int) -> Columns:
        """Reads the planned features of one shard."""
        rows = self.rows[index].load()
        assert isinstance(rows, dict)
        return rows


def rows_of(rows: Columns, shard: Shard) -> Columns:
    """Returns a shard's part of the planned features."""
    return {name: column[shard.first : shard.first + shard.count] for name, column in rows.items()}


def load(staged: StagedJob) -> StagedPlan:
    """Reads a staged plan, once in each process."""
    if staged.version != __version__:
        raise GenobeamError(
            f"The job was planned by genobeam {staged.version}, but a worker has {__version__}. "
            "Install the same version on both."
        )
    return _load(staged.job)


@lru_cache(maxsize=1)
def _load(stored: Stored) -> StagedPlan:
    job = stored.load()
    assert isinstance(job, StagedPlan)
    return job
