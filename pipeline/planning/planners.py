"""The commands that write a dataset."""

from typing import Any

from genobeam.pipeline.config import BuildConfig, ConvertConfig, JobOptions, PredictConfig
from genobeam.pipeline.planning.build import BuildPlanner
from genobeam.pipeline.planning.convert import ConvertPlanner
from genobeam.pipeline.planning.planner import Planner
from genobeam.pipeline.planning.predict import PredictPlanner

PLANNERS: dict[str, tuple[type[JobOptions], type[Planner[Any]]]] = {
    "build": (BuildConfig, BuildPlanner),
    "convert": (ConvertConfig, ConvertPlanner),
    "predict": (PredictConfig, PredictPlanner),
}
INPUTS = tuple(dict.fromkeys(n for model, _ in PLANNERS.values() for n in model.named("input")))
"""The options, of any of them, that name an input."""
