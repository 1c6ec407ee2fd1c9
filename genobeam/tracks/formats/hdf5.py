"""HDF5 tracks, as Basenji's w5 files are: one array of bases for each contig."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from genobeam import storage
from genobeam.arrays import Array
from genobeam.errors import InputError, quote
from genobeam.inputs.contigs import Contigs
from genobeam.tracks.formats.base import Match, TrackFile, cached_header, match_lengths
from genobeam.tracks.spec import Track


class Hdf5(TrackFile):
    """An HDF5 file with an array of bases for each contig."""

    suffix = r"\.(w5|h5|hdf5|wdf5)"
    other_names = ("w5", "h5", "wdf5")
    magic = b"\x89HDF"

    def __init__(self, track: Track, contigs: Contigs, stack: ExitStack) -> None:
        self._file = stack.enter_context(_opened(track.file.path))
        self._scale = track.spec.w5_scale
        self._current: tuple[int, Any] = (-1, None)
        self.match, self.upstream_reads_float16 = cached_header(
            track.file, contigs, "hdf5", lambda: self._list_arrays(track.file.path, contigs)
        )

    @staticmethod
    def settings(path: str) -> dict[str, object]:
        with _opened(path) as file:
            stated = np.ravel(file.attrs.get("w5_scale", 1))
        if len(stated) != 1 or stated.dtype.kind not in "iuf" or not 0 < stated[0] < np.inf:
            shown = quote(", ".join(map(str, stated[:5])))
            raise InputError(f"{path}: its attribute w5_scale, {shown}, is not a positive number.")
        return {"w5_scale": float(stated[0])}

    @staticmethod
    def own_lengths(track: Track) -> dict[str, int]:
        with _opened(track.file.path) as file:
            return {name: len(array) for name, array in _arrays(file)}

    def bases(self, contig: int, start: int, end: int) -> Array:
        values, found = np.zeros(end - start), self._array(contig)[start:end]
        values[: len(found)] = found
        if self._scale != 1:
            values /= self._scale
        return values

    def plain_bases(self, contig: int, start: int, end: int) -> Array:
        found = self._array(contig)[start:end].astype(np.float64) / self._scale
        return np.concatenate([found, np.zeros(end - start - len(found))])

    def _array(self, contig: int) -> Any:
        if self._current[0] != contig:  # an open array keeps its last chunks unpacked
            self._current = contig, self._file[self.match.name(contig)]
        return self._current[1]

    def _list_arrays(self, path: str, contigs: Contigs) -> tuple[Match, bool]:
        """Returns the match of the arrays' names and lengths, and whether all are float16."""
        lengths, all_float16 = {}, True
        for name, array in _arrays(self._file):
            lengths[name] = len(array)
            all_float16 &= array.dtype == np.float16
        if not lengths:
            raise InputError(f"{path} should hold one 1-D array of numbers for each contig.")
        return match_lengths(path, lengths, contigs), all_float16


def _arrays(file: Any) -> Iterator[tuple[str, Any]]:
    import h5py

    for name, item in file.items():
        if isinstance(item, h5py.Dataset) and item.ndim == 1 and item.dtype.kind in "biuf":
            yield name, item


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    import h5py

    with storage.open_read(path) as handle, h5py.File(handle, "r") as file:
        yield file
