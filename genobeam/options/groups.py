"""The groups of options that several commands share."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from genobeam import limits
from genobeam.dataset.containers import CONTAINERS
from genobeam.errors import InputError, quote
from genobeam.options.kinds import (
    PYTHON_ONLY,
    ROWS,
    RUNNING,
    SPLITS,
    START,
    STORAGE,
    TRACKS,
    WINDOW_SIZE,
    WINDOWS,
    AnyCase,
    Options,
    Path,
    Paths,
    Real,
    TextEncoding,
    Whole,
    flag,
    option,
)
from genobeam.records.compression import Compression
from genobeam.tracks.spec import (
    DEFAULT_TRANSFORM,
    ClipRule,
    Count,
    TargetType,
    TransformName,
    read_shift,
)
from genobeam.windows import leakage as overlap
from genobeam.windows.homology import audit
from genobeam.windows.homology.search import DEFAULT_IDENTITY, LOWEST_IDENTITY, SHORTEST

if TYPE_CHECKING:
    ContainerName = str
else:
    ContainerName = Literal[tuple(CONTAINERS)]


ENCODING_HELP = (
    "How the sequence is stored: one-hot as uint8, float32, float16 or packed bits, as an "
    "index from 0 to 4 for each base, or as the FASTA's own letters, with their case."
)
DEFAULT_FORMAT = next(iter(CONTAINERS))
CLUSTER_LISTS = (
    "job_extra_directives",
    "job_directives_skip",
    "job_script_prologue",
    "worker_extra_args",
)
"""The keys of `cluster_option` that may be repeated."""


def pairs(value: object) -> list[Any]:
    """Reads KEY=VALUE texts, from one, a list, or a mapping whose values may be lists."""
    if isinstance(value, Mapping):
        lists = {key: item if isinstance(item, list) else [item] for key, item in value.items()}
        value = [f"{key}={item}" for key, items in lists.items() for item in items]
    return list(value) if isinstance(value, list | tuple) else [value]


def key_of(pair: object) -> str:
    """Returns the key of a KEY=VALUE text, with underscores for dashes."""
    return str(pair).partition("=")[0].strip().replace("-", "_")


def _pair(text: str) -> str:
    if not re.fullmatch(r"[^=\n\r]+=[^\n\r]+", text):
        raise ValueError(f"{quote(text)} is not KEY=VALUE on one line")
    return text


Pairs = Annotated[tuple[Annotated[str, AfterValidator(_pair)], ...], BeforeValidator(pairs)]


def runner_values(value: object) -> dict[str, tuple[str, ...]]:
    """Reads the values of each of Beam's options. No error shows one, since it may be a secret."""
    if not isinstance(value, Mapping) or any("=" in str(name) for name in value):
        raise ValueError("it takes a mapping, with lines such as 'region: us-central1' under it")
    return {
        str(name).lstrip("-").replace("-", "_"): tuple(
            map(str, item if isinstance(item, list | tuple) else [item])
        )
        for name, item in value.items()
    }


class JobOptions(Options):
    """What every command that writes a dataset takes."""

    out: Path | None = option(
        None,
        (START, "DIR"),
        "The folder to write. Its name may contain {date} and {fingerprint}.",
        "output",
    )
    compression: Annotated[Compression, AnyCase] = option(
        "zlib", (STORAGE, "KIND"), "How shards are compressed."
    )
    compression_level: Whole | None = option(
        None,
        (STORAGE, "N"),
        "Compress with zlib at this level, from 1 to 9, instead of the fast default.",
        ge=1,
        le=9,
    )
    records_per_shard: Whole | None = option(
        None,
        (STORAGE, "N"),
        "How many records go in each shard. The default depends on their size.",
        ge=1,
        le=limits.WINDOWS,
    )
    overwrite: bool = option(
        False,
        (RUNNING, ""),
        "Replace a dataset that was made from other inputs or options, or by a function of your "
        "own.",
        "run",
    )
    accept_changes: bool = option(
        False,
        (RUNNING, ""),
        "Make a new version `latest` even if it lost a track, has a track that became empty, or "
        "lost over a fifth of a split's records.",
        "run",
    )
    workers: Whole | None = option(
        None,
        (RUNNING, "N"),
        "How many tasks run at once. The default is the number of usable cores, as far as "
        "memory allows, or 32 on a cluster.",
        "run",
        ge=1,
        le=4096,
    )
    cluster: Annotated[Literal["slurm", "lsf", "sge", "pbs"], AnyCase] | None = option(
        None, (RUNNING, "KIND"), "Run the workers as jobs of this batch scheduler.", "run"
    )
    cluster_option: Pairs = option(
        (),
        (RUNNING, "KEY=VALUE"),
        "An option for the scheduler's jobs, such as queue=cpu or walltime=04:00:00. It may be "
        "repeated.",
        "run",
        repeats="listed",
        needs="cluster",
    )
    runner: str | None = option(
        None,
        (PYTHON_ONLY, ""),
        "One of Beam's runners, such as DataflowRunner. Beam's --runner flag overrides it.",
        "run",
        excludes="cluster",
    )
    runner_option: Annotated[dict[str, tuple[str, ...]], BeforeValidator(runner_values)] | None = (
        option(
            None,
            (PYTHON_ONLY, ""),
            "Beam's options for that runner, each by the name of its flag, which overrides it.",
            "run",
        )
    )
    scratch: Path | None = option(
        None,
        (RUNNING, "DIR"),
        "Where to keep binned tracks, for this and later builds. The default is the cache, or on "
        "a cluster a temporary folder in the output.",
        "output",
    )
    shared_paths: bool = option(
        False,
        (RUNNING, ""),
        "Allow local paths on a cluster whose workers all see the same files.",
        "run",
    )
    wait: bool = option(
        True, (RUNNING, ""), "Exit as soon as a cluster has accepted the job.", "run"
    )
    lease_seconds: Whole = option(
        900,
        (RUNNING, "N"),
        "On a cluster or an object store, how long a run may be silent before another can take "
        "over its output.",
        "run",
        ge=1,
        le=10**7,
    )

    @property
    def runs_users_code(self) -> bool:
        """Whether records come from a function, which may read what no fingerprint covers."""
        return False

    def arguments(self) -> list[str]:
        """Returns the words of a command that makes the same dataset, but for its `--out`."""
        names = [*self.named("input"), *self.named("content")]
        values, words = self.model_dump(mode="json", include=set(names)), [self.command]
        for name in filter(self.is_set, names):
            value, about = values[name], self.about(name)
            if name == "source":
                words.insert(1, value)
            elif isinstance(value, bool):
                words.append(flag(name if value else f"no_{name}"))
            else:
                texts = list(map(str, value if isinstance(value, list) else [value]))
                if about.repeats != "listed":
                    texts = [about.separator.join(texts)]
                for text in texts:
                    words += [f"{flag(name)}={text}"] if text[:1] == "-" else [flag(name), text]
        return words

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        keys = list(map(key_of, self.cluster_option))
        for key in keys:
            if keys.count(key) > 1 and key not in CLUSTER_LISTS:
                raise InputError(f"--cluster-option {key} is given twice, and takes one value.")
        if self.runner_option and not self.runner:
            raise InputError("runner_option has no effect without runner. Name one beside it.")
        if self.compression == "none" and self.compression_level is not None:
            raise InputError("--compression-level has no effect with --compression none.")
        return self


class FormatOptions(JobOptions):
    """The choice of a container, for a command that also has `encoding`."""

    format: Annotated[ContainerName, AnyCase] = option(
        DEFAULT_FORMAT,
        (STORAGE, "NAME"),
        "The container of the records. With parquet, the sequence is text, and Hugging Face's "
        "load_dataset opens the folder.",
    )

    @model_validator(mode="before")
    @classmethod
    def _settle_encoding(cls, values: dict[str, Any]) -> dict[str, Any]:
        return with_encoding(values)

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        given = [name for name in ("compression", "compression_level") if self.is_set(name)]
        if given and len(CONTAINERS[self.format].compressions) == 1:
            raise InputError(f"{flag(given[0])} has no effect with --format {self.format}.")
        return self


def with_encoding(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the options as given, with the encoding that their format calls for."""
    container = CONTAINERS.get(str(values.get("format")).strip().lower())
    if container is None or container.encoding is None:
        return values
    if str(values.get("encoding") or container.encoding).strip().lower() != container.encoding:
        raise InputError(
            f"--format {container.name} stores sequence in the {container.encoding} encoding. "
            "Leave --encoding out."
        )
    return values | {"encoding": container.encoding}


class TrackOptions(Options):
    """What every command that can bin tracks takes."""

    targets: Paths | None = option(
        None,
        (START, "TRACKS"),
        "The tracks to predict: a table like Basenji's targets.txt, a folder, a pattern such as "
        "'*.bw', or track files.",
        "input",
        repeats="listed",
        excludes="variants variable_length",
    )
    clip: Annotated[ClipRule, AnyCase] | None = option(
        None,
        (TRACKS, "RULE"),
        "How to read the targets table's clip column. The default is hard, but soft under the "
        "basenji2 transform if there is no clip_soft column.",
        needs="targets",
    )
    count: Annotated[Count, AnyCase] | None = option(
        None,
        (TRACKS, "WHAT"),
        "What to count in reads or fragments: shifted cut sites, unshifted 5' ends, or every "
        "aligned base.",
        needs="targets",
    )
    cut_shift: Annotated[tuple[int, int], BeforeValidator(read_shift)] | None = option(
        None,
        (TRACKS, "F/R"),
        "Count cut sites, moving the 5' ends of forward and reverse reads by this much. Give +4/-4 "
        "for ATAC-seq reads, or 0/+1 for 10x fragments, to equal ChromBPNet.",
        separator="/",
        needs="targets",
    )
    min_mapq: Whole | None = option(
        None,
        (TRACKS, "N"),
        "Count only reads with at least this mapping quality.",
        ge=0,
        le=255,
        needs="targets",
    )
    cells: Path | None = option(
        None,
        (TRACKS, "TABLE"),
        "A table of barcodes and clusters. Each fragments, BAM or CRAM file then gives a track "
        "for each cluster.",
        "input",
        needs="targets",
    )
    depth: Real | None = option(
        None,
        (TRACKS, "N"),
        "Scale each track, or both strands of a pair together, to this total over the genome.",
        gt=0,
        needs="targets",
    )
    blacklist: Path | None = option(
        None,
        (TRACKS, "BED"),
        "Regions of artefacts, where coverage is limited to the window's baseline.",
        "input",
        needs="targets negatives",
    )
    unmappable: Path | None = option(
        None,
        (TRACKS, "BED"),
        "Regions where reads cannot be mapped, whose bins are marked as unmappable.",
        "input",
        excludes="variable_length",
    )
    unmappable_clip: Real = option(
        1.0,
        (TRACKS, "F"),
        "Limit each unmappable bin to this quantile of its window's bins.",
        ge=0,
        le=1,
        needs="unmappable",
    )
    target_dtype: Annotated[TargetType, AnyCase] | None = option(
        None,
        (TRACKS, "NAME"),
        "How targets are stored. The default is float16 if it holds them. Asking for float16 "
        "limits them to 65,504.",
        needs="targets",
    )
    decimals: Whole | None = option(
        None,
        (TRACKS, "N"),
        "Round targets to this many decimal places, so that they compress better.",
        ge=0,
        le=10,
        needs="targets",
    )
    interpolate: bool = option(
        False,
        (TRACKS, ""),
        "Fill a track's uncovered bases by linear interpolation, instead of with 0.",
        needs="targets",
    )
    bit_compatible: bool = option(
        False,
        (TRACKS, ""),
        "Round as baskerville does, to match its values exactly.",
        needs="targets",
    )
    aliases: Path | None = option(
        None,
        (ROWS, "FILE"),
        "Other names for the contigs: UCSC's chromAlias, an NCBI assembly report, or two columns.",
        "input",
    )
    text_encoding: TextEncoding | None = option(
        None,
        (ROWS, "NAME"),
        "The encoding of text inputs that are not UTF-8, such as cp1250 or shift-jis.",
    )
    skip_bad_rows: bool = option(
        False,
        (ROWS, ""),
        "Leave out rows that cannot be used, and list them in dropped.tsv.",
    )

    @property
    def target_paths(self) -> tuple[str, ...]:
        """All that --targets names."""
        return (self.targets,) if isinstance(self.targets, str) else self.targets or ()

    @model_validator(mode="after")
    def _check_tracks(self) -> Self:
        if self.is_set("unmappable_clip") and not self.targets:
            raise InputError("--unmappable-clip has no effect without --targets.")
        if self.bit_compatible and self.target_dtype == "float32":
            raise InputError("--bit-compatible stores float16. Leave --target-dtype out.")
        return self


class BinOptions(TrackOptions):
    """Tracks, with the bins that they are pooled into."""

    crop: Whole = option(
        0,
        (WINDOWS, "BP"),
        "Base pairs at each end of a window that have sequence but no targets.",
        ge=0,
        excludes="variable_length",
    )
    bin: Whole = option(128, (TRACKS, "BP"), "Bin width in base pairs.", **WINDOW_SIZE)
    transform: Annotated[TransformName, AnyCase] = option(
        DEFAULT_TRANSFORM,
        (TRACKS, "NAME"),
        "Whose formulas to use for pooling, scaling and clipping coverage into targets.",
    )


class LeakageOptions(Options):
    """What every command that can make a training split takes."""

    leakage: Annotated[overlap.Policy, AnyCase] | None = option(
        None,
        (SPLITS, "ACTION"),
        "What to do when windows of two splits overlap. By default, a training window that "
        "overlaps a held-out one is dropped. drop also separates valid from test and fold from "
        "fold, and warn keeps every window.",
    )
    homology: Annotated[audit.Policy, AnyCase] = option(
        "group",
        (SPLITS, "ACTION"),
        "What to do about nearly identical sequence. group keeps it together in the splits that "
        "genobeam makes, and drops the training side in yours. drop only drops, between any two "
        "splits. warn keeps every window, and off skips the search.",
    )
    homology_length: Whole | None = option(
        None,
        (SPLITS, "BP"),
        "Length of the shortest near-copy to look for. The default is "
        "10,000 bp or half the window, whichever is less.",
        ge=SHORTEST,
        le=limits.WINDOW_LENGTH,
    )
    homology_identity: Real = option(
        DEFAULT_IDENTITY,
        (SPLITS, "F"),
        "The lowest sequence identity that counts as a near-copy, from 0.8 to 1.",
        ge=LOWEST_IDENTITY,
        le=1,
    )

    def resolved(self) -> dict[str, Any]:
        options = super().resolved()
        if self.homology in ("warn", "off"):  # the two give the same records, at any thresholds
            del options["homology_length"], options["homology_identity"]
            options["homology"] = "warn"
        return options

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        for name in ("homology_length", "homology_identity"):
            if self.homology == "off" and self.is_set(name):
                raise InputError(f"{flag(name)} has no effect with --homology off.")
        return self


class FromDatasetOptions(JobOptions):
    """What every command that starts from a dataset takes."""

    source: Path = option(
        ..., (START, "DATASET"), "A dataset that genobeam, Basenji or baskerville wrote.", "input"
    )
