"""The sequences that the published scripts give a model for a variant."""

import numpy as np

from genobeam import storage
from genobeam.commands.predict.calling import framed
from genobeam.commands.predict.scores.scorer import MOVED_ALT, MOVED_REF, Scorer
from genobeam.commands.predict.views import View
from genobeam.core.arrays import Array, Columns
from genobeam.dataset.manifest import Manifest, read_manifest
from genobeam.errors import InputError
from genobeam.inputs import genome
from genobeam.inputs.files import identify
from genobeam.records.encodings import ENCODINGS
from genobeam.records.schema import Record


def views_of(
    scorer: Scorer, variant: Record, stored: dict[str, Array], next_base: str
) -> dict[str, View]:
    """Returns each view that is scored, given the variant's stored one-hot sequences."""
    length, at = scorer.length, scorer.index
    removed, growth = len(variant["ref"]), len(variant["alt"]) - len(variant["ref"])
    known = np.concatenate([_reference(variant, stored), _one_hot(next_base)])
    extra = 0
    if scorer.indels == "centre":  # it fills a deletion from the genome, as far as the contig goes
        room = scorer.contigs[variant["chrom"]] - (variant["position"] - at + length)
        extra = max(min(-growth, room), 0)
    ref = framed(known, at - int(variant["position"] - variant["start"]), length + extra)
    alt = np.concatenate([ref[:at], _one_hot(variant["alt"]), ref[at + removed :]])
    ref, alt = (_fitted(scorer, allele) for allele in (ref, alt))
    views = {"sequence": View(ref), "alt_sequence": View(alt)}
    if growth and scorer.indels != "centre":
        if growth < 0:
            views[MOVED_REF] = View(ref, growth)
        if growth > 0 or scorer.genes or scorer.local:
            views[MOVED_ALT] = View(alt, -growth)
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
    found = genome.reader(fasta).fetch_all(variants["chrom"].tolist(), ends, ends + 1)
    return b"".join(found).decode().upper()


def first_build(dataset: Manifest) -> Manifest:
    """Follows a converted dataset back to its source, as far as that is still there unchanged."""
    if dataset.command == "convert" and storage.exists((source := dataset.inputs["source"]).path):
        is_unchanged = identify(source.path).has_hash(source.hash)
        if is_unchanged and (earlier := read_manifest(storage.parent(source.path))):
            return first_build(earlier)
    return dataset


def deleted(variants: Columns) -> Array:
    """How many fewer bases each ALT has than its REF, or 0."""
    ref, alt = (np.strings.str_len(variants[name]) for name in ("ref", "alt"))
    return np.asarray(ref - alt).clip(0)


def _reference(variant: Record, stored: dict[str, Array]) -> Array:
    """The stored reference and, for a deletion, the bases after it that the stored ALT shows."""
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
