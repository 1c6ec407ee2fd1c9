"""The Beam graph of every job. Its size does not depend on the job's."""

from typing import Any

from genobeam.jobs.job import Ticket
from genobeam.jobs.plan import Plan
from genobeam.transforms.build import BuildDataset


def add_job(pipeline: Any, ticket: Ticket, plan: Plan) -> None:
    pipeline | BuildDataset(ticket)
