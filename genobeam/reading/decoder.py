"""Turns stored records into a batch for a model: decoded, cropped and augmented."""

from collections.abc import Mapping, Sequence

import numpy as np

from genobeam.core.arrays import Array, Columns, Ints
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError
from genobeam.reading.buffers import Buffers
from genobeam.reading.options import ReadOptions
from genobeam.records.schema import Record, widen
from genobeam.tracks.table import track_positions
from genobeam.tracks.transforms import TrackSpec
from genobeam.windows.order import salted_hash

Spec = tuple[str, tuple[int | None, ...]]
"""A feature's dtype and shape, as a reader gives it."""

_COORDINATES: dict[str, Spec] = {
    "chrom": ("string", ()),
    "start": ("int64", ()),
    "end": ("int64", ()),
    "strand": ("string", ()),
}


class Decoder:
    def __init__(self, dataset: StoredDataset, options: ReadOptions) -> None:
        self._schema, self._options = dataset.schema, options
        tracks = dataset.manifest.tracks
        self._columns, self._opposite_columns = None, [track.strand_pair for track in tracks]
        if options.tracks is not None:
            self._columns = track_positions(tracks, options.tracks)
            self._opposite_columns = [tracks[at].strand_pair for at in self._columns]
        self._length = options.length or self._schema.length
        self._bins = self._bin_range()
        self._check(tracks)
        self.specs = self._specs()
        if dataset.is_basenji and dataset.coordinates:
            self.specs |= _COORDINATES

    def batch(
        self, records: Sequence[Record], numbers: Ints, epoch: int, buffers: Mapping[str, Buffers]
    ) -> Columns:
        shifts, flips = self._draws(numbers, epoch)
        sizes = np.array([self._schema.length or record.get("length", 0) for record in records])
        firsts = self._crop_starts(records) + shifts
        batch: Columns = {}
        for name, (dtype, shape) in self.specs.items():
            if name in self._schema.sequences:
                longest = self._length or int(sizes.max())
                batch[name] = buffers[name].empty((len(records), longest, 4), dtype)
                for out, record, *place in zip(
                    batch[name], records, sizes.tolist(), firsts.tolist(), flips, strict=True
                ):
                    self._place_bases(record[name], out, *place)
            elif name in ("target", "umap"):
                batch[name] = buffers[name].empty((len(records), *filter(None, shape)), dtype)
                for out, record, flip in zip(batch[name], records, flips, strict=True):
                    self._place_bins(record[name], out, flip)
            else:
                values = [record[name] for record in records]
                batch[name] = np.array(values, object if dtype == "string" else dtype)
        if "start" in batch and (self._options.length or shifts.any() or flips.any()):
            self._move_coordinates(batch, firsts, flips)
        return batch

    def _draws(self, numbers: Ints, epoch: int) -> tuple[Ints, Array]:
        """Each record's shift and flip. They depend on the record, not on who reads it."""
        options = self._options
        shifts = np.zeros(len(numbers), np.int64)
        flips = np.full(len(numbers), options.reverse_complement == "always")
        if options.shift or options.reverse_complement is True:
            draws = (salted_hash(f"{options.seed}:{epoch}", numbers) >> np.uint64(1)).astype(
                np.int64
            )
            shifts = (draws >> 1) % (2 * options.shift + 1) - options.shift
            flips |= (draws & 1).astype(bool) & bool(options.reverse_complement)
        return shifts, flips

    def _crop_starts(self, records: Sequence[Record]) -> Ints:
        """Where the centre crop starts: at the bases that a build of that length would store."""
        size, length = self._schema.length, self._options.length
        if not (size and length):
            return np.zeros(len(records), np.int64)
        left = size // 2 - length // 2
        minus = [record.get("strand") == "-" for record in records]
        return np.where(minus, size - length - left, left)

    def _place_bases(self, stored: Array, out: Array, size: int, first: int, flip: bool) -> None:
        """Fills `out` from base `first` of the `size` stored, with zeros where there is none."""
        codec, length = self._schema.codec, self._length or size
        out[length:] = 0
        if length == size and not first and not flip:
            codec.decode_into(stored, out[:length])
            return
        low, high = (min(max(edge, 0), length) for edge in (-first, size - first))
        window = out[:length][::-1, ::-1] if flip else out[:length]
        window[:low] = window[high:] = 0
        window[low:high] = codec.decode(stored, size)[first + low : first + high]

    def _place_bins(self, stored: Array, out: Array, flip: bool) -> None:
        values = stored[self._bins][::-1] if flip else stored[self._bins]
        if values.ndim == 1:
            out[:] = values
            return
        if (columns := self._opposite_columns if flip else self._columns) is not None:
            values = values.take(columns, axis=1)
        widen(values, out)

    def _move_coordinates(self, batch: Columns, firsts: Ints, flips: Array) -> None:
        length, minus = self._length or batch["end"] - batch["start"], batch["strand"] == "-"
        batch["start"] = np.where(minus, batch["end"] - firsts - length, batch["start"] + firsts)
        batch["end"] = batch["start"] + length
        batch["strand"] = np.where(minus ^ flips, "-", "+").astype(object)

    def _bin_range(self) -> slice:
        """The central bins: those asked for, or else all that the cropped sequence still covers."""
        schema, asked = self._schema, self._options.bins
        binned = [schema.features[n] for n in ("target", "umap") if n in schema.features]
        if not binned or schema.bin is None or self._length is None:
            if asked:
                raise InputError("bins needs a dataset with targets.")
            return slice(None)
        stored = binned[0].shape[0] or 0
        most = min(stored, self._length // schema.bin)
        most = max(most - (stored - most) % 2, 0)
        bins = asked or most
        if not 0 < bins <= most or (stored - bins) % 2:
            raise InputError(
                f"{bins} bins cannot be centred. The dataset has {stored:,} of {schema.bin} bp, "
                f"{most:,} fit the sequence, and as many must go from each side."
            )
        return slice((stored - bins) // 2, (stored + bins) // 2)

    def _check(self, tracks: list[TrackSpec]) -> None:
        schema, options = self._schema, self._options
        changes_sequence = options.length or options.shift or options.reverse_complement
        if changes_sequence and not schema.sequences:
            raise InputError(
                "Stored predictions cannot be cropped, shifted or reverse-complemented."
            )
        if options.length and schema.length is None:
            raise InputError("length does not apply to variable-length records.")
        if options.length and schema.length and options.length > schema.length:
            raise InputError(
                f"length {options.length:,} is more than the {schema.length:,} bases stored. "
                "genobeam convert --length widens a dataset."
            )
        if options.bucket and schema.length is not None:
            raise InputError("bucket applies to variable-length records only.")
        if options.reverse_complement and any(not track.sum_stat for track in tracks):
            raise InputError("reverse_complement needs a sound targets.txt, for the strand pairs.")

    def _specs(self) -> dict[str, Spec]:
        specs: dict[str, Spec] = {}
        for name, feature in self._schema.features.items():
            dtype, shape = feature.dtype.replace("float16", "float32"), feature.shape
            if name in self._schema.sequences:
                dtype, shape = "float32", (self._length, 4)
            elif name in ("target", "umap"):
                bins = len(range(shape[0] or 0)[self._bins])
                shape = (bins, len(self._opposite_columns))[: len(shape)]
            specs[name] = (dtype, shape)
        return specs
