"""manifest.json: what a dataset holds and where it came from. It is written last."""

import datetime
import json
import re
from contextlib import suppress
from functools import lru_cache
from importlib import metadata
from itertools import zip_longest
from typing import Annotated, Any, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from genobeam import storage
from genobeam.arrays import Array, Columns
from genobeam.dataset import layout
from genobeam.dataset.changes import Changes, option_change
from genobeam.errors import InputError, ValidationError, Warnings, some
from genobeam.inputs.contigs import full_names
from genobeam.records.schema import Schema
from genobeam.storage import cache
from genobeam.tracks.spec import TrackSpec, TransformName
from genobeam.version import __version__
from genobeam.windows.homology.audit import NearCopies
from genobeam.windows.leakage import Leak

FORMAT = 2
"""Raise it when an earlier release would misread what is stored."""
RULES = 1
"""The version of the rules that turn a job into records. Raise it when they give other records."""
_LIBRARIES = (
    "apache-beam",
    "h5py",
    "isal",
    "numpy",
    "pybigtools",
    "pyfaidx",
    "tensorflow",
    "zlib-ng",
)

FileName = Annotated[str, Field(pattern=r"^(\w[\w.-]*/)*\w[\w.-]*$")]
"""A name that cannot lead out of the dataset's folder."""


class FileInfo(BaseModel):
    """A file of the dataset, with what shows that it is whole."""

    file: FileName
    size: NonNegativeInt
    sha256: str | None
    """None in a dataset that Basenji wrote."""
    ends: str | None = None
    """Of a large shard file, the SHA-256 of its two ends, by which readers tell it from others."""


class ShardInfo(FileInfo):
    """A shard: its main file, its split and its number of records."""

    split: str
    records: NonNegativeInt
    parts: list[FileInfo] = []
    """Its other files: a TFRecord shard's index, or a Zarr shard's other arrays."""

    @property
    def all_files(self) -> list[FileInfo]:
        """The main file and the others."""
        return [self, *self.parts]


class InputInfo(BaseModel):
    """An input file, as it was when the dataset was made."""

    path: str
    size: int
    hash: str


class Identity(BaseModel):
    """All that decides a dataset's content."""

    command: str
    fingerprint: str
    options: dict[str, Any]
    inputs: dict[str, InputInfo]
    decisions: dict[str, str] | None = None
    """What else shapes the records, such as a file's suffix. The oldest datasets record none."""
    rules: int | None = None
    """`RULES`, when the dataset was made. Older datasets record none."""

    @classmethod
    def of(
        cls,
        command: str,
        options: dict[str, Any],
        inputs: dict[str, InputInfo],
        decisions: dict[str, str],
    ) -> Self:
        """Returns the identity of a job, with its fingerprint."""
        # An option with no value is left out, so that adding one changes no fingerprint.
        values = {name: value for name, value in options.items() if value is not None}
        hashes = {role: info.hash for role, info in inputs.items()}
        return cls(
            command=command,
            fingerprint=cache.key(RULES, command, values, hashes, decisions)[:16],
            options=options,
            inputs=inputs,
            decisions=decisions,
            rules=RULES,
        )

    def changes_since(self, old: "Identity") -> str:
        """Says how an earlier job differs from this one."""
        if old.command != self.command:
            return f"it came from genobeam {old.command}"
        if old.rules != self.rules:
            age = "an earlier" if (old.rules or 0) < RULES else "a later"
            return f"it was made by {age} genobeam, whose rules may give other records"
        changes = [
            option_change(name, old.options[name], value)
            for name, value in self.options.items()
            if old.options.get(name, value) != value
        ]
        for role in old.inputs | self.inputs:
            before, now = old.inputs.get(role), self.inputs.get(role)
            if before is None or now is None:
                changes.append(f"the input {role} was {'added' if now else 'removed'}")
            elif before.hash != now.hash:
                changes.append(f"the content of {role} ({now.path}) changed")
        then, today = old.decisions or {}, self.decisions or {}
        for subject in then | today:
            if subject not in today:
                changes.append(f"{_subject(subject)} is no longer {then[subject]}")
            elif today[subject] != then.get(subject):
                changes.append(f"{_subject(subject)} is now {today[subject]}")
        return some(changes, 8) or "its options differ"


class Manifest(Identity):
    """The content of manifest.json."""

    model_config = ConfigDict(populate_by_name=True)

    format: int = FORMAT
    record_schema: Schema = Field(alias="schema")
    container: str = "tfrecord"
    compression: str
    shard_records: int | None = None
    """In a container that needs one size, the records of every shard but a split's last."""
    splits: dict[str, NonNegativeInt]
    """Records in each split, in the order of sequences.bed."""
    genomes: dict[str, dict[str, NonNegativeInt]] = {}
    """In a dataset of several genomes, the records that each has in each split."""
    folds: dict[str, list[str]] = {}
    """Where folds were held out, the splits that make up each of train, valid and test."""
    predecessor: str | None = None
    """In a series, the fingerprint of the version whose splits it keeps."""
    built: datetime.datetime | None = None
    """In a series, when the run that made it started. No other dataset holds a time."""
    changes: Changes | None = None
    """In a series, how it differs from the version before it."""
    empty_tracks: list[int] | None = None
    """In a series, the positions of the tracks that are zero in every record."""
    shuffled: bool = False
    """Whether each split is known to be stored in a random order."""
    classes: dict[str, list[str]] = {}
    label_names: list[str] = []
    """The label columns, in the order of the label's values."""
    tracks: list[TrackSpec] = []
    """The rows of the targets table. `tracks_of` gives those of one feature."""
    transform: TransformName | None = None
    saturated: list[int] = []
    """For each track, the bins that were held to float16's range."""
    track_settings: dict[str, Any] = {}
    """In a converted dataset, what its first build said of bins and values."""
    random_n: bool = False
    """Records may hold a random base for each N, as Basenji's one-hot ones did for a time."""
    contigs: dict[str, int] = {}
    """The lengths of the contigs that have windows, kept or dropped. A library lists none."""
    dropped: dict[str, int] = {}
    bad_rows: int = 0
    """How many of the dropped are rows that --skip-bad-rows set aside."""
    leakage: list[Leak] = []
    homology: NearCopies | None = None
    """None where the splits were not searched for near-copies."""
    readings: dict[str, dict[str, str]] = {}
    """How each input was read: by its path, what was decided about each subject."""
    arguments: list[str] = []
    """The words after `genobeam` of a command that makes this dataset. Some have no command."""
    warnings: list[str] = []
    warning_codes: list[str] = []
    """The code of each warning, in the same order."""
    versions: dict[str, str] = {}
    shards: list[ShardInfo] = []
    files: list[FileInfo] = []
    lists_every_file: bool = Field(default=True, exclude=True)
    """False for baskerville's Zarr groups, which have a file for each row."""

    def tracks_of(self, name: str) -> list[TrackSpec]:
        """Returns the tracks in a feature's channels, with `strand_pair` counted among those."""
        own = self.record_schema.features[name].tracks
        tracks = self.tracks[own.start : own.stop]
        if not own.start:
            return tracks
        return [t.model_copy(update={"strand_pair": t.strand_pair - own.start}) for t in tracks]

    def contig_names(self, rows: Columns) -> Array:
        """Returns each record's contig as `contigs` and the side files name it."""
        return full_names(rows) if self.genomes else rows["chrom"]

    def dump(self) -> bytes:
        """Returns the content of manifest.json."""
        content = {"format": self.format} | self.model_dump(mode="json", by_alias=True)
        return json.dumps(content, indent=1).encode() + b"\n"

    def statistics(self) -> bytes:
        """Returns the content of statistics.json, with Basenji's keys."""
        schema = self.record_schema
        target = schema.features["target"] if "target" in schema.targets else None
        content = {
            "num_targets": len(target.tracks if target else self.tracks),
            "seq_length": schema.length,
            "seq_1hot": schema.encoding == "index",  # Basenji's flag reads backwards
            "pool_width": target.axis.step if target and target.axis else schema.bin,
            "crop_bp": schema.crop,
            "target_length": target.shape[0] if target else 0,
            **{f"{split}_seqs": count for split, count in self.splits.items()},
        }
        return json.dumps(content, indent=4).encode() + b"\n"

    @property
    def coded_warnings(self) -> Warnings:
        """The code of each warning, by its text."""
        return dict(zip_longest(self.warnings, self.warning_codes, fillvalue="other"))

    def with_warnings(self, warnings: Warnings) -> "Manifest":
        """Returns a copy that has these warnings in place of its own."""
        changed = {"warnings": list(warnings), "warning_codes": list(warnings.values())}
        return self.model_copy(update=changed)

    @property
    def spares_train(self) -> bool:
        """Whether some splits share bases, and yet train shares none with a held-out one."""
        train = {*self.folds.get("train", ["train"])} & self.splits.keys()
        kinds = {(leak.split in train) == (leak.other in train) for leak in self.leakage}
        return bool(train) and kinds == {True}

    @property
    def shard_bytes(self) -> int | None:
        """The size of the records on disk, if every file is listed."""
        if not self.lists_every_file:
            return None
        return sum(info.size for shard in self.shards for info in shard.all_files)

    @property
    def all_files(self) -> list[FileInfo]:
        """The files of the shards, and all others that have a checksum."""
        return [*(info for shard in self.shards for info in shard.all_files), *self.files]

    def file_names(self) -> set[str]:
        """Returns the names of all of the dataset's files."""
        return {info.file for info in self.all_files} | {layout.MANIFEST, layout.REPORT}


def read_manifest(folder: str) -> Manifest | None:
    """Reads a folder's manifest, whichever release wrote it. Returns None if it has none."""
    path = storage.join(folder, layout.MANIFEST)
    try:
        content = json.loads(storage.read(path))
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{folder} is in format {version}, which needs a later genobeam.")
        return Manifest.model_validate(upgrade(content))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, pydantic.ValidationError):
        raise ValidationError(
            f"{path} is damaged, or is not genobeam's. Restore it, or build in another folder."
        ) from None


_BEHAVIOUR_BY_NAME = {
    "sequence": {"per": "base", "channels": "bases", "role": "sequence"},
    "alt_sequence": {"per": "base", "channels": "bases", "role": "sequence"},
    "target": {"per": "bin", "channels": "tracks"},
    "umap": {"per": "bin"},
    "label": {"role": "label"},
}


def upgrade(manifest: dict[str, Any]) -> dict[str, Any]:
    """Fills in the keys that an older manifest.json lacks, in place, and returns it.

    All that is known of older manifests is here. A feature with no `axis` gets the one that its
    `per` implies when the schema is parsed.
    """
    with suppress(KeyError, TypeError, AttributeError):  # damaged, which parsing then reports
        schema = manifest["schema"]
        for name, feature in schema["features"].items():
            if "per" not in feature:
                feature |= _BEHAVIOUR_BY_NAME.get(name, {})
        if "mirrored" not in schema and manifest["command"] == "WriteDataset":
            manifest["shuffled"] = True  # it could not yet keep the order of `PlanWindows`
        schema.setdefault("mirrored", _was_mirrored(manifest))
        if manifest.get("rules") is None and manifest["command"] == "build":
            manifest["shuffled"] = not {"intervals", "variants"} & manifest["inputs"].keys()
        if manifest.get("decisions") is None and manifest.get("transform") is not None:
            manifest["track_settings"] = {"clip": "hard"} | manifest.get("track_settings", {})
        if not manifest.get("label_names") and "label" in schema["features"]:
            manifest["label_names"] = _label_names(manifest)
    return manifest


def _was_mirrored(manifest: dict[str, Any]) -> bool:
    """Windows were mirrored on request, at an anchor, and for genes."""
    options, readings = manifest["options"], manifest.get("readings", {}).values()
    is_genes = any(reading.get("format", "").startswith("GTF") for reading in readings)
    return bool(options.get("mirror_strands") or options.get("anchor") or is_genes)


def _label_names(manifest: dict[str, Any]) -> list[str]:
    """Returns the columns that --label-column named, if they account for the label's values."""
    count = (manifest["schema"]["features"]["label"]["shape"] or [1])[0]
    names = list(map(str, manifest["options"].get("label_column") or ()))
    if len(names) != count:
        names = list(dict.fromkeys(name for given in names for name in _columns_in(given)))
    return names if len(names) == count else []


def _columns_in(given: str) -> list[str]:
    """Returns `4-6` as 4, 5 and 6, and anything else as it is."""
    ends = re.fullmatch(r"([0-9]{1,6})-([0-9]{1,6})", given)
    numbers = range(int(ends[1]), int(ends[2]) + 1) if ends else ()
    return list(map(str, numbers)) or [given]


@lru_cache(maxsize=1)
def library_versions() -> dict[str, str]:
    """Returns the versions of genobeam and of the libraries that shape its files."""
    versions = {"genobeam": __version__}
    for name in _LIBRARIES:
        for found in metadata.distributions(name=name):
            versions[name] = found.version
    return versions


_SUBJECTS = {
    "feature": "the feature {}",
    "model": "the model's {}",
    "intervals": "the {} of --intervals",
    "splits_from": "the {} of --splits-from",
    "tracks": "the hash of the tracks' names and rules",
    "source": "the hash of the source's {}",
    "genome": "the name of the genome",
    "records": "the hash of the records",
    "windows": "the fingerprint of PlanWindows",
}


def _subject(key: str) -> str:
    """Words a key of `Identity.decisions`, such as `model.weights`."""
    kind, _, name = key.partition(".")
    return _SUBJECTS[kind].format(name) if kind in _SUBJECTS else key
