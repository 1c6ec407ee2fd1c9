"""A whole job, as one transform."""

import os
from typing import Any

import apache_beam as beam
from apache_beam.typehints import with_input_types, with_output_types

from genobeam.commands.build.config import BuildConfig
from genobeam.commands.build.planner import BuildPlanner
from genobeam.commands.unwatched import stage_unwatched
from genobeam.core.notes import Notes
from genobeam.jobs.job import Ticket
from genobeam.options.configure import configured
from genobeam.transforms.shards import run_job


@with_input_types(beam.pvalue.PBegin)
@with_output_types(str)
class BuildDataset(beam.PTransform):
    """Builds a dataset as `genobeam build` does, and gives its folder once it is finished.

    The inputs are checked, and the job is planned, when the transform is applied. No record
    crosses a shuffle. Every worker must reach the inputs and the output by the same paths.

    Args:
        config: A `genobeam.BuildConfig`, or the path of a YAML job file.
        options: Named as the flags are, with underscores. They override `config`.

    Example:
        >>> pipeline | BuildDataset(genobeam.BuildConfig(fasta="genome.fa", out="dataset"))
    """

    def __init__(
        self, config: BuildConfig | Ticket | str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        super().__init__()
        self._job: BuildConfig | Ticket
        if isinstance(config, Ticket):  # genobeam's own commands stage the job, and watch it
            self._job = config
        else:
            self._job = configured(BuildConfig, config, options)

    def expand(self, start: Any) -> Any:
        job = self._job
        ticket = job if isinstance(job, Ticket) else stage_unwatched(BuildPlanner(job, Notes()))
        if not ticket.shards:
            return start | "UpToDate" >> beam.Create([ticket.output.folder])
        return run_job(start, ticket)
