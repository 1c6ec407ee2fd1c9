"""What a reader's options keep of a dataset's records, and the shapes that they then have."""

from typing import NamedTuple

from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, quote, some, suggest
from genobeam.reading.options import CODE_TYPES, RecordOptions
from genobeam.records.schema import StoredFeature
from genobeam.tracks.strands import check_reversible
from genobeam.tracks.table import track_positions

_TEXT = StoredFeature(type="bytes", dtype="string")
_NUMBER = StoredFeature(type="int64", dtype="int64")
COORDINATES = {"chrom": _TEXT, "start": _NUMBER, "end": _NUMBER, "strand": _TEXT}


class Spec(NamedTuple):
    """A feature as a reader gives it. None stands for a size that differs between batches."""

    dtype: str
    shape: tuple[int | None, ...]


class View:
    """Raises an InputError if the options do not suit the dataset.

    Attributes:
        stored: Every feature of a parsed record.
        specs: The features to give.
        length: The bases to give; None where each record has its own number.
        cut_bins: How many bins go from each side.
        step: The base pairs of one step of jitter.
        steps: The most steps of jitter, either way.
    """

    def __init__(self, dataset: StoredDataset, options: RecordOptions) -> None:
        self._schema, self._options = dataset.schema, options
        self._tracks = dataset.manifest.tracks
        self._chosen = None
        if options.tracks is not None:
            self._chosen = track_positions(self._tracks, options.tracks)
        self.stored = dict(self._schema.features)
        if dataset.is_basenji and dataset.coordinates:
            self.stored |= COORDINATES
        self._has_bases = any(feature.per == "base" for feature in self.stored.values())
        bins = [feature.shape[0] for feature in self.stored.values() if feature.per == "bin"]
        self._stored_bins = min(filter(None, bins), default=0)
        self.length = options.length or self._schema.length
        self._check(bool(bins))
        self.cut_bins = self._cut_bins()
        self.step = (self._schema.bin or 1) if bins else 1
        self.steps = options.jitter // self.step
        if options.jitter:
            self._check_jitter()
        self.specs = {name: self._spec(self.stored[name]) for name in self._names()}
        if options.reverse_complement and self._schema.target in self.specs:
            check_reversible(self._tracks, "reverse_complement", self._chosen)

    def channels(self, feature: StoredFeature, flip: bool) -> list[int] | None:
        """The stored channels to give, in order. None stands for all, as they are stored."""
        if feature.channels == "tracks" and flip:
            chosen = self._chosen or range(len(self._tracks))
            return [self._tracks[at].strand_pair for at in chosen]
        if feature.channels == "tracks":
            return self._chosen
        if feature.channels == "bases" and flip:
            return [3, 2, 1, 0]
        if feature.channels == "strands" and flip:
            return [at ^ 1 for at in range(feature.shape[-1] or 0)]
        return None

    def is_transposed(self, feature: StoredFeature) -> bool:
        """Whether the axis of bases or bins comes last."""
        return self._options.channels_first and feature.per != "record"

    def _names(self) -> list[str]:
        names = list(self.stored if self._options.features is None else self._options.features)
        if not names:
            raise InputError("The choice of features is empty.")
        if unknown := [str(name) for name in names if name not in self.stored]:
            raise InputError(
                f"There is no feature {quote(unknown[0])}.{suggest(unknown[0], self.stored)} "
                f"The dataset has {some(list(self.stored), 12)}."
            )
        return names

    def _spec(self, feature: StoredFeature) -> Spec:
        dtype, shape = feature.dtype.replace("float16", "float32"), list(feature.shape)
        if feature.role == "sequence":
            dtype = self._options.dtype
            shape = [None] if dtype in CODE_TYPES else [None, 4]
        if feature.per == "base":
            shape[0] = self.length
        if feature.per == "bin" and shape[0] is not None:
            shape[0] -= 2 * self.cut_bins
        if feature.channels == "tracks" and self._chosen:
            shape[-1] = len(self._chosen)
        if self.is_transposed(feature):
            shape.append(shape.pop(0))
        return Spec(dtype, tuple(shape))

    def _cut_bins(self) -> int:
        """Keeps the bins asked for, or else all that the cropped sequence still covers."""
        stored, width, asked = self._stored_bins, self._schema.bin, self._options.bins
        if not stored or width is None or self.length is None:
            if asked:
                raise InputError("bins needs a dataset with targets.")
            return 0
        most = min(stored, self.length // width)
        most = max(most - (stored - most) % 2, 0)
        bins = asked or most
        if not 0 < bins <= most or (stored - bins) % 2:
            raise InputError(
                f"{bins} bins cannot be centred. The dataset has {stored:,} of {width} bp, "
                f"{most:,} fit the sequence, and as many must go from each side."
            )
        return (stored - bins) // 2

    def _check(self, has_bins: bool) -> None:
        schema, options = self._schema, self._options
        moves_bases = options.length or options.shift or options.jitter
        if (moves_bases or options.reverse_complement) and not (self._has_bases or has_bins):
            raise InputError(
                "These records, like stored predictions, have nothing for each base or bin. "
                "They cannot be cropped, shifted or reverse-complemented."
            )
        if options.shift and not self._has_bases:
            raise InputError("shift needs a dataset with a sequence or another per-base feature.")
        if schema.length is None and (options.length or options.jitter):
            name = "length" if options.length else "jitter"
            raise InputError(f"{name} does not apply to variable-length records.")
        if options.length and schema.length and options.length > schema.length:
            raise InputError(
                f"length {options.length:,} is more than the {schema.length:,} bases stored. "
                "genobeam convert --length widens a dataset."
            )
        if options.reverse_complement and any(not track.sum_stat for track in self._tracks):
            raise InputError("reverse_complement needs a valid targets.txt, for the strand pairs.")

    def _check_jitter(self) -> None:
        jitter, length, reach = self._options.jitter, self.length or 0, self.steps * self.step
        if not self.steps:
            raise InputError(
                f"jitter={jitter} is less than one bin. Give it in base pairs, from {self.step}."
            )
        margin = ((self._schema.length or 0) - length) // 2
        build, read = f"--length {length + 2 * reach}", f"length={length}"
        if self._stored_bins:
            margin = min(margin, self.cut_bins * self.step)
            bins = self._stored_bins - 2 * self.cut_bins
            build += f" --crop {(length - bins * self.step) // 2}"
            read += f", bins={bins}"
        if margin < reach:
            raise InputError(
                f"jitter={jitter} needs {reach:,} bp to spare on each side, but length and bins "
                f"leave {margin:,}. Ask for fewer, or build with {build} and read with {read}."
            )
