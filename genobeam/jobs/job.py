"""A job: a command's options, with every input identified and recognised once.

Each command has a function `resolve`, which makes its job, and a function `plan`, which turns that
job into a `Plan`. Resolving is cheap, since it is all that a rerun does to find that its dataset is
up to date.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, TypeVar

from genobeam.dataset import versions
from genobeam.dataset.manifest import Identity, InputInfo
from genobeam.dataset.stored import StoredDataset
from genobeam.inputs.files import InputFile, identify
from genobeam.options.groups import JobOptions
from genobeam.options.kinds import Options

C = TypeVar("C", bound=JobOptions, covariant=True)


@dataclass(frozen=True, eq=False)
class Job(Generic[C]):
    """All that shapes a dataset. A command adds fields for what it recognised in its inputs."""

    config: C
    inputs: dict[str, InputFile]
    """Every file whose content bears on the dataset, by its role. The file that an option names
    has the option's name as its role."""
    decisions: dict[str, str] = field(default_factory=dict, kw_only=True)
    """What else shapes the records, under keys such as `tracks` and `model.weights`."""

    @cached_property
    def identity(self) -> Identity:
        """The job's fingerprint, and all that went into it."""
        inputs = {
            role: InputInfo(path=file.path, size=file.size, hash=file.digest)
            for role, file in self.inputs.items()
        }
        return Identity.of(self.config.command, self.config.resolved(), inputs, self.decisions)

    @property
    def named_inputs(self) -> dict[str, InputFile]:
        """The inputs that an option names itself, as against those that such a file lists."""
        return {
            name: self.inputs[name] for name in self.config.named("input") if name in self.inputs
        }

    @property
    def fingerprint(self) -> str:
        """The hash of the job, by which a finished dataset is known to be up to date."""
        return self.identity.fingerprint


def identify_inputs(config: Options, **instead: str | None) -> dict[str, InputFile]:
    """Identifies the file that each option names.

    Args:
        config: Any options.
        instead: For an option that does not simply name a file, the file that stands for it, or
            None if the caller identifies its files.
    """
    paths = {name: getattr(config, name) for name in config.named("input")} | instead
    encoding = getattr(config, "text_encoding", None)
    return {
        name: replace(identify(path), encoding=encoding)
        for name, path in paths.items()
        if path is not None
    }


def previous_version(config: JobOptions) -> StoredDataset | None:
    """Opens the latest of a series of versions. It shapes the plan, and not the fingerprint."""
    folder = versions.previous(config.out) if config.out else None
    return StoredDataset.open(folder) if folder else None
