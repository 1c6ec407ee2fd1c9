"""The sink that makes a finished dataset of a pipeline's windows."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints import with_input_types, with_output_types

from genobeam import storage
from genobeam.commands.unwatched import stage_unwatched
from genobeam.commands.write import parts
from genobeam.commands.write.config import Facts, WriteConfig
from genobeam.commands.write.elements import Recorder
from genobeam.commands.write.planner import WritePlanner
from genobeam.dataset.output import Output
from genobeam.dataset.versions import root_of
from genobeam.errors import InputError
from genobeam.jobs.job import Ticket
from genobeam.records.feature import Feature, check_names
from genobeam.transforms import shards
from genobeam.transforms.facts import facts_of


@with_input_types(Mapping[str, Any])
@with_output_types(str)
class WriteDataset(beam.PTransform):
    """Writes windows as a validated dataset, and gives its folder once it is finished.

    A window's `split` chooses its split, which is `train` if it has none. Text and single numbers
    are stored as they are. Any other value of your own must be declared in `features`. The
    encoding, the tracks and the genome are known from the earlier steps of the pipeline.

    Args:
        out: The dataset's folder. Every worker must reach it by this path.
        features: A `genobeam.Feature` for each name. One with `make` is made where it is absent.
        options: `crop`, `bin`, `seed`, `overwrite`, and the options of `build` for leakage,
            near-copies and storage.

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
        self._parts = Output(root_of(storage.absolute(out))).work(parts.FOLDER)

    def expand(self, windows: Any) -> Any:
        facts = facts_of(windows)
        config = _with_bins(self._config, facts)
        writer = parts.PartWriter(
            storage.join(self._parts, uuid.uuid4().hex), Recorder(config, facts, self._features)
        )
        staged = (
            windows
            | "OneWindow" >> beam.WindowInto(GlobalWindows())
            | "WriteParts" >> beam.ParDo(_WriteParts(writer))  # a Part for many records
            | "GatherParts" >> beam.combiners.ToList()
            | "Plan" >> beam.Map(_plan, config, facts)  # one Ticket
        )
        ticket = beam.pvalue.AsSingleton(staged)
        numbers = (
            windows.pipeline
            | "Lanes" >> beam.Create(range(shards.LANES), reshuffle=False)
            | "NumberShards" >> beam.FlatMap(_numbers, ticket)
            | beam.Reshuffle()
        )
        return shards.finish_shards(numbers, ticket) | "Tidy" >> beam.Map(_tidy, self._parts)


class _WriteParts(beam.DoFn):
    def __init__(self, writer: parts.PartWriter) -> None:
        super().__init__()
        self._writer = writer

    def process(self, window: Any) -> Iterator[parts.Part]:
        self._writer.add(window)
        if self._writer.is_full:
            yield from self._writer.flush()

    def finish_bundle(self) -> Iterator[parts.Part]:
        for part in self._writer.flush():
            yield GlobalWindows.windowed_value(part)


def _with_bins(config: WriteConfig, facts: Facts) -> WriteConfig:
    for name in ("crop", "bin"):
        if (earlier := getattr(facts, name)) is not None:
            if config.is_set(name) and getattr(config, name) != earlier:
                raise InputError(f"The windows already have {name}={earlier}. Leave {name} out.")
            config = config.changed(**{name: earlier})
    return config


def _plan(waiting: list[parts.Part], config: WriteConfig, facts: Facts) -> Ticket:
    return stage_unwatched(WritePlanner(config, facts, waiting))


def _tidy(dataset: str, folder: str) -> str:
    storage.remove_tree(folder)
    if not storage.is_remote(folder):
        with suppress(OSError):
            os.rmdir(storage.parent(folder))
    return dataset


def _numbers(lane: int, ticket: Ticket) -> Iterable[int]:
    return shards.in_lane(lane, ticket.shards)
