"""The option that chooses how records are stored."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import model_validator

from genobeam.dataset.containers import CONTAINERS
from genobeam.errors import InputError
from genobeam.options.groups import STORAGE
from genobeam.options.job import JobOptions
from genobeam.options.kinds import AnyCase, flag, option

if TYPE_CHECKING:
    ContainerName = str
else:
    ContainerName = Literal[tuple(CONTAINERS)]


class FormatOptions(JobOptions):
    """For a command that also has `encoding`."""

    format: Annotated[ContainerName, AnyCase] = option(
        "tfrecord",
        (STORAGE, "NAME"),
        "Write TFRecord shards, or Zarr groups for baskerville's PyTorch code.",
    )

    @model_validator(mode="before")
    @classmethod
    def _settle_encoding(cls, values: dict[str, Any]) -> dict[str, Any]:
        return with_encoding(values)

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        given = [name for name in ("compression", "compression_level") if self.is_set(name)]
        if given and len(CONTAINERS[self.format].compressions) == 1:
            raise InputError(f"{flag(given[0])} has no effect with --format {self.format}.")
        return self


def with_encoding(values: dict[str, Any]) -> dict[str, Any]:
    """The options as given, with the encoding that their format calls for."""
    container = CONTAINERS.get(str(values.get("format")).strip().lower())
    if container is None or container.encoding is None:
        return values
    if str(values.get("encoding") or container.encoding).strip().lower() != container.encoding:
        raise InputError(
            f"--format {container.name} stores sequence in the {container.encoding} encoding. "
            "Leave --encoding out."
        )
    return values | {"encoding": container.encoding}
