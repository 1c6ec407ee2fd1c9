"""The Beam graph of every job. Its size does not depend on the job's."""

from typing import Any

import apache_beam as beam

from genobeam.jobs.job import Ticket
from genobeam.jobs.plan import Plan
from genobeam.transforms.shards import BinTracks, Commit, ValidateShards, WriteShards


def add_job(pipeline: Any, ticket: Ticket, plan: Plan) -> None:
    start = pipeline | "Start" >> beam.Impulse()
    if plan.source.store is not None and plan.source.store.tasks:
        start |= BinTracks(ticket, len(plan.source.store.tasks))
    written = start | WriteShards(ticket, len(plan.shards), plan.source.needs_tensorflow)
    written | ValidateShards(ticket) | Commit(ticket)
