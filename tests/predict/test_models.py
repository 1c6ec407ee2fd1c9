"""The same weights give the same scores in every kind of model."""

import os
import pickle
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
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


@pytest.fixture
def any_device_is_the_cpu(monkeypatch):
    """There may be no GPU here, so the model runs on the CPU whatever is asked."""
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(models, "find_device", lambda name: torch.device("cpu"))


def test_tensorflow_is_kept_off_the_gpu_of_a_pytorch_model(
    score, tmp_path, monkeypatch, any_device_is_the_cpu
):
    model, hidden = scripted(tmp_path / "model"), []
    monkeypatch.setattr("tensorflow.config.set_visible_devices", lambda *a: hidden.append(a))
    assert score(model, "--device", "gpu").status == 0
    assert hidden == [([], "GPU")]


def rounds_by_batch():
    """Like a GPU, it gives slightly different values in a batch of another size."""
    model = torch_model()
    model.register_forward_hook(lambda _, given, found: found + 0.01 * len(found))
    return model


def rounds_by_row():
    """Like a GPU with 16-bit floats, it gives slightly different values in each row of a batch."""
    model = torch_model()
    model.register_forward_hook(lambda _, given, found: found + (0 * found + 0.01).cumsum(0))
    return model


@pytest.mark.parametrize("model", ["rounds_by_batch", "rounds_by_row"])
def test_on_a_gpu_rounding_does_not_pass_for_an_effect(
    score, tmp_path, any_device_is_the_cpu, model
):
    result = score(f"{__file__}:{model}", "--device", "gpu", "--batch-size", "4")
    assert result.status == 0, result.err
    found = scores_in(tmp_path / "out", ["SUM"])[..., 0]
    np.testing.assert_allclose(found, np.array(BY_HAND)[..., ALL.index("SUM")], atol=1e-5)


def test_both_alleles_are_rounded_alike_on_a_gpu_that_tensorflow_takes_unasked(
    score, tmp_path, monkeypatch
):
    real = models._tensorflow_function

    def rounding_by_batch(*arguments):
        function = real(*arguments)
        return replace(
            function,
            call=lambda batch: {n: v + 0.01 * len(v) for n, v in function.call(batch).items()},
        )

    monkeypatch.setattr(models, "_tensorflow_function", rounding_by_batch)
    monkeypatch.setattr("tensorflow.config.get_visible_devices", lambda kind=None: ["GPU:0"])
    result = score(keras_channels_first(tmp_path / "model"), "--batch-size", "4")
    assert result.status == 0, result.err
    found = scores_in(tmp_path / "out", ["SUM"])[..., 0]
    np.testing.assert_allclose(found, np.array(BY_HAND)[..., ALL.index("SUM")], atol=1e-5)


def test_on_a_gpu_calls_take_turns_in_full_precision(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *where: tensor)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    running, seen = [], []

    def observe(module, given):
        running.append(1)
        time.sleep(0.01)
        seen.append((len(running), torch.backends.cudnn.allow_tf32))
        running.pop()

    (module := torch_model()).register_forward_pre_hook(observe)
    call = models._loaded_module(module, torch.device("cuda")).functions["forward"].call
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, np.zeros((4, 1, 4, 16), np.float32)))
    assert seen == [(1, False)] * 4
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("CUDA out of memory. Tried to allocate 745.06 GiB.", "Lower --batch-size"),
        ("Expected all tensors to be on the same device, but found cuda:0 and cpu!", "traced on"),
        ("No CUDA GPUs are available", "traced on"),
    ],
)
def test_a_gpus_error_within_torchscript_gets_advice(score, tmp_path, message, advice):
    torch = pytest.importorskip("torch")

    class Fails(torch.nn.Module):
        def forward(self, bases):
            assert bases.dim() == 0, self.message
            return bases

    (model := Fails()).message = message
    torch.jit.script(model).save(tmp_path / "model.pt")
    assert advice in score(tmp_path / "model.pt").err


def test_an_export_from_a_gpu_is_explained_where_there_is_none(score, tmp_path, monkeypatch):
    with (
        zipfile.ZipFile(exported(tmp_path / "model")) as source,
        zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b'"type": "cpu"', b'"type": "cuda"'))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "was exported on a GPU" in score(tmp_path / "gpu.pt2").err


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
