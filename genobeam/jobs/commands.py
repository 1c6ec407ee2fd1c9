"""The commands that write a dataset."""

from typing import Any

from genobeam.jobs.build import BuildPlanner
from genobeam.jobs.convert import ConvertPlanner
from genobeam.jobs.job import Planner
from genobeam.options.build import BuildConfig
from genobeam.options.convert import ConvertConfig
from genobeam.options.groups import JobOptions
from genobeam.predict.options import PredictConfig
from genobeam.predict.planner import PredictPlanner

PLANNERS: dict[str, tuple[type[JobOptions], type[Planner[Any]]]] = {
    "build": (BuildConfig, BuildPlanner),
    "convert": (ConvertConfig, ConvertPlanner),
    "predict": (PredictConfig, PredictPlanner),
}
INPUTS = tuple(dict.fromkeys(n for model, _ in PLANNERS.values() for n in model.named("input")))
"""The options, of any of them, that name an input."""
