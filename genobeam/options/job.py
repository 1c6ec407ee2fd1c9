"""The options of every command that writes a dataset."""

from typing import Annotated, Any, Self

from pydantic import model_validator

from genobeam.core import limits
from genobeam.errors import InputError
from genobeam.options.groups import RUNNING, START, STORAGE
from genobeam.options.kinds import AnyCase, Options, Path, Whole, flag, option
from genobeam.records.compression import Compression


class JobOptions(Options):
    """What every command that writes a dataset takes."""

    out: Path | None = option(
        None, (START, "DIR"), "The dataset's folder. It may hold {date} and {fingerprint}.", "run"
    )
    compression: Annotated[Compression, AnyCase] = option(
        "zlib", (STORAGE, "KIND"), "How shards are compressed."
    )
    compression_level: Whole | None = option(
        None, (STORAGE, "N"), "zlib's level, 1 to 9, in place of the fast default.", ge=1, le=9
    )
    records_per_shard: Whole | None = option(
        None, (STORAGE, "N"), "By default, shards are sized by bytes.", ge=1, le=limits.WINDOWS
    )
    overwrite: bool = option(
        False, (RUNNING, ""), "Replace a dataset made from other inputs or options.", "run"
    )
    workers: Whole | None = option(
        None,
        (RUNNING, "N"),
        "By default, the cores that this process may use.",
        "run",
        ge=1,
        le=4096,
    )
    scratch: Path | None = option(
        None, (RUNNING, "DIR"), "Where binned tracks are kept; by default, in the cache.", "run"
    )
    shared_paths: bool = option(
        False, (RUNNING, ""), "Declare that a cluster's workers see the same local paths.", "run"
    )
    wait: bool = option(
        True, (RUNNING, ""), "Exit as soon as a cluster has accepted the job.", "run"
    )
    lease_seconds: Whole = option(
        900,
        (RUNNING, "N"),
        "How long a silent run keeps the output, on a cluster or an object store.",
        "run",
        ge=1,
        le=10**7,
    )

    def resolved(self) -> dict[str, Any]:
        """The options that shape the dataset."""
        return self.model_dump(mode="json", include=set(self.named("content")))

    def _need(self, needed: str, *names: str) -> None:
        for name in names:
            if self.is_set(name) and not self.is_set(needed):
                raise InputError(f"{flag(name)} has no effect without {flag(needed)}.")

    def _exclude(self, given: str, *names: str) -> None:
        for name in names:
            if self.is_set(name) and self.is_set(given):
                raise InputError(f"{flag(name)} does not go with {flag(given)}. Leave one out.")

    @model_validator(mode="after")
    def _check_compression(self) -> Self:
        if self.compression == "none" and self.compression_level is not None:
            raise InputError("--compression-level has no effect with --compression none.")
        return self
