"""Makes the records of `predict`: a model's outputs for each record of a dataset."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Columns
from genobeam.dataset.manifest import Manifest, read_manifest
from genobeam.dataset.output import Output
from genobeam.errors import GenobeamError, InputError, quote
from genobeam.inputs import genome
from genobeam.inputs.files import identify
from genobeam.jobs.derived import Originals, check_carried
from genobeam.jobs.source import FeatureSource, MakesFiles, Shard
from genobeam.predict import plain
from genobeam.predict.calling import Caller, ModelInput, Outputs, Predicted, Views, framed
from genobeam.predict.scores import MOVED_ALT, MOVED_REF, Scorer
from genobeam.predict.tables import OutputTable, Tables
from genobeam.records import batches
from genobeam.records.batches import Batch
from genobeam.records.encodings import ENCODINGS
from genobeam.records.schema import Record, StoredFeature
from genobeam.validation.checks import Check

PREFIXES = {"sequence": "prediction/", "alt_sequence": "alt_prediction/"}
EFFECT, RANKING = "effect/", "top_k/"


@dataclass
class Predictions(FeatureSource):
    """A model's outputs for each original, and what follows from them: effects, ranks, scores."""

    originals: Originals
    caller: Caller
    shifts: tuple[int, ...]
    top_k: int
    shapes: dict[str, tuple[int, ...]]
    """One record's shape, for each output that is stored."""
    dtypes: dict[str, str]
    """How each of them is stored."""
    scorer: Scorer | None = None
    next_bases: str = ""
    """For each variant, if its scores need it, the base that follows its stored ones."""
    tables: list[OutputTable] = field(default_factory=list)

    def features(self) -> dict[str, StoredFeature]:
        """Returns the features that it makes."""
        features = self.scorer.features() if self.scorer else {}
        for output, shape in self.shapes.items():
            for sequence in self.originals.dataset.schema.sequences:
                stored = StoredFeature.array(self.dtypes[output], *shape)
                features[PREFIXES[sequence] + output] = stored
            if "alt_sequence" in self.originals.dataset.schema.features:
                features[EFFECT + output] = StoredFeature.array("float32", *(shape[-1:] or (1,)))
            if count := self._ranked(shape):
                features[RANKING + output] = StoredFeature(
                    type="int64", dtype="int64", shape=(count,)
                )
        return features

    def _ranked(self, shape: tuple[int, ...]) -> int:
        return min(self.top_k, shape[0]) if len(shape) == 1 else 0

    def make(self, shard: Shard, made: Iterator[Batch]) -> Iterator[Batch]:
        views = Views(self.caller, self.shifts)
        numbers = self.originals.numbers[shard.first : shard.first + shard.count].tolist()
        originals = zip(numbers, chain.from_iterable(map(batches.rows, made)), strict=True)
        while batch := list(islice(originals, self.caller.batch_size)):
            records, found = [], views.predict([self._views(*each) for each in batch])
            for (number, original), predicted in zip(batch, found, strict=True):
                records.append(original | self._predictions(predicted, number))
                if self.scorer:
                    records[-1] |= self._scores(self.scorer, original, predicted, number)
            yield batches.of(records)

    @contextmanager
    def checker(self, shard: Shard, deep: bool) -> Iterator[Check]:
        def inputs(index: int) -> tuple[Record, dict[str, str]]:
            original = find(index)
            names = self.originals.dataset.schema.sequences
            letters = {name: self.originals.proven_letters(original, name) for name in names}
            if self.scorer:
                place = shard.first + index
                last = self.next_bases[place : place + 1]
                letters = plain.alleles(self.scorer, original, letters, last)
            return original, letters

        def in_batches() -> Iterator[tuple[Record, dict[str, str], plain.Alone]]:
            for first in range(0, shard.count, size := self.caller.batch_size):
                some = list(map(inputs, range(first, min(first + size, shard.count))))
                alone = plain.Alone(self.caller)
                wanted = [(each, 0) for _, letters in some for each in letters.values()]
                for original, letters in some:
                    moves = plain.moves(self.scorer, original) if self.scorer else []
                    wanted += [(letters[name], moved) for name, moved in moves]
                alone.prepare(wanted, self.shifts)
                yield from ((original, letters, alone) for original, letters in some)

        def check(index: int, record: Record) -> None:
            # A sampled record is run alone, which shows a model that mixes a batch's records.
            original, letters, alone = (
                next(every) if deep else (*inputs(index), plain.Alone(self.caller))
            )
            check_carried(record, original, set())
            for name in letters if self.shapes else ():
                stored = {output: record[PREFIXES[name] + output] for output in self.shapes}
                alone.check(letters[name], self.shifts, stored)
            if scorer := self.scorer:
                plain.check(
                    scorer,
                    record,
                    letters,
                    self.shifts,
                    lambda bases, shift: alone.predict(bases, shift)[scorer.output],
                )

        self.caller.model.reserve_device()
        every = in_batches()
        with self.originals.finder(shard, deep) as find:
            yield check

    def accumulator(self, shards: Sequence[Shard], output: Output) -> MakesFiles:
        """Returns what gathers the `tables` over all records."""
        return Tables(self.tables, shards, self.originals.records, output)

    def _views(self, number: int, original: Record) -> dict[str, ModelInput]:
        schema = self.originals.dataset.schema
        length = schema.length or int(original["length"])
        stored = {name: schema.codec.decode(original[name], length) for name in schema.sequences}
        if self.scorer:
            place = int(self.originals.numbers.searchsorted(number))
            return views_of(self.scorer, original, stored, self.next_bases[place : place + 1])
        self._check_variant_is_seen(number, original)
        return {name: ModelInput(one_hot) for name, one_hot in stored.items()}

    def _check_variant_is_seen(self, number: int, original: Record) -> None:
        if "position" in original and (length := self.caller.length):
            offset = self.caller.offset(int(original["end"] - original["start"]))
            if not 0 <= original["position"] - original["start"] + offset < length:
                raise InputError(
                    f"--fit crops away the variant of {self.originals.describe(number)}, whose "
                    "window was shifted. Build the variants with --edge pad, and near the middle."
                )

    def _scores(self, scorer: Scorer, variant: Record, predicted: Predicted, number: int) -> Record:
        by_view = {name: [each[scorer.output] for each in own] for name, own in predicted.items()}
        found = scorer.score(variant, by_view)
        for name, values in found.items():
            if not np.isfinite(values).all():
                raise GenobeamError(
                    f"The {name} of {self.originals.describe(number)} is NaN or infinite. The "
                    "model predicts that or, under a logarithm, -1 or less. Choose other --scores "
                    "or --tracks."
                )
        return found

    def _predictions(self, predicted: Predicted, number: int) -> Record:
        record: Record = {}
        for output, shape in self.shapes.items():
            values = {}
            for name in self.originals.dataset.schema.sequences:
                given = _mean(predicted[name], output)
                values[name] = given.astype(np.float32)
                if problem := _problem(given, shape, self.dtypes[output]):
                    raise GenobeamError(
                        f"For the {name} of {self.originals.describe(number)}, the model's output "
                        f"{quote(output)} {problem}, or choose other --outputs."
                    )
                record[PREFIXES[name] + output] = values[name].astype(self.dtypes[output])
            if count := self._ranked(shape):  # before rounding, which could make ties
                record[RANKING + output] = np.argsort(-values["sequence"], kind="stable")[:count]
            if "alt_sequence" in values:  # before rounding, which could swamp a small effect
                change = values["alt_sequence"].astype(np.float64) - values["sequence"]
                record[EFFECT + output] = change.reshape(-1, *(shape[-1:] or (1,))).sum(axis=0)
        return record


def _mean(by_shift: list[Outputs], output: str) -> Array:
    if len(by_shift) == 1:
        return by_shift[0][output]
    return np.asarray(np.mean([each[output] for each in by_shift], axis=0, dtype=np.float32))


def holds(dtype: str, values: Array) -> bool:
    """Tells whether a type of float keeps these values finite, and whole numbers exact."""
    with np.errstate(over="ignore"):
        stored = values.astype(np.float32, copy=False).astype(dtype, copy=False)
    return bool((stored == values if values.dtype.kind in "iu" else np.isfinite(stored)).all())


def _problem(values: Array, shape: tuple[int, ...], dtype: str) -> str | None:
    if values.shape != shape:
        return f"has the shape {values.shape}, where another record's had {shape}. Mend the model"
    if holds(dtype, values):
        return None
    if holds("float32", values):
        return "has a value that float16 cannot hold. Give --float32"
    return "is NaN or infinite, or a number that float32 cannot hold. Mend the model"


def views_of(
    scorer: Scorer, variant: Record, stored: dict[str, Array], next_base: str
) -> dict[str, ModelInput]:
    """Returns each view that is scored, given the variant's stored one-hot sequences."""
    length, at = scorer.length, scorer.index
    removed, growth = len(variant["ref"]), len(variant["alt"]) - len(variant["ref"])
    known = np.concatenate([_reference(variant, stored), _one_hot(next_base)])
    extra = 0
    if scorer.indels == "centre":  # it fills a deletion from the genome, as far as the contig goes
        bases_left = scorer.contigs[variant["chrom"]] - (variant["position"] - at + length)
        extra = max(min(-growth, bases_left), 0)
    ref = framed(known, at - int(variant["position"] - variant["start"]), length + extra)
    alt = np.concatenate([ref[:at], _one_hot(variant["alt"]), ref[at + removed :]])
    ref, alt = (_fitted(scorer, allele) for allele in (ref, alt))
    views = {"sequence": ModelInput(ref), "alt_sequence": ModelInput(alt)}
    if growth and scorer.indels != "centre":
        if growth < 0:
            views[MOVED_REF] = ModelInput(ref, growth)
        if growth > 0 or scorer.genes or scorer.local:
            views[MOVED_ALT] = ModelInput(alt, -growth)
    return views


def next_bases(scorer: Scorer, dataset: Manifest, variants: Columns) -> str:
    """Returns the base that follows each variant's stored ones, or "" if none is needed.

    By default `build` puts a variant one base further right than the scripts do, so their window
    ends with a base that only the genome has.
    """
    stored = dataset.record_schema.length or 0
    if stored < scorer.length:  # --fit pads with N
        return ""
    first = variants["position"] - scorer.index
    contig_ends = np.array([scorer.contigs[name] for name in variants["chrom"].tolist()])
    lacking = np.minimum(first + scorer.length, contig_ends) - variants["end"]
    advice = f"Build the variants with --variant-index {stored // 2 - 1}."
    if (first.clip(0) < variants["start"]).any() or lacking.max() > 1:
        raise InputError(
            f"A score needs its variant at index {scorer.index} of the model's input, and the "
            f"dataset's windows lack bases that would then be in it. {advice}"
        )
    if lacking.max() < 1:
        return ""
    problem = "A score needs one base beyond each of the dataset's windows"
    if (recorded := first_build(dataset).inputs.get("fasta")) is None:
        raise InputError(f"{problem}, and the dataset does not name its genome. {advice}")
    try:
        fasta = identify(recorded.path)
    except InputError as error:
        raise InputError(f"{problem}, from its genome. {error} {advice}") from None
    if not fasta.has_hash(recorded.hash):
        raise InputError(f"{problem}, from {fasta.path}, which has changed. {advice}")
    ends = variants["end"] + deleted(variants)
    found = genome.reader(fasta).fetch_all(variants["chrom"], ends, ends + 1)
    return b"".join(found).decode().upper()


def first_build(dataset: Manifest) -> Manifest:
    """Follows a converted dataset back to its source, as far as that is still there unchanged."""
    if dataset.command == "convert" and storage.exists((source := dataset.inputs["source"]).path):
        is_unchanged = identify(source.path).has_hash(source.hash)
        if is_unchanged and (earlier := read_manifest(storage.parent(source.path))):
            return first_build(earlier)
    return dataset


def deleted(variants: Columns) -> Array:
    """Returns how many fewer bases each ALT has than its REF, or 0."""
    ref, alt = (np.strings.str_len(variants[name]) for name in ("ref", "alt"))
    return np.asarray(ref - alt).clip(0)


def _reference(variant: Record, stored: dict[str, Array]) -> Array:
    """Returns the stored reference and, for a deletion, the further bases that its ALT shows."""
    sequence, at = stored["sequence"], int(variant["position"] - variant["start"])
    ref, alt = variant["ref"], variant["alt"]
    if len(ref) <= len(alt):
        return sequence
    restored = np.concatenate([_one_hot(ref), stored["alt_sequence"][at + len(alt) :]])
    return np.concatenate([sequence, restored[len(sequence) - at :][: len(ref) - len(alt)]])


def _fitted(scorer: Scorer, allele: Array) -> Array:
    """Cuts or pads an allele to the model's length: at both ends if centred, else at the right."""
    left = int((scorer.length - len(allele)) / 2) if scorer.indels == "centre" else 0
    fitted = framed(allele, left, scorer.length)
    if scorer.script == "borzoi":
        fitted[~fitted.any(axis=1)] = 0.25
    return fitted


def _one_hot(letters: str) -> Array:
    codec = ENCODINGS["uint8"]
    return codec.decode(codec.encode(letters.encode()), len(letters))
