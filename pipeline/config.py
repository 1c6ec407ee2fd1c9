"""`BuildConfig`, at the path that its first release pickled it by."""

from genobeam.commands.build.config import BuildConfig

__all__ = ["BuildConfig"]
