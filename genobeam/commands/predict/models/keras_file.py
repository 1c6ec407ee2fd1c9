"""A .keras file."""

from typing import Any

from genobeam import storage
from genobeam.commands.predict.models.base import Loaded, Model
from genobeam.commands.predict.models.tensorflow_calls import function_of, on_device
from genobeam.errors import InputError
from genobeam.records.tensorflow_setup import tensorflow


class KerasFile(Model):
    def load(self) -> Loaded:
        tf = tensorflow()
        with storage.local_copy(self.path) as path, on_device(self.device):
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
        function = function_of(trace, lambda name, batch: trace(batch), self.device)
        return Loaded({"call": function}, lambda: [(w.path, tuple(w.shape)) for w in model.weights])
