"""A TensorFlow SavedModel."""

import shutil
from functools import partial
from typing import Any, Self

from genobeam import storage
from genobeam.commands.predict.models.base import Loaded, Model
from genobeam.commands.predict.models.tensorflow_calls import function_of, on_device
from genobeam.errors import InputError
from genobeam.inputs.files import InputFile, identify
from genobeam.records.tensorflow_setup import tensorflow
from genobeam.storage import cache

GRAPH = "saved_model.pb"


class SavedModel(Model):
    @classmethod
    def find(cls, folder: str, device: str | None) -> Self:
        if not storage.exists(storage.join(folder, GRAPH)):
            raise InputError(
                f"{folder} is not a SavedModel: it has no {GRAPH}. A Keras model becomes one with "
                "model.export(folder). --model also takes a .keras file, a PyTorch export, a "
                "TorchScript file or module:function."
            )
        paths = [storage.join(folder, GRAPH)]
        for part in (storage.join(folder, name) for name in ("variables", "assets")):
            paths += [storage.join(part, name) for name in sorted(storage.listing(part))]
        return cls(folder, tuple(identify(path) for path in paths if storage.exists(path)), device)

    def inputs(self) -> dict[str, InputFile]:
        others = {f"model {f.path.removeprefix(self.path + '/')}": f for f in self.files[1:]}
        return super().inputs() | others

    def load(self) -> Loaded:
        with on_device(self.device):
            root = tensorflow().saved_model.load(self._local_folder())
        functions = {
            name: function_of(signature, partial(_by_keyword, signature), self.device)
            for name, signature in root.signatures.items()
        }
        for prefix, owner in (("", root), ("model.", getattr(root, "model", None))):
            function = getattr(owner, "predict_on_batch", None)
            if traces := getattr(function, "concrete_functions", None):
                call = partial(_by_position, function)
                functions[f"{prefix}predict_on_batch"] = function_of(traces[0], call, self.device)
        return Loaded(functions, partial(_variables, root))  # which keeps the weights alive too

    def _local_folder(self) -> str:
        if not storage.is_remote(self.path):
            return self.path
        folder = cache.path("models", cache.key([file.digest for file in self.files]))
        for file in self.files:
            if not storage.exists(copy := folder + file.path.removeprefix(self.path)):
                with storage.open_read(file.path) as source, storage.publish(copy) as target:
                    shutil.copyfileobj(source, target)
                    file.check_unchanged()
        return folder


def _by_keyword(function: Any, name: str, batch: Any) -> Any:
    return function(**{name: batch})


def _by_position(function: Any, name: str, batch: Any) -> Any:
    return function(batch)


def _variables(root: Any) -> list[tuple[str, tuple[int, ...]]]:
    objects = tensorflow().train.TrackableView(root).descendants()
    found = [each for each in objects if isinstance(each, tensorflow().Variable)]
    return [(each.name.removesuffix(":0"), tuple(each.shape)) for each in found]
