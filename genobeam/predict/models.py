"""The kinds of model that `predict` runs. Each is a subclass of `Model`."""

import importlib
import importlib.util
import os
import re
import shutil
import sys
import threading
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from genobeam import storage
from genobeam.arrays import Array
from genobeam.errors import GenobeamError, InputError, quote, some, suggest
from genobeam.imports import require, tensorflow
from genobeam.inputs.files import InputFile, identify
from genobeam.storage import cache

_OUT_OF_MEMORY = "The model ran out of memory. Lower --batch-size or --workers."
_NO_MEMORY = re.compile("out of memory|can't allocate memory|STATUS_ALLOC_FAILED")
"""How PyTorch says so. The type of its error does not survive TorchScript."""
_PREFERRED = ("serving_default", "predict_on_batch", "model.predict_on_batch")
_GRAPH = "saved_model.pb"
_loading = threading.Lock()
_using_gpu = threading.Lock()
"""A process's workers take turns, so that the GPU need hold only one batch for each process."""


def find_model(path: str, device: str | None = None) -> "Model":
    """Returns the model that --model names, without loading it."""
    if names_a_function(path):
        return FromFunction.find(path, device)
    if not storage.exists(path) and not path.endswith((".keras", ".pt", ".pt2", ".pth")):
        return SavedModel.find(path, device)
    if path.endswith("/" + _GRAPH):
        return SavedModel.find(storage.parent(path), device)
    file, members = identify(path), set()
    with suppress(zipfile.BadZipFile), storage.open_read(path) as opened:
        members = {name.rpartition("/")[2] for name in zipfile.ZipFile(opened).namelist()}
    for member, kind in _BY_MEMBER.items():
        if member in members:
            return kind(path, (file,), device)
    raise InputError(
        f"{path} is not a .keras file, a PyTorch export or a TorchScript file, or it is cut short. "
        "A file of weights, or a pickled model, is never loaded. Load it in your own code, and "
        "save it with torch.export.save(torch.export.export(model.eval(), (example,)), "
        "'model.pt2') or Keras's model.save('model.keras'). Or give --model module:function, for "
        "a function that returns the torch.nn.Module."
    )


class Tensor(NamedTuple):
    """The type and the shape of a model's input or output."""

    dtype: str
    shape: tuple[int | None, ...] | None
    """None where even the rank is unknown."""

    def __str__(self) -> str:
        return f"{self.dtype} {'of any shape' if self.shape is None else self.shape}"


class CallFailed(Exception):
    """The model refused its input, for the reason given."""


@dataclass(frozen=True)
class Function:
    """One way to call a model, such as a signature of a SavedModel."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    """As far as the model states them."""
    call: Callable[[Array], dict[str, Array]]
    """From a float32 batch, which is its one input, to its outputs by name."""


class LoadedModel(NamedTuple):
    """A model in memory."""

    functions: dict[str, Function]
    variables: Callable[[], list[tuple[str, tuple[int, ...]]]]
    """Their names and shapes."""
    weights: str | None = None
    """A hash of the weights, where the model's files do not hold them."""


@dataclass(frozen=True)
class Model(ABC):
    """A model's path and files. Each worker is sent this, and loads the model once."""

    path: str
    files: tuple[InputFile, ...]
    device: str | None

    @abstractmethod
    def load(self) -> LoadedModel:
        """Loads the model. Callers use `loaded`, which does so once."""

    def inputs(self) -> dict[str, InputFile]:
        """Returns the model's files, by their roles in the manifest."""
        return {"model": self.files[0]}

    def reserve_device(self) -> None:  # noqa: B027
        """Keeps TensorFlow off the model's GPU. Call it before TensorFlow runs anything."""

    @property
    def is_on_gpu(self) -> bool:
        """Whether --device names a GPU."""
        return self.device not in (None, "cpu")

    @property
    def loaded(self) -> LoadedModel:
        """The model in this process's memory."""
        with _loading:
            return _load(self)

    def choose(self, signature: str | None) -> str:
        """Returns the function that --signature names, or else the usual one."""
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


def _by_name(outputs: Any) -> dict[str, Any]:
    """Returns a model's result as tensors by name."""
    if isinstance(outputs, Mapping):
        return dict(sorted((str(name), value) for name, value in outputs.items()))
    return {f"output_{n}": value for n, value in enumerate(_flattened(outputs))}


def _flattened(outputs: Any) -> list[Any]:
    if isinstance(outputs, Mapping):
        outputs = list(_by_name(outputs).values())
    if isinstance(outputs, list | tuple):
        return [value for part in outputs for value in _flattened(part)]
    return [outputs]


@lru_cache(maxsize=1)
def _load(model: Model) -> LoadedModel:
    try:
        return model.load()
    except (GenobeamError, MemoryError):
        raise
    except Exception as error:  # each library has many ways to say that a file is damaged
        if _NO_MEMORY.search(str(error)):
            raise GenobeamError(
                f"{model.path} does not fit in the memory that is free. Lower --workers, or choose "
                "another --device."
            ) from error
        reason = quote(f"{type(error).__name__}: {error}", 300)
        raise InputError(f"{model.path} cannot be loaded: {reason}.") from error


def _on_device(device: str | None) -> AbstractContextManager[object]:
    """Returns a context for --device. With none, TensorFlow takes a GPU if it has one."""
    if device is None:
        return nullcontext()
    kind, _, number = device.partition(":")
    name = f"/device:{'CPU' if kind == 'cpu' else 'GPU'}:{int(number or 0)}"
    if name not in (found := [each.name for each in tensorflow().config.list_logical_devices()]):
        raise InputError(f"--device {device}: TensorFlow has only {', '.join(found)} here.")
    context: AbstractContextManager[object] = tensorflow().device(name)
    return context


def _tensorflow_function(
    function: Any, trace: Any, device: str | None, by_keyword: bool = False
) -> Function:
    """Wraps a TensorFlow function of one input. `trace` states the shapes."""
    tf = tensorflow()
    tf.config.experimental.enable_tensor_float_32_execution(False)  # as for PyTorch
    specs = tf.nest.flatten(trace.structured_input_signature)
    inputs = {s.name or "input": _tensor(s) for s in specs if isinstance(s, tf.TensorSpec)}
    outputs = {name: _tensor(spec) for name, spec in _by_name(trace.structured_outputs).items()}

    def run(batch: Array) -> dict[str, Array]:
        ((name, spec),) = inputs.items()
        try:
            with _on_device(device):
                tensor = tf.cast(batch, spec.dtype)
                results = function(**{name: tensor}) if by_keyword else function(tensor)
        except tf.errors.ResourceExhaustedError as error:
            raise GenobeamError(_OUT_OF_MEMORY) from error
        except tf.errors.OpError as error:
            lines = error.message.splitlines()
            reasons = [line for line in lines if line.strip() and "[[" not in line]
            raise CallFailed("".join(reasons[-1:])) from error
        return {name: np.asarray(value) for name, value in _by_name(results).items()}

    return Function(inputs, outputs, run)


def _tensor(spec: Any) -> Tensor:
    return Tensor(spec.dtype.name, None if spec.shape.rank is None else tuple(spec.shape.as_list()))


class TensorFlowModel(Model):
    """What the kinds of TensorFlow model have in common."""

    @property
    def is_on_gpu(self) -> bool:
        """Whether --device names a GPU or, without it, TensorFlow has one to take."""
        if self.device is None:
            return bool(tensorflow().config.get_visible_devices("GPU"))
        return super().is_on_gpu


class KerasFile(TensorFlowModel):
    """A .keras file."""

    def load(self) -> LoadedModel:
        tf = tensorflow()
        with storage.local_copy(self.path) as path, _on_device(self.device):
            model = tf.keras.models.load_model(path, compile=False, safe_mode=True)
        if not getattr(model, "inputs", None):
            raise InputError(
                f"{self.path} does not state its input. Call it once, and then save it with "
                "model.export(folder)."
            )

        def infer(*batches: Any) -> Any:
            return model(batches[0] if len(batches) == 1 else batches, training=False)

        specs = [tf.TensorSpec(each.shape, each.dtype) for each in model.inputs]
        trace = tf.function(infer, autograph=False).get_concrete_function(*specs)
        function = _tensorflow_function(trace, trace, self.device)
        return LoadedModel(
            {"call": function}, lambda: [(w.path, tuple(w.shape)) for w in model.weights]
        )


class SavedModel(TensorFlowModel):
    """A TensorFlow SavedModel."""

    @classmethod
    def find(cls, folder: str, device: str | None) -> Self:
        """Returns the SavedModel in a folder."""
        if not storage.exists(storage.join(folder, _GRAPH)):
            raise InputError(
                f"{folder} is not a SavedModel: it has no {_GRAPH}. A Keras model becomes one with "
                "model.export(folder). --model also takes a .keras file, a PyTorch export, a "
                "TorchScript file or module:function."
            )
        paths = [storage.join(folder, _GRAPH)]
        for part in (storage.join(folder, name) for name in ("variables", "assets")):
            paths += [storage.join(part, name) for name in sorted(storage.listing(part))]
        return cls(folder, tuple(identify(path) for path in paths if storage.exists(path)), device)

    def inputs(self) -> dict[str, InputFile]:
        others = {f"model {f.path.removeprefix(self.path + '/')}": f for f in self.files[1:]}
        return super().inputs() | others

    def load(self) -> LoadedModel:
        folder = self.path
        if storage.is_remote(folder):
            folder = cache.entry("models", [file.digest for file in self.files], self._download)
        with _on_device(self.device):
            root = tensorflow().saved_model.load(folder)
        functions = {
            name: _tensorflow_function(signature, signature, self.device, by_keyword=True)
            for name, signature in root.signatures.items()
        }
        for prefix, owner in (("", root), ("model.", getattr(root, "model", None))):
            function = getattr(owner, "predict_on_batch", None)
            if traces := getattr(function, "concrete_functions", None):
                name = f"{prefix}predict_on_batch"
                functions[name] = _tensorflow_function(function, traces[0], self.device)
        return LoadedModel(functions, partial(_variables, root))  # which keeps the weights alive

    def _download(self, folder: str) -> None:
        for file in self.files:
            copy = folder + file.path.removeprefix(self.path)
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            with storage.open_read(file.path) as source, open(copy, "wb") as target:
                shutil.copyfileobj(source, target)
            file.check_unchanged()


def _variables(root: Any) -> list[tuple[str, tuple[int, ...]]]:
    objects = tensorflow().train.TrackableView(root).descendants()
    found = [each for each in objects if isinstance(each, tensorflow().Variable)]
    return [(each.name.removesuffix(":0"), tuple(each.shape)) for each in found]


def _torch() -> Any:
    require("torch", "A PyTorch model")
    import torch

    return torch


def find_device(name: str | None) -> Any:
    """Returns PyTorch's device for --device, having tried it."""
    torch = _torch()
    try:
        return torch.zeros(1, device=(name or "cpu").replace("gpu", "cuda")).device
    except (RuntimeError, AssertionError) as error:  # the second, in a build without CUDA
        reason = str(error).partition("\n")[0]
        raise InputError(f"--device {name}: PyTorch cannot use it here: {reason}") from None


def _loaded_module(
    module: Any, device: Any, inputs: dict[str, Tensor] | None = None
) -> LoadedModel:
    """Wraps a PyTorch module that is on its device, and ready for inference."""
    torch = _torch()
    if inputs is None:
        weights = [each for each in module.parameters() if each.is_floating_point()]
        inputs = {"input": Tensor(_dtype_name(weights[0].dtype) if weights else "float32", None)}
    dtype = getattr(torch, next(iter(inputs.values())).dtype)
    if device.type == "cuda":  # TF32 keeps three digits, and a variant may change only the fourth
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # a traced model keeps the flags of its trace
    turn: AbstractContextManager[object] = nullcontext() if device.type == "cpu" else _using_gpu

    def call(batch: Array) -> dict[str, Array]:
        try:
            # TorchScript would change its arithmetic after the first calls, and REF with it.
            with turn, torch.inference_mode(), torch.jit.optimized_execution(False):
                results = _by_name(module(torch.from_numpy(batch).to(device, dtype)))
                return {
                    name: (value.float() if value.is_floating_point() else value).cpu().numpy()
                    for name, value in results.items()
                    if torch.is_tensor(value)
                }
        except Exception as error:  # the model's own code may raise anything
            raise _failure(error, device) from error

    return LoadedModel(
        {"forward": Function(inputs, {}, call)},
        lambda: [(name, tuple(each.shape)) for name, each in module.named_parameters()],
    )


def _failure(error: Exception, device: Any) -> Exception:
    """Returns what to raise for an error in a PyTorch model's code."""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return GenobeamError(_OUT_OF_MEMORY)
    lines = str(error).strip().splitlines() or [repr(error)]
    reason = next((line for line in lines if "CUDA error" in line), lines[-1])  # advice follows it
    if "same device" in reason or (device.type == "cpu" and re.search("CUDA|NVIDIA", reason)):
        return GenobeamError(
            f"The model runs on {device}, and uses another device too: {quote(reason, 300)}. A "
            "traced model keeps the device that it was traced on. Give that with --device, or save "
            "the model with torch.export.save."
        )
    return CallFailed(reason)


class PyTorchModel(Model):
    """What the kinds of PyTorch model have in common."""

    def reserve_device(self) -> None:
        """Hides the GPU from validation's TensorFlow, which would take all of its memory."""
        if self.is_on_gpu:
            with suppress(RuntimeError):  # it has started already, in a process that is not ours
                tensorflow().config.set_visible_devices([], "GPU")


class TorchScript(PyTorchModel):
    """A file from torch.jit.save."""

    def load(self) -> LoadedModel:
        device = find_device(self.device)
        with storage.open_read(self.path) as file:
            return _loaded_module(_torch().jit.load(file, map_location=device).eval(), device)


class Export(PyTorchModel):
    """A file from torch.export.save."""

    def load(self) -> LoadedModel:
        device = find_device(self.device)
        from torch.export.passes import move_to_device_pass

        with storage.local_copy(self.path) as path:
            if not _torch().cuda.is_available() and _names_cuda(path):
                raise InputError(
                    f"{self.path} was exported on a GPU, and PyTorch needs one to load it. Export "
                    "model.cpu(), which then runs on any --device."
                )
            program = move_to_device_pass(_torch().export.load(path), device)
        inputs = {}
        for node in program.graph.nodes:
            if node.op == "placeholder" and node.name in program.graph_signature.user_inputs:
                example = node.meta["val"]
                shape = tuple(size if isinstance(size, int) else None for size in example.shape)
                inputs[node.name] = Tensor(_dtype_name(example.dtype), shape)
        return _loaded_module(program.module(), device, inputs)


def _names_cuda(export: str) -> bool:
    with zipfile.ZipFile(export) as archive:
        graphs = [name for name in archive.namelist() if name.endswith(".json")]
        return any(b'{"type": "cuda"' in archive.read(name) for name in graphs)


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


_FUNCTION_PATH = re.compile(r"(?P<folder>.*)/(?P<module>[\w-]+(\.\w+)*?)(\.py)?:(?P<function>\w+)")
"""module:function, made an absolute path. The folder is searched for the module first."""


def names_a_function(path: str) -> bool:
    """Returns whether --model is module:function, and not the path of a file."""
    is_local = not storage.is_remote(path)
    return is_local and _FUNCTION_PATH.fullmatch(path) is not None and not os.path.exists(path)


class FromFunction(PyTorchModel):
    """A user's function that returns a torch.nn.Module."""

    @classmethod
    def find(cls, path: str, device: str | None) -> Self:
        """Returns the model for a path that ends in module:function."""
        folder, module, _ = _parts(path)
        spec = None
        with _searching(folder), suppress(ModuleNotFoundError):
            spec = importlib.util.find_spec(module)
        if spec is None or spec.origin is None:
            raise InputError(f"There is no module {quote(module)}, in {folder} or installed.")
        return cls(path, (identify(spec.origin),), device)

    def inputs(self) -> dict[str, InputFile]:
        return {"model source": self.files[0]}

    def load(self) -> LoadedModel:
        """Calls the function with a fixed seed, so that random weights agree in every process."""
        torch, (folder, name, function) = _torch(), _parts(self.path)
        device = find_device(self.device)
        with _searching(folder), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            make = getattr(importlib.import_module(name), function)
            torch.manual_seed(0)
            module = make()
        if not isinstance(module, torch.nn.Module):
            raise InputError(
                f"{name}:{function} returns {type(module).__name__}, and not a torch.nn.Module."
            )
        weights = _hash(module.state_dict())
        return _loaded_module(module.eval().to(device), device)._replace(weights=weights)


def _parts(path: str) -> tuple[str, str, str]:
    found = _FUNCTION_PATH.fullmatch(path)
    assert found is not None
    return found["folder"] or "/", found["module"], found["function"]


@contextmanager
def _searching(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def _hash(state: dict[str, Any]) -> str:
    torch, digest = _torch(), xxhash.xxh3_64()
    for name, value in state.items():
        if torch.is_tensor(value):
            digest.update(name.encode())
            digest.update(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()


_BY_MEMBER: dict[str, type[KerasFile | Export | TorchScript]] = {
    "model.weights.h5": KerasFile,
    "archive_format": Export,
    "serialized_exported_program.json": Export,
    "constants.pkl": TorchScript,
}
"""The kinds of model file, which are all zip archives, by a name that only that kind holds."""
