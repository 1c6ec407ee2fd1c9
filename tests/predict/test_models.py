"""The same weights give the same scores in every kind of model."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import write_rows
from predict.linear import TABLE, build_variants, keras_model, scores_in, torch_model
from predict.test_scores import ALL, BY_HAND

from genobeam.predict import models

pytestmark = pytest.mark.filterwarnings("ignore")


def exported(path):
    torch = pytest.importorskip("torch")
    batch = torch.export.Dim("batch")
    example = (torch.zeros(2, 4, 16),)
    program = torch.export.export(torch_model().eval(), example, dynamic_shapes=[{0: batch}])
    torch.export.save(program, path.with_suffix(".pt2"))
    return path.with_suffix(".pt2")


def scripted(path):
    torch = pytest.importorskip("torch")
    torch.jit.script(torch_model()).save(path.with_suffix(".pt"))
    return path.with_suffix(".pt")


def function(path):
    pytest.importorskip("torch")
    return f"{Path(__file__).with_name('linear.py')}:torch_model"


def keras_channels_first(path):
    keras_model(channels_first=True).save(path.with_suffix(".keras"))
    return path.with_suffix(".keras")


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    return build_variants(tmp_path_factory.mktemp("variants"))


@pytest.fixture
def score(cli, variants, tmp_path):
    words = ["predict", variants, "--scores", ",".join(ALL), "--out", tmp_path / "out"]
    words += ["--targets", write_rows(tmp_path / "targets.txt", TABLE)]
    return lambda model, *flags: cli(*words, "--model", model, *flags)


@pytest.mark.parametrize("save", [keras_channels_first, exported, scripted, function])
def test_each_kind_of_model_gives_the_scores_worked_out_by_hand(score, cli, tmp_path, save):
    result = score(model := save(tmp_path / "model"), "--device", "cpu")
    assert result.status == 0, result.err
    assert "takes channels first" in result.err
    np.testing.assert_allclose(scores_in(tmp_path / "out", ALL), BY_HAND, atol=1e-6)
    assert cli("validate", tmp_path / "out", "--deep").status == 0
    assert cli("predict", "--model", model, "--describe", "--json").json["values"] == 48


def test_tensorflow_is_kept_off_the_gpu_of_a_pytorch_model(score, tmp_path, monkeypatch):
    """There may be no GPU here, so the model runs on the CPU whatever is asked."""
    model, hidden = scripted(tmp_path / "model"), []
    monkeypatch.setattr(models, "find_device", lambda name: "cpu")
    monkeypatch.setattr("tensorflow.config.set_visible_devices", lambda *a: hidden.append(a))
    assert score(model, "--device", "gpu").status == 0
    assert hidden == [([], "GPU")]


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_a_file_of_weights_is_never_unpickled(score, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    torch.save(Trap(), "zipped.pt2")
    Path("plain.pth").write_bytes(pickle.dumps(Trap()))
    for name in ("zipped.pt2", "plain.pth"):
        result = score(name)
        assert result.status == 2 and "torch.export.save" in result.err
    assert not Path("unpickled").exists()


MODULE = """
import pathlib, torch
class Either(torch.nn.Module):
    def forward(self, bases):
        return bases.flatten(1)[:, :12].reshape(-1, 4, 3) * float(pathlib.Path("k").read_text())
def either():
    return Either()
def loaded():
    model = torch.nn.Conv1d(4, 3, 4, stride=4)
    torch.nn.init.constant_(model.bias, float(pathlib.Path("k").read_text()))
    return model
def number():
    return 3
"""


def test_a_function_is_found_from_the_working_folder_and_its_weights_count(
    score, tmp_path, monkeypatch
):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_models", raising=False)
    Path("my_models.py").write_text(MODULE)
    Path("k").write_text("9")
    assert "--channels last or --channels first" in score("my_models:either").err
    assert "not a torch.nn.Module" in score("my_models:number").err
    assert "no module 'theirs'" in score("theirs:load").err
    assert "cannot use it here" in score("my_models:loaded", "--device", "gpu:99").err
    assert score("my_models:loaded").status == 0
    assert score("my_models:either", "--channels", "last").status == 2  # which unloads the other
    assert "is up to date" in score("my_models:loaded").out
    Path("k").write_text("8")
    assert "the model's weights is now" in score("my_models:loaded", "--device", "cpu").err
