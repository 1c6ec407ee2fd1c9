"""A row of the targets table, together with the file that it names."""

from typing import Any, NamedTuple

from genobeam.inputs.files import InputFile
from genobeam.storage import cache
from genobeam.tracks.transforms import TrackSpec

_LABELS: dict[str, Any] = dict.fromkeys(
    ["identifier", "description", "file", "strand_pair", "lone_strand"], True
)
_LABELS["reads"] = {"barcodes"}
"""The fields of a spec that have no effect on its track's values."""


class Track(NamedTuple):
    spec: TrackSpec
    file: InputFile

    @property
    def key(self) -> str:
        """The same for tracks whose bins are the same."""
        return cache.key(self.file.digest, self.spec.model_dump(exclude=_LABELS))

    @property
    def reading(self) -> tuple[object, ...]:
        """The same for tracks that can share an open file."""
        return self.file, self.spec.format, self.spec.w5_scale
