"""Plans `predict`."""

from functools import cached_property

import numpy as np

from genobeam.commands.derived.planner import DatasetPlanner
from genobeam.commands.predict import tables
from genobeam.commands.predict.config import PredictConfig
from genobeam.commands.predict.saved_model import SavedModel, Tensor
from genobeam.commands.predict.source import PredictSource
from genobeam.core.arrays import Array, Ints
from genobeam.dataset import layout, plan_file
from genobeam.errors import InputError, quote, some, suggest
from genobeam.inputs.files import InputFile
from genobeam.jobs.plan import Plan

_BATCH_BASES = 1 << 16
_LARGEST_BATCH = 64
_REPEATABLE = 1e-5


class PredictPlanner(DatasetPlanner[PredictConfig]):
    @cached_property
    def _model(self) -> SavedModel:
        return SavedModel.find(self.config.model)

    def _identify(self, name: str, path: str) -> dict[str, InputFile]:
        if name != "model":
            return super()._identify(name, path)
        graph, *others = self._model.files
        folder = self._model.folder + "/"
        return {name: graph} | {f"{name} {f.path.removeprefix(folder)}": f for f in others}

    def plan(self) -> Plan:
        self._check_source()
        dataset, old = self.dataset, self.dataset.manifest
        if not dataset.schema.sequences:
            raise InputError(
                f"{dataset.folder} holds predictions, and no sequence to predict from."
            )
        numbers = self._numbers()
        signature = self._model.choose(self.config.signature)
        spec = self._input(signature)
        batch_size = self._batch_size(spec)
        source = PredictSource(
            dataset,
            numbers,
            self._watched(),
            self._model,
            signature,
            batch_size,
            self.config.top_k or 0,
        )
        (first,) = dataset.records(range(numbers[0], numbers[0] + 1))
        outputs = self._chosen(source.infer([first], "sequence"), signature)
        self._check_repeatable(outputs, source.infer([first], "sequence"))
        source.shapes = {name: values.shape[1:] for name, values in outputs.items()}
        source.tables = self._tables(source.shapes, _length_taken(spec))
        rows = self._rows(numbers)
        changes = {"record": "Example", "bin": None}
        schema = dataset.schema.model_copy(
            update={**changes, "features": source.features() | self._carried(rows)}
        )
        with np.errstate(over="ignore"):
            pieces = [values[0].astype(np.float16).tobytes() for values in outputs.values()]
        return self._finish(
            schema,
            rows,
            source,
            {layout.DROPPED: lambda: [self._dropped()]},
            [(len(piece), [piece]) for piece in pieces],
            plan_file.of(dataset).dropped,
            splits=(splits := self._splits(numbers)),
            folds=self._folds(numbers),
            classes=old.classes,
            label_names=old.label_names,
            contigs=old.contigs,
            dropped=old.dropped,
            leakage=[leak for leak in old.leakage if {leak.split, leak.other} <= splits.keys()],
        )

    def _numbers(self) -> Ints:
        splits = self.config.splits or self.dataset.manifest.splits
        return np.sort(np.concatenate([np.array(self.dataset.numbers(split)) for split in splits]))

    def _input(self, signature: str) -> Tensor:
        """The signature's input, if it can take this dataset's sequences."""
        functions, stored = self._model.functions(), self.dataset.schema.length
        inputs = functions[signature].inputs
        spec = next(iter(inputs.values()), Tensor("", ()))
        if len(inputs) != 1 or _length_taken(spec) == 0:
            takes = ", ".join(f"{name} as {spec}" for name, spec in inputs.items()) or "nothing"
            raise InputError(
                f"{signature} takes {takes}, but must take one input of shape (batch, length, 4). "
                "--describe lists the model's signatures."
            )
        length = _length_taken(spec)
        if length not in (None, stored) and not self.config.fit:
            fitting = [
                f"--signature {name}"
                for name, function in functions.items()
                if [_length_taken(other) for other in function.inputs.values()]
                in ([None], [stored])
            ]
            ways = [
                *fitting,
                "--fit, which centre-crops or pads with N",
                f"a dataset of --length {length}",
            ]
            has = f"{stored:,}" if stored else "various lengths"
            raise InputError(
                f"{signature} takes {length:,} bp, and the dataset has {has}. "
                f"Use {'; or '.join(ways)}."
            )
        if length not in (None, stored):
            self.notes.tell(f"Each sequence is centre-cropped, or padded with N, to {length:,} bp.")
        return spec

    def _batch_size(self, spec: Tensor) -> int:
        fixed, asked = (spec.shape or (None,))[0], self.config.batch_size
        if fixed and asked not in (None, fixed):
            raise InputError(f"The model takes batches of {fixed}. Leave --batch-size out.")
        if not (length := _length_taken(spec) or self.dataset.schema.length):
            return 1  # padding to a common length could change a prediction
        return fixed or asked or min(max(_BATCH_BASES // length, 1), _LARGEST_BATCH)

    def _chosen(self, outputs: dict[str, Array], signature: str) -> dict[str, Array]:
        usable = {n: v for n, v in outputs.items() if v.dtype.kind in "biufV" and v.size}
        if not usable:
            raise InputError(f"{signature} has no numeric output with a row for each record.")
        for name in self.config.outputs:
            if name not in usable:
                raise InputError(
                    f"{signature} has no numeric output {quote(name)} with a row for each record."
                    f"{suggest(name, usable)} Give --outputs any of: {some(list(usable), 20)}."
                )
        offered = self._model.functions()[signature].outputs
        if not self.config.outputs and (others := sorted(offered.keys() - usable.keys())):
            self.notes.tell(f"Not stored, as they are no numbers for each record: {some(others)}.")
        return {name: usable[name] for name in self.config.outputs or usable}

    def _check_repeatable(self, first: dict[str, Array], again: dict[str, Array]) -> None:
        """Noise far too slight for validation to see could still swamp a variant's effect."""
        for name in first:
            one, other = (outputs[name].astype(np.float64) for outputs in (first, again))
            with np.errstate(invalid="ignore"):
                if np.abs(one - other).max() > _REPEATABLE * np.abs(one).max():
                    raise InputError(
                        f"The model gives another {quote(name)} each time that it is run. Export "
                        "it for inference, with no dropout or random shifts."
                    )

    def _tables(self, shapes: dict[str, tuple[int, ...]], length: int | None) -> list[tables.Table]:
        manifest = self.dataset.manifest
        found: list[tables.Table] = []
        if "alt_sequence" in self.dataset.schema.features:
            found.append(tables.VariantEffects({n: (s or (1,))[-1] for n, s in shapes.items()}))
        if outputs := self._comparable(shapes, length):
            found.append(tables.Correlations(outputs, [t.identifier for t in manifest.tracks]))
        if self.config.top_k:
            names = {len(words): words for words in list(manifest.classes.values())[:1]}
            classes = {
                output: names.get(shape[0]) or [str(n) for n in range(shape[0])]
                for output, shape in shapes.items()
                if len(shape) == 1
            }
            if not classes:
                raise InputError("--top-k needs an output of shape (batch, classes).")
            found.append(tables.TopClasses(classes))
        return found

    def _comparable(self, shapes: dict[str, tuple[int, ...]], length: int | None) -> list[str]:
        """The outputs that have the dataset's tracks, in bins that can be centred on its own."""
        if (target := self.dataset.schema.features.get("target")) is None:
            return []
        bins, tracks = (size or 0 for size in target.shape)
        outputs = [n for n, s in shapes.items() if s[1:] == (tracks,) and (s[0] - bins) % 2 == 0]
        width = self.dataset.schema.bin or 0
        outputs = [n for n in outputs if not length or shapes[n][0] * width <= length]  # else finer
        for name in outputs:
            if shapes[name][0] != bins:
                self.notes.warn(
                    f"{name} has {shapes[name][0]:,} bins, and the targets {bins:,}. The central "
                    f"ones are compared, which is right only if both are of "
                    f"{self.dataset.schema.bin} bp."
                )
        if not outputs:
            self.notes.tell("No output has the bins and tracks of the targets: no correlations.")
        return outputs


def _length_taken(spec: Tensor) -> int | None:
    """The bases that an input takes: None for any number, 0 if it takes no one-hot sequence."""
    if spec.shape is None:
        return None
    is_one_hot = len(spec.shape) == 3 and spec.shape[2] in (None, 4) and spec.dtype != "string"
    return spec.shape[1] if is_one_hot else 0
