"""TRANSITION: see targets."""

from genobeam.jobs.targets import with_clip_rule

__all__ = ["with_clip_rule"]
