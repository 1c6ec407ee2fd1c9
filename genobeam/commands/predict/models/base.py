"""What every kind of model offers."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from genobeam.core.arrays import Array
from genobeam.errors import GenobeamError, InputError, quote, some, suggest
from genobeam.inputs.files import InputFile

OUT_OF_MEMORY = "The model ran out of memory. Lower --batch-size or --workers."
_PREFERRED = ("serving_default", "predict_on_batch", "model.predict_on_batch")
_loading = threading.Lock()


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...] | None
    """None where even the rank is unknown."""

    def __str__(self) -> str:
        return f"{self.dtype} {'of any shape' if self.shape is None else self.shape}"


class CallFailed(Exception):
    """The model refused its input, for the reason given."""


@dataclass(frozen=True)
class Function:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    """As far as the model states them."""
    call: Callable[[Array], dict[str, Array]]
    """From a float32 batch, which is its one input, to its outputs by name."""


class Loaded(NamedTuple):
    functions: dict[str, Function]
    variables: Callable[[], list[tuple[str, tuple[int, ...]]]]
    """Their names and shapes."""
    weights: str | None = None
    """A hash of the weights, where the model's files do not hold them."""


@dataclass(frozen=True)
class Model(ABC):
    """Small enough to send to workers, each of which loads the model once."""

    path: str
    files: tuple[InputFile, ...]
    device: str | None

    @abstractmethod
    def load(self) -> Loaded: ...

    def inputs(self) -> dict[str, InputFile]:
        """Its files, by their roles in the manifest."""
        return {"model": self.files[0]}

    def reserve_device(self) -> None:  # noqa: B027
        """Keeps TensorFlow off the model's GPU. Call it before TensorFlow runs anything."""

    @property
    def loaded(self) -> Loaded:
        with _loading:
            return _load(self)

    def choose(self, signature: str | None) -> str:
        offered = self.loaded.functions
        if signature is None:
            usual = [name for name in _PREFERRED if name in offered]
            if usual or len(offered) == 1:
                return (usual or list(offered))[0]
        elif matches := [name for name in offered if signature in (name, name.split(".")[-1])]:
            return signature if signature in offered else matches[0]
        if not offered:
            raise InputError(f"{self.path} has no signature and no predict_on_batch function.")
        problem = "has several signatures." if signature is None else f"has no {quote(signature)}."
        raise InputError(
            f"{self.path} {problem}{suggest(signature or '', offered)} "
            f"Give --signature one of: {some(list(offered), 20)}."
        )


def named(outputs: Any) -> dict[str, Any]:
    """A model's result, as tensors by name."""
    if isinstance(outputs, Mapping):
        return dict(sorted((str(name), value) for name, value in outputs.items()))
    return {f"output_{n}": value for n, value in enumerate(_flattened(outputs))}


def _flattened(outputs: Any) -> list[Any]:
    if isinstance(outputs, Mapping):
        outputs = list(named(outputs).values())
    if isinstance(outputs, list | tuple):
        return [value for part in outputs for value in _flattened(part)]
    return [outputs]


@lru_cache(maxsize=1)
def _load(model: Model) -> Loaded:
    try:
        return model.load()
    except (GenobeamError, MemoryError):
        raise
    except Exception as error:  # each library has many ways to say that a file is damaged
        reason = quote(f"{type(error).__name__}: {error}", 300)
        raise InputError(f"{model.path} cannot be loaded: {reason}.") from error
