"""Plans the tracks of a converted dataset: those that are kept, and those that are added."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from genobeam.commands.convert.config import ConvertConfig
from genobeam.commands.track_planner import TrackPlanner, with_clip_rule
from genobeam.core.notes import Notes
from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, some
from genobeam.options.kinds import flag
from genobeam.tracks.table import TargetsTable, in_order_of, read_targets, track_positions
from genobeam.tracks.transforms import DEFAULT_TRANSFORM, TrackSpec

_VALUE_OPTIONS = ("decimals", "interpolate", "bit_compatible", "unmappable_clip")


class ConvertedTracks:
    def __init__(self, config: ConvertConfig, dataset: StoredDataset, notes: Notes) -> None:
        self._config, self._dataset, self._notes = config, dataset, notes
        old = dataset.manifest
        if config.transform and old.transform and config.transform != old.transform:
            raise InputError(
                f"The dataset's tracks have the {old.transform} transform, and all tracks of a "
                "dataset share one. Leave --transform out."
            )
        self.settings = _settings(old)
        """What the first build said of bins and values, for tracks that are added later."""
        self.transform = config.transform or old.transform
        self.added = None
        if config.targets:
            self.transform = self.transform or self.settings.get("transform", DEFAULT_TRANSFORM)
            clip = self.settings.get("clip")
            self.added = TrackPlanner(config, str(self.transform), notes, clip)
            if dataset.schema.target_dtype == "float32":
                if config.target_dtype == "float16":
                    raise InputError(
                        "The dataset's targets are float32, and convert never rounds them. Leave "
                        "--target-dtype out, or build the dataset again with it."
                    )
                if not self.added.rules.saturates:
                    self.added.rules = self.added.rules.widened()
        elif not old.tracks:
            self.transform = None
        self.kept = [*range(len(old.tracks))]
        if config.tracks:
            self.kept = track_positions(old.tracks, config.tracks)

    def follow(self, previous: Sequence[TrackSpec]) -> None:
        """Puts the added tracks in the order of an earlier version's."""
        if self.added is not None:
            kept = in_order_of(previous, [self._dataset.manifest.tracks[at] for at in self.kept])
            self.added.follow([spec for at, spec in enumerate(previous) if at not in kept])

    def table(self) -> TargetsTable | None:
        table = self._kept_table() if self.kept else None
        if self.added is None:
            return table
        if table is None:
            self.settings |= _values_of(self._config.resolved(), bool(self._config.blacklist))
            self.settings["clip"] = self._config.clip
            return self.added.table
        self._warn_of_differences(self.added.table)
        return table.joined(self.added.table)

    def check_masks(self) -> None:
        """Refuses to add tracks that would keep the artefacts which the old ones lost."""
        config, quantile, lacking = self._config, self.settings.get("unmappable_clip", 1), []
        if self.settings.get("blacklist") and not config.blacklist:
            lacking.append("--blacklist BED")
        if quantile < 1 and not config.is_set("unmappable_clip"):
            lacking.append(f"--unmappable BED --unmappable-clip {quantile:g}")
        if lacking:
            raise InputError(
                "The dataset's tracks are masked, and the added ones would not be. Add "
                f"{' '.join(lacking)}, as in the first build."
            )

    def _kept_table(self) -> TargetsTable:
        old, path = self._dataset.manifest.tracks, self._dataset.path(layout.TARGETS)
        is_whole = self.kept == [*range(len(old))]
        original = self._dataset.side_file(layout.TARGETS)
        if not all(track.sum_stat for track in old):
            if is_whole and self.added is None and original is not None:
                return TargetsTable(tuple(old), (), original=original)
            raise InputError(
                f"Tracks cannot be chosen or added while {path} is missing or faulty. "
                "genobeam inspect says what is wrong with it."
            )
        table = replace(read_targets(path, Notes()), tracks=tuple(old))
        if self.transform and not self._dataset.manifest.transform:
            table = with_clip_rule(table, self.transform, self._config.clip, self._notes)
        if is_whole and self.added is None:
            return table
        if len(set(self.kept)) < len(self.kept):
            raise InputError("--tracks names one track twice.")
        if alone := [
            old[at].identifier for at in self.kept if old[at].strand_pair not in self.kept
        ]:
            self._notes.warn(
                f"--tracks leaves {some(alone)} without a strand pair, so the targets cannot be "
                "reverse-complemented. For that, keep both strands."
            )
        self._notes.tell(f"Keeping the tracks {some([old[at].identifier for at in self.kept])}.")
        return table.take(self.kept)

    def _warn_of_differences(self, added: TargetsTable) -> None:
        old, config = self._dataset.manifest, self._config
        if not (old.transform or config.transform):
            self._notes.warn(
                f"The added tracks have the {self.transform} transform, and the old ones' is "
                "not known, so the new dataset records none. --transform gives it for all tracks."
            )
            self.transform = None
        values = _values_of(config.resolved(), bool(config.blacklist))
        if other := [
            flag(n) for n, value in values.items() if self.settings.get(n, value) != value
        ]:
            self._notes.warn(
                f"The old tracks were made with another setting of {some(other)} than the added "
                "ones. To treat all alike, repeat the first build's flags."
            )
        names = {old.tracks[at].identifier for at in self.kept}
        if twice := [track.identifier for track in added.tracks if track.identifier in names]:
            self._notes.warn(f"The dataset already has tracks called {some(twice)}.")


def _settings(manifest: Manifest) -> dict[str, Any]:
    # The oldest datasets, which record no decisions, have only hard clips.
    had_hard_clips = manifest.decisions is None and manifest.transform is not None
    settings = {"clip": "hard"} if had_hard_clips else {}
    if manifest.command != "build":
        return settings | manifest.track_settings
    settings |= {
        n: manifest.options[n] for n in ("bin", "transform", "clip") if n in manifest.options
    }
    return settings | _values_of(manifest.options, "blacklist" in manifest.inputs)


def _values_of(options: dict[str, Any], has_blacklist: bool) -> dict[str, Any]:
    return {name: options[name] for name in _VALUE_OPTIONS} | {"blacklist": has_blacklist}
