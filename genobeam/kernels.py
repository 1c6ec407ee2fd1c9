"""Compiles inner loops with Numba, which is imported when the first of them is called.

A kernel may use only the kernels and constants of its own file, since Numba's cache does not
notice a change to any other. Kernels check no bounds, except in the tests.
"""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial, update_wrapper
from typing import Any, TypeVar, cast

from genobeam.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])

_compiling = threading.RLock()


def kernel(function: F) -> F:
    """Marks a function of arrays and numbers, which Numba compiles and runs without the GIL."""
    return cast(F, update_wrapper(_Kernel(function), function))


def preload() -> None:
    """Does the slow part of loading a first kernel, for a process that would otherwise be idle."""
    from numba.core.registry import cpu_target

    with _compiling:
        cpu_target.target_context.refresh()


class CFunction:
    """A function of the C library, for a kernel to call. One from ctypes could not be cached."""

    def __init__(self, name: str, *types: str) -> None:
        """Takes the names of Numba's types for its result and its arguments."""
        self._name, self._types = name, types

    @cached_property
    def _numba_type_(self) -> Any:
        from numba import types

        result, *arguments = (getattr(types, name) for name in self._types)
        return types.ExternalFunction(self._name, result(*arguments))


class _Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """Lets another kernel call this one."""
        return self._compiled._numba_type_

    @cached_property
    def _compiled(self) -> Any:
        try:
            import numba
        except ModuleNotFoundError:
            message = "This needs Numba, which the readers alone leave out. Run: pip install numba"
            raise InputError(message, code="missing-extra") from None

        from genobeam.storage import cache  # late, so that even what it imports may have kernels

        settings: Any = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        compiled: Any = numba.njit(self._function, **settings)
        try:
            compiled.enable_caching()
        except RuntimeError:  # neither the install nor the user's own cache can be written
            numba.config.CACHE_DIR = cache.path("kernels")
            compiled.enable_caching()
        compiled.compile = partial(_compile_alone, compiled, compiled.compile)
        return compiled


def _compile_alone(compiled: Any, compile: Callable[[Any], Any], signature: Any) -> Any:
    """Loads or compiles a kernel while no other process does.

    Numba's cache has no lock, so workers on two kinds of processor could get each other's code.
    """
    from numba.core.types import unliteral

    from genobeam.storage import cache

    with _compiling, ExitStack() as stack:
        compiled.targetctx.refresh()  # the slow part of loading, for which nobody need wait
        lock = os.path.join(compiled.stats.cache_path, f"{compiled.__name__}.lock")
        with suppress(OSError):  # a file system without locks
            stack.enter_context(cache.locked(lock, wait=True))
        return compile(tuple(map(unliteral, signature)))  # and not once for each constant argument
