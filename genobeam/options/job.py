"""The options of every command that writes a dataset."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from genobeam.core import limits
from genobeam.errors import InputError, quote
from genobeam.options.groups import RUNNING, START, STORAGE
from genobeam.options.kinds import REPEATED, AnyCase, Options, Path, Whole, flag, option
from genobeam.records.compression import Compression

CLUSTER_LISTS = (
    "job_extra_directives",
    "job_directives_skip",
    "job_script_prologue",
    "worker_extra_args",
)
"""The keys of `cluster_option` that may be repeated."""


def pairs(value: object) -> list[Any]:
    """KEY=VALUE texts, from one, a list, or a mapping whose values may be lists."""
    if isinstance(value, Mapping):
        lists = {key: item if isinstance(item, list) else [item] for key, item in value.items()}
        value = [f"{key}={item}" for key, items in lists.items() for item in items]
    return list(value) if isinstance(value, list | tuple) else [value]


def key_of(pair: object) -> str:
    return str(pair).partition("=")[0].strip().replace("-", "_")


def _pair(text: str) -> str:
    if not re.fullmatch(r"[^=\n\r]+=[^\n\r]+", text):
        raise ValueError(f"{quote(text)} is not KEY=VALUE on one line")
    return text


Pairs = Annotated[tuple[Annotated[str, AfterValidator(_pair)], ...], BeforeValidator(pairs)]


class JobOptions(Options):
    """What every command that writes a dataset takes."""

    out: Path | None = option(
        None,
        (START, "DIR"),
        "The folder to write. Its name may contain {date} and {fingerprint}.",
        "run",
    )
    compression: Annotated[Compression, AnyCase] = option(
        "zlib", (STORAGE, "KIND"), "How shards are compressed."
    )
    compression_level: Whole | None = option(
        None,
        (STORAGE, "N"),
        "Compress with zlib at this level, from 1 to 9, instead of the fast default.",
        ge=1,
        le=9,
    )
    records_per_shard: Whole | None = option(
        None,
        (STORAGE, "N"),
        "How many records go in each shard file. By default, this is chosen from the size of a "
        "record.",
        ge=1,
        le=limits.WINDOWS,
    )
    overwrite: bool = option(
        False,
        (RUNNING, ""),
        "Replace a dataset that was made from other inputs or options, or by a function of your "
        "own, which may now give other values.",
        "run",
    )
    workers: Whole | None = option(
        None,
        (RUNNING, "N"),
        "How many tasks run at once. The default is the number of usable cores, or 32 on a "
        "cluster.",
        "run",
        ge=1,
        le=4096,
    )
    cluster: Annotated[Literal["slurm", "lsf", "sge", "pbs"], AnyCase] | None = option(
        None, (RUNNING, "KIND"), "Run the workers as jobs of this batch scheduler.", "run"
    )
    cluster_option: Pairs = option(
        (),
        (RUNNING, "KEY=VALUE"),
        "An option for the scheduler's jobs, such as queue=cpu or walltime=04:00:00. Repeat the "
        "flag to give several.",
        "run",
    )
    scratch: Path | None = option(
        None,
        (RUNNING, "DIR"),
        "The folder in which to keep tracks once they are binned, for this and later builds. The "
        "default is the cache, or on a cluster a temporary folder in the output.",
        "run",
    )
    shared_paths: bool = option(
        False,
        (RUNNING, ""),
        "Allow local paths on a cluster, because every worker sees the same files at the same "
        "paths.",
        "run",
    )
    wait: bool = option(
        True, (RUNNING, ""), "Exit as soon as a cluster has accepted the job.", "run"
    )
    lease_seconds: Whole = option(
        900,
        (RUNNING, "N"),
        "On a cluster or an object store, how many seconds a run may give no sign of life before "
        "another run can take over its output.",
        "run",
        ge=1,
        le=10**7,
    )

    @property
    def runs_users_code(self) -> bool:
        """Whether records come from a function, which may read what no fingerprint covers."""
        return False

    def resolved(self) -> dict[str, Any]:
        """The options that shape the dataset."""
        return self.model_dump(mode="json", include=set(self.named("content")))

    def arguments(self) -> list[str]:
        """Gives the words of a command that makes the same dataset, but for its `--out`."""
        names = [*self.named("input"), *self.named("content")]
        values, words = self.model_dump(mode="json", include=set(names)), [self.command]
        for name in filter(self.is_set, names):
            value, metavar = values[name], self.about(name).metavar
            if name == "source":
                words.insert(1, value)
            elif isinstance(value, bool):
                words.append(flag(name if value else f"no_{name}"))
            else:
                texts = list(map(str, value if isinstance(value, list) else [value]))
                if metavar not in REPEATED:
                    texts = [("/" if metavar == "F/R" else ",").join(texts)]
                for text in texts:
                    words += [f"{flag(name)}={text}"] if text[:1] == "-" else [flag(name), text]
        return words

    def _need(self, needed: str, *names: str) -> None:
        for name in names:
            if self.is_set(name) and not self.is_set(needed):
                raise InputError(f"{flag(name)} has no effect without {flag(needed)}.")

    def _exclude(self, given: str, *names: str) -> None:
        for name in names:
            if self.is_set(name) and self.is_set(given):
                raise InputError(f"{flag(name)} does not go with {flag(given)}. Leave one out.")

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        self._need("cluster", "cluster_option")
        keys = list(map(key_of, self.cluster_option))
        for key in keys:
            if keys.count(key) > 1 and key not in CLUSTER_LISTS:
                raise InputError(f"--cluster-option {key} is given twice, and takes one value.")
        return self

    @model_validator(mode="after")
    def _check_compression(self) -> Self:
        if self.compression == "none" and self.compression_level is not None:
            raise InputError("--compression-level has no effect with --compression none.")
        return self
