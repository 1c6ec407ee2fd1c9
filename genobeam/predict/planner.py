"""Plans `predict`."""

from functools import cached_property
from typing import Any

import numpy as np

from genobeam.arrays import TEXT, Array, Columns, Ints
from genobeam.dataset import layout, plan_file
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError
from genobeam.inputs.files import InputFile
from genobeam.jobs.derived import DatasetPlanner
from genobeam.jobs.plan import Plan
from genobeam.jobs.source import Source
from genobeam.predict import tables
from genobeam.predict.calling import Caller
from genobeam.predict.fitting import choose_outputs, make_caller
from genobeam.predict.models import FromFunction, Model, find_model
from genobeam.predict.options import PredictConfig
from genobeam.predict.score_plan import make_scorer, model_facts
from genobeam.predict.source import PredictSource, holds, next_bases
from genobeam.predict.tables import ScoreFiles
from genobeam.tracks.table import read_targets


class PredictPlanner(DatasetPlanner[PredictConfig]):
    @cached_property
    def _model(self) -> Model:
        return find_model(self.config.model, self.config.device)

    def _identify(self, name: str, path: str) -> dict[str, InputFile]:
        return self._model.inputs() if name == "model" else super()._identify(name, path)

    def _decide(self) -> dict[str, str]:
        facts = model_facts(self.config, self.dataset.manifest) if self.config.scores else {}
        if isinstance(self._model, FromFunction):
            facts["weights"] = self._model.loaded.weights
        subjects = {"weights": "the hash of the model's weights"}
        found = {subjects.get(name, f"the model's {name}"): str(v) for name, v in facts.items()}
        return super()._decide() | found

    def source_of(self, manifest: Manifest, rows: Columns) -> Source:
        if self.config.scores and manifest.rules is None:
            raise InputError(
                "--deep cannot derive these scores again: an earlier genobeam made them, and they "
                "differ from the published scripts'. Validate without --deep, or score again."
            )
        return super().source_of(manifest, rows)

    def plan(self) -> Plan:
        self._check_source()
        dataset, old, numbers = self.dataset, self.dataset.manifest, self._numbers()
        source, sample = self._source(numbers)
        rows = self._rows(numbers)
        changes = {"record": "Example", "bin": None}
        schema = dataset.schema.model_copy(
            update={**changes, "features": source.features() | self._carried(rows)}
        )
        with np.errstate(over="ignore"):
            pieces = [values.astype(np.float16).tobytes() for values in sample]
        return self._finish(
            schema,
            rows,
            source,
            {layout.DROPPED: lambda: [self._dropped()]},
            [(len(piece), [piece]) for piece in pieces],
            plan_file.dropped_of(dataset),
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

    def _source(self, numbers: Ints) -> tuple[PredictSource, list[Array]]:
        """With the model's outputs for the first record."""
        config, dataset, notes = self.config, self.dataset, self.notes
        sample = self._first_sequence(int(numbers[0]))
        caller = make_caller(self._model, config, dataset.schema.length, sample, notes)
        shifts = config.shifts or (0,)
        if max(map(abs, shifts)) >= (caller.length or dataset.schema.length or np.inf):
            raise InputError("--shifts would move the whole sequence out of the model's input.")
        table = read_targets(config.targets, notes, needs_files=False) if config.targets else None
        outputs = choose_outputs(caller, config, table, dataset.manifest, sample, notes)
        shapes = {name: values.shape for name, values in outputs.items()}
        is_wide = config.float32 or dataset.schema.target_dtype == "float32"
        dtypes = {
            name: "float32" if is_wide or not holds("float16", values) else "float16"
            for name, values in outputs.items()
        }
        source = PredictSource(
            dataset, numbers, self._watched(), caller, shifts, config.top_k or 0, shapes, dtypes
        )
        if config.scores:
            variants = self._variants(numbers)
            ((name, values),) = outputs.items()
            scorer = make_scorer(
                caller, config, table, dataset.manifest, variants, (name, values), notes
            )
            source.scorer, source.tables = scorer, [ScoreFiles(scorer)]
            source.next_bases = next_bases(scorer, dataset.manifest, variants)
            if (kept := (caller.kept or {}).get(name)) is not None:
                shapes[name] = (*values.shape[:-1], len(kept))
            source.shapes = shapes if config.keep_predictions else {}
        else:
            source.tables = self._tables(shapes, caller)
        return source, list(outputs.values())

    def _variants(self, numbers: Ints) -> Columns:
        """Their places and alleles: from the dataset's plan if that has them, else its records."""
        dataset = self.dataset
        known = dataset.coordinates | plan_file.rows_of(dataset)
        if "position" not in known:
            kinds: dict[str, np.dtype[Any]] = {
                "position": np.dtype(np.int64),
                "ref": TEXT,
                "alt": TEXT,
            }
            parts = [
                {name: np.array(batch[name], kind) for name, kind in kinds.items()}
                for batch in dataset.batches(range(int(numbers[-1]) + 1))
            ]
            known |= {name: np.concatenate([part[name] for part in parts]) for name in kinds}
        return {name: column[numbers] for name, column in known.items()}

    def _first_sequence(self, number: int) -> Array:
        dataset, schema = self.dataset, self.dataset.schema
        if not schema.sequences:
            raise InputError(
                f"{dataset.folder} holds predictions, and no sequence to predict from."
            )
        if self.config.scores and not schema.features.keys() >= {"alt_sequence", "position"}:
            raise InputError(
                f"--scores needs variants, and {dataset.folder} has none. Make a dataset of them "
                "with genobeam build --variants."
            )
        (first,) = dataset.records(range(number, number + 1))
        return schema.codec.decode(first["sequence"], schema.length or int(first["length"]))

    def _tables(
        self, shapes: dict[str, tuple[int, ...]], caller: Caller
    ) -> list[tables.OutputTable]:
        manifest, target = self.dataset.manifest, self.dataset.schema.target
        found: list[tables.OutputTable] = []
        if "alt_sequence" in self.dataset.schema.features:
            found.append(tables.VariantEffects({n: (s or (1,))[-1] for n, s in shapes.items()}))
        if target and (outputs := self._comparable(shapes, caller)):
            identifiers = [track.identifier for track in manifest.tracks]
            found.append(tables.Correlations(outputs, identifiers, target))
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

    def _comparable(self, shapes: dict[str, tuple[int, ...]], caller: Caller) -> list[str]:
        """The outputs that have the dataset's tracks, in bins that can be centred on its own."""
        schema, tracks = self.dataset.schema, len(self.dataset.manifest.tracks)
        bins, width, length = schema.bins or 0, schema.bin or 0, caller.length or schema.length or 0

        def has_the_width(name: str, count: int) -> bool:
            if self.config.bin:
                return self.config.bin == width
            is_same = count == bins and length == schema.length
            return is_same or caller.has_bins_of(name, width, length, count)

        outputs = [
            name
            for name, shape in shapes.items()
            if shape[1:] == (tracks,) and (shape[0] - bins) % 2 == 0 and shape[0] * width <= length
            if has_the_width(name, shape[0])
        ]
        for name in outputs:
            if shapes[name][0] != bins:
                self.notes.tell(
                    f"{name} has {shapes[name][0]:,} bins of {width:,} bp, and the targets have "
                    f"{bins:,}. The central ones are compared."
                )
        if not outputs:
            self.notes.tell(
                "There are no correlations, since no output is known to have the tracks and the "
                f"bins of the targets. If one has those tracks and bins, give --bin {width}."
            )
        return outputs
