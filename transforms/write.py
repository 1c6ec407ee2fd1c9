"""The sinks: `WriteDataset` makes a finished dataset, and `ToExample` serves a sink of your own."""

import copy
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints import with_input_types, with_output_types

from genobeam import storage
from genobeam.dataset.output import Output
from genobeam.dataset.versions import root_of
from genobeam.errors import InputError
from genobeam.jobs import write
from genobeam.jobs.elements import (
    Features,
    Recorder,
    WindowMetadata,
    WriteConfig,
    check_alike,
    infer,
    refuse_loss,
    refuse_nulls,
)
from genobeam.jobs.parts import Part, PartWriter
from genobeam.jobs.staging import StagedJob, prepare_for_pipeline
from genobeam.options.groups import LeakageOptions
from genobeam.records import batches, serializing
from genobeam.records.batches import BATCH_BYTES
from genobeam.records.feature import Feature, check_names, conform, declare
from genobeam.records.schema import Record, StoredFeature
from genobeam.transforms import stages
from genobeam.transforms.batching import InBatches
from genobeam.transforms.stages import count
from genobeam.transforms.windows import metadata_of, planned_side_inputs

_RAW = StoredFeature.array("uint8")


@with_input_types(Mapping[str, Any])
@with_output_types(bytes)
class ToExample(beam.PTransform):
    """Serializes each dict as a `tf.train.Example`, ready for `beam.io.WriteToTFRecord`.

    Text becomes bytes; numbers and lists of them become int64 or float lists; a NumPy array,
    unless it is the `label`, becomes its raw bytes. The pipeline fails if one name has two types,
    as a label of `1` and one of `0.5` would. To settle that, declare it.

    Args:
        label: Beam's name for the step.
        features: A `genobeam.Feature` for each name whose type is not to be inferred.

    Example:
        >>> windows | ToExample(features={"label": genobeam.Feature("float32")})
    """

    def __init__(self, label: str | None = None, *, features: Mapping[str, Feature] = {}) -> None:
        super().__init__(label)
        self._features = dict(features)

    def expand(self, records: Any) -> Any:
        outputs = records | beam.ParDo(_Conform(self._features)).with_outputs("types", main="data")
        if records.is_bounded:  # an endless stream is checked worker by worker
            together = outputs.types | beam.WindowInto(beam.window.GlobalWindows())
            together | "CompareTypes" >> beam.CombineGlobally(_merge_types)
        return outputs.data | "Serialize" >> beam.ParDo(InBatches(_serialize, _bytes, BATCH_BYTES))


class _Conform(beam.DoFn):
    """Gives each record's values in their stored form, with how each is stored."""

    def __init__(self, features: dict[str, Feature]) -> None:
        super().__init__()
        self._features = features

    def start_bundle(self) -> None:
        self._seen: Features = {}

    def process(self, record: Any) -> Iterator[Any]:
        refuse_nulls(record)
        values = dict(record)
        features: Features = {}
        for name, value in record.items():
            if feature := self._features.get(name):
                size = len(value) if feature.per != "record" else None
                features |= declare({name: feature}, size, size)
                values[name] = conform(name, features[name], value, record)
            elif isinstance(value, bytes) or (isinstance(value, np.ndarray) and name != "label"):
                raw = value if isinstance(value, bytes) else value.tobytes()
                values[name], features[name] = np.frombuffer(raw, np.uint8), _RAW
            else:
                features[name] = infer(name, value)
                refuse_loss(name, value, record)
        types = {name: _type_of(feature, record[name]) for name, feature in features.items()}
        if not types.items() <= self._seen.items():
            self._seen = _merge_types([self._seen, types])
            yield beam.pvalue.TaggedOutput("types", types)
        yield values, features


def _bytes(conformed: tuple[Record, Features]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in conformed[0].values())


def _serialize(conformed: list[tuple[Record, Features]]) -> Iterator[bytes]:
    count("examples", len(conformed))
    for features, run in groupby(conformed, itemgetter(1)):
        yield from serializing.serialize_all(batches.of(map(itemgetter(0), run)), features)


def _type_of(feature: StoredFeature, value: object) -> StoredFeature:
    """A feature without its shape, which may differ between Examples."""
    if feature is _RAW and isinstance(value, np.ndarray):
        return feature.model_copy(update={"dtype": value.dtype.name})
    if feature is _RAW:
        return StoredFeature(type="bytes", dtype="string")
    return StoredFeature(type=feature.type, dtype=feature.dtype)


def _merge_types(all_types: Iterable[Features]) -> Features:
    merged: Features = {}
    for types in all_types:
        check_alike(merged | types, types | merged)
        merged |= types
    return merged


@with_input_types(Mapping[str, Any])
@with_output_types(str)
class WriteDataset(beam.PTransform):
    """Writes windows as a validated dataset, and gives its folder once it is finished.

    A window's `split` chooses its split, which is `train` if it has none. Text and single numbers
    are stored as they are. Any other value of your own must be declared in `features`. The
    encoding, the tracks and the genome are known from the earlier steps of the pipeline. So are
    the order, the classes and the near-copies of windows that come from `PlanWindows`.

    Args:
        out: The dataset's folder. Every worker must reach it by this path.
        features: A `genobeam.Feature` for each name. One with `make` is made where it is absent.
        options: `crop`, `bin`, `seed`, `overwrite`, `accept_changes`, and the options of
            `build` for leakage, near-copies, compression and shards. It writes TFRecords.

    Example:
        >>> windows | ReadWindows("genome.fa") | OneHotEncode() | WriteDataset("dataset")
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        features: Mapping[str, Feature] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._config = WriteConfig(out=out, **options)
        self._features = check_names(features or {})
        self._parts = Output(root_of(storage.absolute(out))).work("parts")

    def expand(self, windows: Any) -> Any:
        metadata = metadata_of(windows)
        config = _with_earlier_options(self._config, metadata)
        planned_features, selection = planned_side_inputs(windows)
        recorder = partial(Recorder, config, metadata, self._features)
        writer = _WriteParts(storage.join(self._parts, uuid.uuid4().hex), recorder)
        if not windows.windowing.is_default():
            windows |= "OneWindow" >> beam.WindowInto(GlobalWindows())
        planned = (
            windows
            | "WriteParts" >> beam.ParDo(writer, planned_features)  # a Part for many records
            | "GatherParts" >> beam.combiners.ToList()
            | "Plan" >> beam.Map(_plan, config, metadata, selection)  # one StagedJob
        )
        return stages.run_planned_job(planned) | "Tidy" >> beam.Map(_tidy, self._parts)


class _WriteParts(beam.DoFn):
    def __init__(self, folder: str, recorder: Callable[[Features], Recorder]) -> None:
        super().__init__()
        self._folder, self._recorder = folder, recorder

    def start_bundle(self) -> None:
        self._writer: PartWriter | None = None

    def process(self, window: Any, planned: Any) -> Iterator[Part]:
        self._writer = self._writer or PartWriter(self._folder, self._recorder(planned))
        self._writer.add(window)
        if self._writer.is_full:
            yield from self._writer.flush()

    def finish_bundle(self) -> Iterator[Part]:
        for part in self._writer.flush() if self._writer else ():
            yield GlobalWindows.windowed_value(part)


def _with_earlier_options(config: WriteConfig, metadata: WindowMetadata) -> WriteConfig:
    """Takes on the options that earlier transforms have settled, and refuses other values."""
    settled = {n: value for n in ("crop", "bin") if (value := getattr(metadata, n)) is not None}
    if metadata.plan:
        names = ("crop", "seed", *LeakageOptions.model_fields)
        settled |= {name: getattr(metadata.plan.config, name) for name in names}
    for name, earlier in settled.items():
        is_given = config.is_set(name) or (metadata.plan and name in config.model_fields_set)
        if is_given and getattr(config, name) != earlier:
            raise InputError(f"The windows already have {name}={earlier}. Leave {name} out.")
    return config.changed(**settled)


def _plan(
    waiting: list[Part], config: WriteConfig, metadata: WindowMetadata, planned: Any
) -> StagedJob:
    selection, notes = planned
    job = write.resolve(config, metadata, waiting, selection)
    return prepare_for_pipeline(job, write.plan, copy.deepcopy(notes))


def _tidy(dataset: str, folder: str) -> str:
    storage.remove_tree(folder)
    if not storage.is_remote(folder):
        with suppress(OSError):
            os.rmdir(storage.parent(folder))
    return dataset
