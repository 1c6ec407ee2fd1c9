"""The step that adds binned tracks to windows."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.typehints import with_input_types, with_output_types

from genobeam.commands.build.config import BuildConfig
from genobeam.commands.track_planner import TrackPlanner, make_grid
from genobeam.commands.write.targets import WindowBinner
from genobeam.core.notes import Notes
from genobeam.errors import InputError, quote, some
from genobeam.inputs import genome
from genobeam.inputs.files import identify
from genobeam.records.feature import place_of
from genobeam.records.schema import StoredFeature
from genobeam.transforms.facts import Informative, Window, facts_of
from genobeam.transforms.shards import count

_OPTIONS = (
    "fasta",
    "aliases",
    "text_encoding",
    "transform",
    "clip",
    "count",
    "cut_shift",
    "min_mapq",
    "target_dtype",
    "decimals",
    "interpolate",
    "bit_compatible",
    "blacklist",
    "unmappable",
    "unmappable_clip",
)
_Path = str | os.PathLike[str]
_BATCH_WINDOWS = 64


@with_input_types(Mapping[str, Any])
@with_output_types(Window)
class AddTargets(Informative):
    """Adds `target`, the (bins, tracks) that `genobeam build` would store.

    It is float16, or float32 in a window that float16 cannot hold. `WriteDataset` then makes the
    whole dataset float32. For `ToExample`, which needs one type, give `target_dtype`.

    Args:
        targets: A targets table, a folder of tracks, a pattern, or one or several tracks.
        bin: Bin width in base pairs.
        crop: The unlabelled bases at each end of a window.
        options: Those of `build` that bear on values, such as `transform` and `blacklist`. `fasta`
            is needed only where no `ReadWindows` comes earlier in the pipeline.

    Example:
        >>> windows | ReadWindows("genome.fa") | AddTargets("targets.txt", bin=32, crop=64)
    """

    def __init__(
        self, targets: _Path | Sequence[_Path], bin: int = 128, crop: int = 0, **options: Any
    ) -> None:
        super().__init__()
        if unknown := sorted(options.keys() - _OPTIONS):
            raise InputError(f"AddTargets takes {some(_OPTIONS, 20)}, not {quote(unknown[0])}.")
        self._options: dict[str, Any] = {"targets": targets, "bin": bin, "crop": crop} | options

    def expand(self, windows: Any) -> Any:
        if _has_targets(windows):
            raise InputError(
                "A second AddTargets would discard the tracks of the first. Give all the tracks "
                "to one AddTargets, as a list or in one table."
            )
        config, notes = self._config(windows), Notes()
        aliases = identify(config.aliases) if config.aliases else None
        contigs = genome.open_genome(identify(config.fasta), notes, aliases).contigs
        tracks = TrackPlanner(config, config.transform, notes)
        tracks.check(has_minus_rows=False)
        grid = make_grid(config, contigs, 1, config.bin, notes)
        notes.log()
        self.facts = {
            "crop": config.crop,
            "bin": config.bin,
            "tracks": list(tracks.table.tracks),
            "transform": config.transform,
            "targets_text": tracks.table.text(),
            "inputs": tracks.inputs(),
            "features": facts_of(windows).features
            | {"target": StoredFeature.of_tracks(1, len(tracks.tracks), tracks.rules.dtype)},
        }
        binner = WindowBinner(grid, tracks.rules, tracks.tracks, config.crop)
        batches = windows | beam.BatchElements(_BATCH_WINDOWS, _BATCH_WINDOWS)
        return batches | "Bin" >> beam.FlatMap(_add, binner)

    def _config(self, windows: Any) -> BuildConfig:
        """The options of a build with one bin, which are checked as any build's are."""
        earlier = facts_of(windows)
        files = {"fasta": earlier.fasta, "aliases": earlier.aliases}
        options = {name: file.path for name, file in files.items() if file} | self._options
        if "fasta" not in options:
            raise InputError("AddTargets needs ReadWindows before it, or fasta=.")
        return BuildConfig(**options, length=2 * options["crop"] + options["bin"])


def _has_targets(windows: Any) -> bool:
    """Whether they come from `AddTargets`, with no step of the user's to rename its `target`."""
    step = windows.producer
    while step is not None and not isinstance(step.transform, Informative):
        step = step.parent
    if step is None:
        return False
    return isinstance(step.transform, AddTargets) or any(map(_has_targets, step.inputs))


def _add(windows: list[Any], binner: WindowBinner) -> Iterator[Window]:
    if taken := [window for window in windows if "target" in window]:
        raise InputError(
            f"AddTargets would discard the target that {place_of(taken[0])} already has. Rename "
            "or remove that first."
        )
    count("windows_binned", len(windows))
    for window, target in zip(windows, binner.targets(windows), strict=True):
        yield {**window, "target": target}
