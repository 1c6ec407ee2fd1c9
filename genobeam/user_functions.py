"""Users' functions: sending one to a worker, and telling whether it has changed."""

import copyreg
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import xxhash

_CODE_PARTS = ("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_argcount")
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
    "__dataclass_fields__",
    "__annotations__",
}


def digest(function: object) -> str:
    """Returns a hash of a function's code, and of every value and helper that it refers to.

    A pickle would not serve: it names an importable function without its code, and it changes
    with line numbers and from one notebook cell to the next.
    """
    return _Walk().digest(function)


def pack(function: object) -> bytes:
    """Pickles a function with the user's own modules, which a worker may be unable to import."""
    walk = _Walk()
    walk.digest(function)
    with ExitStack() as stack:
        for name in walk.modules - cloudpickle.list_registry_pickle_by_value() - {"__main__"}:
            if module := sys.modules.get(name):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return bytes(cloudpickle.dumps(function))


class _Walk:
    """Follows the user's code wherever it leads, and stops at installed packages."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._seen: dict[int, tuple[object, str]] = {}

    def digest(self, value: Any) -> str:
        if value is None or isinstance(value, str | bytes | int | float | complex):
            return xxhash.xxh3_128_hexdigest(ascii(value).encode())
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "itself")  # which a cycle finds
            parts = [type(value).__name__, *map(self.digest, self._parts(value))]
            self._seen[id(value)] = (value, xxhash.xxh3_128_hexdigest(" ".join(parts).encode()))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if type(value) in (list, tuple):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            return list(value.items())
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())]
        if isinstance(value, CodeType):
            return [getattr(value, part) for part in _CODE_PARTS]
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, ModuleType):
            return self._members(value) if self._is_users(value.__name__) else [value.__name__]
        if isinstance(value, type):
            if self._is_users(value.__module__):
                return [value.__bases__, *self._members(value)]
            return [value.__module__, value.__qualname__]
        if isinstance(value, property):
            return [value.fget]
        if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # as lru_cache does
            return [value.__wrapped__]
        return self._state(value)

    def _function_parts(self, function: FunctionType) -> list[Any]:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        module = function.__globals__.get("__name__", "__main__")
        if not self._is_users(module):
            wrapped = [cell for cell in cells if callable(cell)]
            registered = getattr(function, "registry", None)  # as singledispatch has
            return [module, function.__qualname__, function.__code__, wrapped, registered]
        names = sorted(set(_names(function.__code__)) & function.__globals__.keys())
        used = {name: function.__globals__[name] for name in names}
        defaults = function.__defaults__, function.__kwdefaults__
        return [function.__code__, defaults, cells, used, vars(function)]

    def _members(self, holder: object) -> list[Any]:
        members = vars(holder).items()
        if isinstance(holder, ModuleType):
            return [member for member in members if not member[0].startswith("__")]
        return [member for member in members if member[0] not in _BOOKKEEPING]

    def _state(self, value: object) -> list[Any]:
        """Returns what pickling keeps of any other object. `pack` refuses one that it cannot."""
        try:
            reducer = copyreg.dispatch_table.get(type(value))  # as patterns and ufuncs have
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except (TypeError, pickle.PicklingError):
            with suppress(TypeError, pickle.PicklingError):
                return [cloudpickle.dumps(value)]
            return []
        if isinstance(reduced, str):
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _is_users(self, name: str) -> bool:
        path = getattr(sys.modules.get(name), "__file__", None) or ""
        folders = (
            sysconfig.get_path("stdlib"),
            site.getusersitepackages(),
            *site.getsitepackages(),
        )
        package = name.partition(".")[0]
        is_installed = package in (*sys.stdlib_module_names, "genobeam") or path.startswith(folders)
        if name != "__main__" and (is_installed or "site-packages" in path):
            return False
        self.modules.add(name)
        return True


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
