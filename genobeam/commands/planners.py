"""The commands that write a dataset."""

from typing import Any

from genobeam.commands.build.config import BuildConfig
from genobeam.commands.build.planner import BuildPlanner
from genobeam.commands.convert.config import ConvertConfig
from genobeam.commands.convert.planner import ConvertPlanner
from genobeam.commands.planner import Planner
from genobeam.commands.predict.config import PredictConfig
from genobeam.commands.predict.planner import PredictPlanner
from genobeam.options.job import JobOptions

PLANNERS: dict[str, tuple[type[JobOptions], type[Planner[Any]]]] = {
    "build": (BuildConfig, BuildPlanner),
    "convert": (ConvertConfig, ConvertPlanner),
    "predict": (PredictConfig, PredictPlanner),
}
INPUTS = tuple(dict.fromkeys(n for model, _ in PLANNERS.values() for n in model.named("input")))
"""The options, of any of them, that name an input."""
