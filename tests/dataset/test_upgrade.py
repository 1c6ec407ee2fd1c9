"""What an older manifest leaves out is filled in when its dataset is opened."""

import json
import shutil
from pathlib import Path

import pytest

import genobeam

OLDEST = Path(__file__).parents[1] / "fixtures/format-1/example"


def opened_with(folder, change):
    shutil.copytree(OLDEST, folder)
    content = json.loads((folder / "manifest.json").read_text())
    change(content)
    (folder / "manifest.json").write_text(json.dumps(content))
    return genobeam.open_dataset(folder)


def test_the_oldest_features_get_their_axes():
    assert '"axis"' not in (OLDEST / "manifest.json").read_text()
    dataset = genobeam.open_dataset(OLDEST)
    features, bins = dataset.metadata["schema"]["features"], dataset.length - 2 * dataset.crop
    assert {name: features[name]["axis"] for name in ("sequence", "target", "start")} == {
        "sequence": {"offset": 0, "step": 1, "count": dataset.length},
        "target": {"offset": dataset.crop, "step": dataset.bin, "count": bins // dataset.bin},
        "start": None,
    }


@pytest.mark.parametrize(
    ("options", "readings", "mirrored"),
    [
        ({}, {}, False),
        ({"mirror_strands": True}, {}, True),
        ({"anchor": "start"}, {}, True),
        ({}, {"genes.gtf": {"format": "GTF or GFF3, with starts from 1"}}, True),
    ],
)
def test_older_windows_were_mirrored_only_for_some_jobs(out, options, readings, mirrored):
    def change(content):
        content |= {"options": content["options"] | options, "readings": readings}

    assert opened_with(out, change).metadata["schema"]["mirrored"] is mirrored


@pytest.mark.parametrize(("is_older", "shuffled"), [(True, True), (False, False)])
def test_an_older_write_dataset_always_shuffled(out, is_older, shuffled):
    def change(content):
        content |= {"command": "WriteDataset", "shuffled": False}
        content["schema"] |= {} if is_older else {"mirrored": True}

    assert opened_with(out, change).metadata["shuffled"] is shuffled


def test_an_axis_that_is_off_centre_is_damage(out):
    def change(content):
        target, width = content["schema"]["features"]["target"], content["schema"]["bin"]
        target["axis"] = {"offset": 1, "step": width, "count": target["shape"][0]}

    with pytest.raises(genobeam.ValidationError, match="is damaged"):
        opened_with(out, change)
