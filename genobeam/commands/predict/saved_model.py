"""A TensorFlow SavedModel: what it offers, and a call of one of its functions."""

import fnmatch
import shutil
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Array
from genobeam.errors import InputError, quote, some, suggest
from genobeam.inputs.files import InputFile, identify
from genobeam.records.tensorflow_setup import tensorflow
from genobeam.storage import cache

GRAPH = "saved_model.pb"
_PREFERRED = ("serving_default", "predict_on_batch", "model.predict_on_batch")
_loading = threading.Lock()


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...] | None
    """None where even the rank is unknown."""

    def __str__(self) -> str:
        return f"{self.dtype} {'of any shape' if self.shape is None else self.shape}"


@dataclass(frozen=True)
class Function:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    _callable: Any
    _by_keyword: bool

    def __call__(self, sequences: Array) -> dict[str, Array]:
        """Its outputs that have a row for each sequence of the batch, which is its one input."""
        ((name, spec),) = self.inputs.items()
        batch = tensorflow().cast(sequences, spec.dtype)
        outputs = self._callable(**{name: batch}) if self._by_keyword else self._callable(batch)
        rows, size = {}, (spec.shape or (None,))[0]
        for name, value in _named(outputs).items():
            array, stated = np.asarray(value), self.outputs[name].shape
            if stated is None and len(sequences) == 1 and array.shape[:1] != (1,):
                array = array[None]  # a squeeze has taken the batch axis too
            if (stated is None or stated[:1] in ((None,), (size,))) and array.shape[:1] == (
                len(sequences),
            ):
                rows[name] = array
        return rows


@dataclass(frozen=True)
class SavedModel:
    """Small enough to send to workers, each of which loads the model once."""

    folder: str
    files: tuple[InputFile, ...]

    @classmethod
    def find(cls, path: str) -> Self:
        folder = path.removesuffix("/" + GRAPH)
        if not storage.exists(storage.join(folder, GRAPH)):
            raise InputError(
                f"{folder} is not a SavedModel: it has no {GRAPH}. "
                "A Keras model becomes one with model.export(folder)."
            )
        paths = [storage.join(folder, GRAPH)]
        for part in (storage.join(folder, name) for name in ("variables", "assets")):
            paths += [storage.join(part, name) for name in sorted(storage.listing(part))]
        return cls(folder, tuple(identify(path) for path in paths if storage.exists(path)))

    def functions(self) -> dict[str, Function]:
        with _loading:
            return _load(self)[1]

    def choose(self, signature: str | None) -> str:
        offered = self.functions()
        if signature is None:
            usual = [name for name in _PREFERRED if name in offered]
            if usual or len(offered) == 1:
                return (usual or list(offered))[0]
        elif matches := [name for name in offered if signature in (name, name.split(".")[-1])]:
            return signature if signature in offered else matches[0]
        if not offered:
            raise InputError(f"{self.folder} has no signature and no predict_on_batch function.")
        problem = "has several signatures." if signature is None else f"has no {quote(signature)}."
        raise InputError(
            f"{self.folder} {problem}{suggest(signature or '', offered)} "
            f"Give --signature one of: {some(list(offered), 20)}."
        )

    def variables(self, pattern: str) -> list[tuple[str, tuple[int, ...]]]:
        """The names and shapes of the variables whose names match a glob, or contain a word."""
        with _loading:
            root = _load(self)[0]
        objects = tensorflow().train.TrackableView(root).descendants()
        found = [(v.name, tuple(v.shape)) for v in objects if isinstance(v, tensorflow().Variable)]
        found = [(name.removesuffix(":0"), shape) for name, shape in found]
        return [(n, shape) for n, shape in found if pattern in n or fnmatch.fnmatchcase(n, pattern)]


@lru_cache(maxsize=1)
def _load(model: SavedModel) -> tuple[Any, dict[str, Function]]:
    tf = tensorflow()
    try:
        root = tf.saved_model.load(_local_folder(model))
    except Exception as error:  # TensorFlow has many ways to say that a file is damaged
        raise InputError(f"{model.folder} cannot be loaded: {quote(error, 300)}.") from error
    functions = {
        name: _function(signature, signature, by_keyword=True)
        for name, signature in root.signatures.items()
    }
    for prefix, owner in (("", root), ("model.", getattr(root, "model", None))):
        function = getattr(owner, "predict_on_batch", None)
        if traces := getattr(function, "concrete_functions", None):
            functions[f"{prefix}predict_on_batch"] = _function(function, traces[0], False)
    return root, functions


def _local_folder(model: SavedModel) -> str:
    if not storage.is_remote(model.folder):
        return model.folder
    folder = cache.path("models", cache.key([file.digest for file in model.files]))
    for file in model.files:
        if not storage.exists(copy := folder + file.path.removeprefix(model.folder)):
            with storage.open_read(file.path) as source, storage.publish(copy) as target:
                shutil.copyfileobj(source, target)
                file.check_unchanged()
    return folder


def _function(function: Any, trace: Any, by_keyword: bool) -> Function:
    tf = tensorflow()
    specs = tf.nest.flatten(trace.structured_input_signature)
    inputs = {s.name or "input": _tensor(s) for s in specs if isinstance(s, tf.TensorSpec)}
    outputs = {name: _tensor(spec) for name, spec in _named(trace.structured_outputs).items()}
    return Function(inputs, outputs, function, by_keyword)


def _named(outputs: Any) -> dict[str, Any]:
    if isinstance(outputs, Mapping):
        return dict(sorted((str(name), value) for name, value in outputs.items()))
    return {f"output_{n}": value for n, value in enumerate(tensorflow().nest.flatten(outputs))}


def _tensor(spec: Any) -> Tensor:
    return Tensor(spec.dtype.name, None if spec.shape.rank is None else tuple(spec.shape.as_list()))
