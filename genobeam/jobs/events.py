from genobeam.jobs.stages import StageName as Stage

__all__ = ["Stage"]
