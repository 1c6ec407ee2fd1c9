"""The Beam graph of every job. Its size does not depend on the job's."""

from typing import Any

from genobeam.jobs.job import Ticket
from genobeam.jobs.plan import Plan
from genobeam.transforms.shards import run_job


def add_job(pipeline: Any, ticket: Ticket, plan: Plan) -> None:
    run_job(pipeline, ticket)
