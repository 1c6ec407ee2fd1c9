"""Programs keep working, and datasets keep opening."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import build, one_hot, raw_records

import genobeam
import genobeam.transforms
from genobeam.options.build import BuildConfig
from genobeam.options.convert import ConvertConfig
from genobeam.pipeline.cli.main import parsers
from genobeam.predict.options import PredictConfig
from genobeam.reading.options import ReadOptions

HERE = Path(__file__).parent
FROZEN = HERE / "fixtures/format-1"
EXPECTED = {
    f"{path.parent.name}/{kind}": splits
    for path in sorted(HERE.glob("fixtures/format-*/expected.json"))
    for kind, splits in json.loads(path.read_text()).items()
}
LISTED = (HERE / "public_api.txt").read_text().splitlines()


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{name}{inspect.Signature(bare)}"


def public_api(dataset):
    for module in (genobeam, genobeam.transforms):
        for name in module.__all__:
            value = getattr(module, name)
            if isinstance(value, type) and issubclass(value, Exception):
                yield f"{module.__name__}.{name} exits {value.exit_status}"
            elif value is not BuildConfig:
                yield signature(f"{module.__name__}.{name}", value)
    for name, value in inspect.getmembers(dataset):
        if not name.startswith("_"):
            label = f"Dataset.{name}"
            yield signature(label, value) if callable(value) else label
    yield from (f"reader option {name}={value!r}" for name, value in vars(ReadOptions()).items())
    for model in (BuildConfig, ConvertConfig, PredictConfig):
        for name, field in model.model_fields.items():
            default = "" if field.is_required() else f"={field.default!r}"
            yield f"{model.command} option {name}{default}"
    for command, parser in parsers()[1].items():
        yield from (f"genobeam {command} {flag}" for flag in parser.flags)


def test_the_public_api_is_the_snapshot():
    offered = sorted(public_api(genobeam.open_dataset(FROZEN / "example")))
    assert offered == LISTED


@pytest.mark.parametrize("kind", EXPECTED)
def test_a_dataset_of_every_format_opens_whole(cli, kind, tmp_path):
    stored = HERE / "fixtures" / kind
    assert cli("validate", stored).status == 0
    assert cli("convert", stored, "--out", tmp_path / "again").status == 0
    for folder in (stored, tmp_path / "again"):
        dataset = genobeam.open_dataset(folder)
        assert dataset.splits == {split: len(rows) for split, rows in EXPECTED[kind].items()}
        for split, rows in EXPECTED[kind].items():
            for record, row in zip(dataset.numpy(split), rows, strict=True):
                assert record.keys() == row.keys()
                for name, value in row.items():
                    np.testing.assert_array_equal(
                        record[name], one_hot(value) if "sequence" in name else value
                    )


def test_the_same_inputs_give_the_same_records_but_older_rules_are_not_up_to_date(tmp_path):
    frozen = genobeam.open_dataset(FROZEN / "tiled").metadata
    out = shutil.copytree(FROZEN / "tiled", tmp_path / "out")
    job = {"fasta": FROZEN / "inputs/genome.fa", "out": out, **frozen["options"]}
    with pytest.raises(genobeam.InputError, match=r"an earlier genobeam.*--overwrite"):
        build(**job)
    assert build(**job, overwrite=True).metadata["fingerprint"] != frozen["fingerprint"]
    for split in frozen["splits"]:
        assert raw_records(out, split) == raw_records(FROZEN / "tiled", split)


def test_a_later_format_is_refused_in_plain_words(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 3}')
    with pytest.raises(genobeam.InputError, match="needs a later genobeam"):
        genobeam.open_dataset(tmp_path)
