"""Features of the user's own."""

import functools
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import NO_SPLITS, build, manifest, one_hot, opposite, shard_bytes, window

import genobeam
from genobeam import Feature, InputError
from genobeam.user_functions import digest

EXAMPLE = Path(__file__).parents[2] / "examples/custom_feature.py"
AUGMENTED = {"length": 24, "shift": 5, "reverse_complement": True}


def positions(record):
    """Each base's place on its contig, from 1, in the record's direction."""
    places = np.arange(record["start"], record["end"], dtype=np.int32) + 1
    return places[::-1] if record["strand"] == "-" else places


def read(dataset, reader, **options):
    if reader == "torch":
        pytest.importorskip("torch")
    for record in getattr(dataset, reader)("train", **options):
        values = {name: np.asarray(value) for name, value in record.items()}
        for name in ("chrom", "strand"):
            text = values[name].item()
            values[name] = text.decode() if isinstance(text, bytes) else text
        yield values


@pytest.fixture(scope="module")
def dataset(inputs, tmp_path_factory):
    features = {
        "place": Feature("int32", per="base", make=positions),
        "alleles": Feature(
            "float32", 4, "base", lambda w: one_hot(w["sequence"].decode()), channels="bases"
        ),
        "bin_place": Feature("int32", per="bin", make=lambda w: positions(w).reshape(-1, 4).min(1)),
        "gc": Feature("float32", make=lambda w: w["sequence"].count(b"C") / 40),
        "depth": Feature("float16", per="base", make=lambda w: np.ones(40, np.float16)),
        "note": Feature("string", make=lambda w: w["name"].upper()),
    }
    rows = {name: inputs[name] for name in ("fasta", "intervals")}
    out = tmp_path_factory.mktemp("features") / "out"
    return build(**rows, out=out, length=40, bin=4, stranded=True, features=features, **NO_SPLITS)


@pytest.mark.parametrize("reader", ["numpy", "tensorflow", "torch"])
def test_features_are_flipped_shifted_and_cropped_with_their_sequence(dataset, bases, reader):
    moves = set()
    for record in read(dataset, reader, **AUGMENTED):
        letters = window(bases[record["chrom"]], record["start"], record["end"])
        expected = one_hot(opposite(letters) if record["strand"] == "-" else letters)
        np.testing.assert_array_equal(record["sequence"], expected)
        np.testing.assert_array_equal(record["alleles"], expected)
        np.testing.assert_array_equal(record["place"], positions(record))
        first = record["start"] // 50 * 50
        bins = np.arange(first + 8, first + 32, 4) + 1
        assert record["bin_place"].tolist() == sorted(bins, reverse=record["strand"] == "-")
        moves.add((record["start"] - first, record["strand"] == "+-"[first // 50 % 2]))
    assert len({shift for shift, _ in moves}) > 3 and len({kept for _, kept in moves}) == 2


def test_the_example_gives_one_dataset_both_ways(inputs, bases, tmp_path, monkeypatch):
    example = {"__name__": "example"}
    exec(EXAMPLE.read_text().replace("LENGTH = 1024", "LENGTH = 20"), example)
    monkeypatch.setattr(genobeam, "build", functools.partial(genobeam.build, workers=1))
    built = example["with_build"](inputs["fasta"], tmp_path / "built")
    windows = [
        {name: record[name] for name in ("chrom", "start", "end")} | {"split": split}
        for split in built.splits
        for record in built.numpy(split)
    ]
    piped = example["with_beam"](inputs["fasta"], windows, tmp_path / "piped")
    assert shard_bytes(tmp_path / "built") == shard_bytes(tmp_path / "piped")
    for record in piped.numpy("train", reverse_complement="always"):
        letters = bases[record["chrom"]][record["start"] : record["end"]].upper()
        assert record["cpg"][::-1].tolist() == [letters[at : at + 2] == "CG" for at in range(20)]


def test_every_command_takes_features_and_none_runs_their_code(cli, dataset, inputs, tmp_path):
    assert cli("validate", dataset.path, "--deep").status == 0
    assert "per base" in cli("inspect", dataset.path).out
    assert "CHR" in cli("inspect", dataset.path, "--record", "train:0").out
    assert "depth[0]" in Path(dataset.path, "report.html").read_text()
    assert "depth[1]" not in Path(dataset.path, "report.html").read_text()
    assert cli("convert", dataset.path, "--out", tmp_path / "a", "--encoding", "index").status == 0
    converted = genobeam.open_dataset(tmp_path / "a")
    pairs = zip(*(d.numpy("train", **AUGMENTED) for d in (dataset, converted)), strict=True)
    for old, new in pairs:
        np.testing.assert_equal(old, new)
    wider = ["--length", 60, "--fasta", inputs["fasta"]]
    result = cli("convert", dataset.path, "--out", tmp_path / "b", *wider)
    assert result.status == 2 and "cannot widen place" in result.err


@pytest.mark.parametrize(
    ("dtype", "value", "words"),
    [
        (
            "float16",
            np.zeros(99, np.float16),
            r"has the shape \(99,\), and is declared with \(100,\)",
        ),
        ("float16", np.zeros(100), "is float64, and is declared as float16"),
        ("int8", [0.5] * 100, "is float64, and is declared as int8"),
        ("int8", [300] * 100, "has a whole number that int8 cannot hold"),
        ("float16", [1e6] * 100, "has a value that is NaN or infinite"),
        ("float32", None, "is NoneType"),
    ],
)
def test_a_wrong_value_names_the_feature_and_the_window(inputs, out, dtype, value, words):
    features = {"mine": Feature(dtype, per="base", make=lambda window: value)}
    with pytest.raises(InputError, match=rf"'mine' of the window chr\d:\d+-\d+ {words}"):
        build(fasta=inputs["fasta"], out=out, length=100, features=features, **NO_SPLITS)


def test_faults_in_the_function_or_the_declaration_are_named(inputs, out):
    options = {"fasta": inputs["fasta"], "out": out, "length": 100, **NO_SPLITS}
    lock = threading.Lock()
    for features, words in [
        ({"mine": Feature("int64", make=lambda w: w["no"])}, "'mine' failed on the window.*'no'"),
        ({"mine": Feature("int64", make=lambda w: lock.locked())}, "cannot be sent to workers"),
        ({"mine": Feature("int64")}, "needs make="),
        ({"start": Feature("int64", make=len)}, "cannot be called 'start'"),
    ]:
        with pytest.raises(InputError, match=words):
            build(**options, features=features)
    for wrong in ({"per": "window"}, {"shape": (0,)}, {"channels": "bases"}, {"make": 3}):
        with pytest.raises(InputError, match=next(iter(wrong))):
            Feature("float32", **wrong)


def test_a_changed_function_or_file_is_not_up_to_date(inputs, out, tmp_path):
    def again(number):
        feature = Feature("int64", make=lambda window: number, files=[tmp_path / "read"])
        build(fasta=inputs["fasta"], out=out, length=100, features={"n": feature}, **NO_SPLITS)
        return (out / "manifest.json").stat().st_mtime_ns

    (tmp_path / "read").write_text("a")
    assert again(1) == again(1)
    with pytest.raises(InputError, match="the feature n is now"):
        again(2)
    (tmp_path / "read").write_text("b")
    with pytest.raises(InputError, match="the content of feature n 0"):
        again(1)
    assert "lambda" not in str(manifest(out))


PROGRAM = """
import functools, numpy as np
SCALE, TABLE, NAMES = 2, np.arange(5000), {"a", "b", "c"}
@functools.lru_cache
def helper(x): return x + 1
class Tool:
    def __init__(self): self.depth = 3
    def use(self): return self.depth * 7
tool = Tool()
def make(window, bias=5):
    return [helper(SCALE) for _ in NAMES], TABLE, tool.use(), np.sum, bias
"""


def digest_of(program):
    exec(program, scope := {"__name__": "__main__"})
    return digest(scope["make"])


@pytest.mark.parametrize(
    "change",
    [
        "= 2,:= 4,",
        "5000):5000)[::-1]",
        '"c":"d"',
        "x + 1:x - 1",
        "= 3:= 4",
        "* 7:* 8",
        "=5:=6",
        "sum:max",
    ],
)
def test_a_function_changes_with_all_that_it_refers_to(change):
    old, _, new = change.partition(":")
    assert digest_of(PROGRAM.replace(old, new, 1)) != digest_of(PROGRAM)
    assert digest_of("\n# moved down\nunused = 1" + PROGRAM) == digest_of(PROGRAM)


def test_a_module_beside_the_script_reaches_workers_and_is_up_to_date(inputs, tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM + "def size(w): return len(make(w)[0])")
    (tmp_path / "job.py").write_text(
        "import sys, genobeam, mine\n"
        "features = {'n': genobeam.Feature('int64', make=lambda window: mine.size(window))}\n"
        "for _ in range(2):\n"
        "    d = genobeam.build(fasta=sys.argv[1], out=sys.argv[2], length=50, workers=2,\n"
        "                       features=features, format='parquet')\n"
        "print({int(record['n']) for record in d.numpy('train')})\n"
    )
    command = [sys.executable, tmp_path / "job.py", inputs["fasta"], tmp_path / "out"]
    for _ in range(2):  # each process orders sets in its own way
        done = subprocess.run(command, capture_output=True, text=True, cwd="/")
        assert done.stdout == "{3}\n", done.stderr


def test_a_workers_death_is_noticed_while_a_child_of_its_task_lives(inputs, tmp_path):
    note = str(tmp_path / "children")

    def die(window):
        with open(note, "a") as file:
            print(subprocess.Popen(["sleep", "100"]).pid, file=file)
        os._exit(3)

    features = {"n": genobeam.Feature("int64", make=die)}
    with pytest.raises(genobeam.GenobeamError, match="exited with status 3"):
        build(fasta=inputs["fasta"], out=tmp_path / "out", length=50, workers=2, features=features)
    with open(note) as file:
        for pid in file:
            child = psutil.Process(int(pid))
            assert child.status() != psutil.STATUS_ZOMBIE
            child.kill()


@pytest.mark.parametrize(
    ("program", "old", "new"),
    [
        ("import re; m = re.compile('CG'); make = lambda w: m.findall(w)", "CG", "TA"),
        ("import numpy; op = numpy.log1p; make = lambda w: op(w)", "log1p", "sqrt"),
        ("import types; m = types.MappingProxyType({1: 2}); make = lambda w: m[w]", "2", "3"),
        ("make = lambda w: make.k; make.k = 2", "2", "3"),
    ],
)
def test_a_function_changes_with_objects_that_do_not_pickle_themselves(program, old, new):
    assert digest_of(program) == digest_of(program) != digest_of(program.replace(old, new))


@pytest.fixture
def lookup(inputs, tmp_path):
    """A table, and a build whose feature reads it unknown to genobeam."""
    table = tmp_path / "table"

    def make(window):
        return int(table.read_text().split()[window["chrom"] == "chr2"])

    def values(**options):
        features = {"value": Feature("int64", make=make)}
        options |= {"fasta": inputs["fasta"], "length": 100, "max_n": 1, "features": features}
        dataset = build(out=tmp_path / "out", valid=0, test="chr2", **options)
        return [{int(r["value"]) for r in dataset.numpy(split)} for split in ("train", "test")]

    return table, values


def test_overwrite_calls_make_again(lookup, caplog):
    table, values = lookup
    table.write_text("1 2")
    assert values() == [{1}, {2}]
    table.write_text("3 4")
    assert values() == [{1}, {2}]
    assert "your function made no record" in caplog.text
    assert values(overwrite=True) == [{3}, {4}]


def test_overwrite_keeps_no_shard_that_make_filled_in_a_broken_run(lookup, tmp_path):
    table, values = lookup
    table.write_text("1 oops")
    with pytest.raises(InputError, match="oops"):
        values()
    assert (tmp_path / "out/tfrecords/train-0.tfr").exists()
    table.write_text("3 4")
    assert values(overwrite=True) == [{3}, {4}]
