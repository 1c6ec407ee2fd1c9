"""The commands that write a dataset."""

from typing import Any

from genobeam.pipeline.config import BuildConfig, JobOptions
from genobeam.pipeline.planning.build import BuildPlanner
from genobeam.pipeline.planning.planner import Planner

PLANNERS: dict[str, tuple[type[JobOptions], type[Planner[Any]]]] = {
    "build": (BuildConfig, BuildPlanner),
}
