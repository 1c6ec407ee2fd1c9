"""The step that serializes windows, for a sink of the user's own."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.typehints import with_input_types, with_output_types

from genobeam.commands.write.elements import Features, check_alike, infer, refuse_loss, refuse_nulls
from genobeam.records import example
from genobeam.records.feature import Feature, conform, declare
from genobeam.records.schema import StoredFeature
from genobeam.transforms.shards import count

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
        outputs = records | beam.ParDo(_Serialize(self._features)).with_outputs(
            "types", main="data"
        )
        if records.is_bounded:  # an endless stream is checked worker by worker
            together = outputs.types | beam.WindowInto(beam.window.GlobalWindows())
            together | "CompareTypes" >> beam.CombineGlobally(_merge_types)
        return outputs.data


class _Serialize(beam.DoFn):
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
        count("examples")
        yield b"".join(example.serialize(values, features))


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
