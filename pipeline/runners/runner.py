from genobeam.pipeline.runners import Runner, usable_cores

__all__ = ["Runner", "usable_cores"]
