"""TRANSITION: see staging."""

from genobeam.jobs.staging import Finished, Launch

__all__ = ["Finished", "Launch"]
