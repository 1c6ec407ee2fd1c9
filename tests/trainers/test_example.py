import runpy
import sys
from contextlib import suppress
from pathlib import Path

from helpers import build
from trainers.ranks import on_two_ranks

from genobeam.demo import simulate

EXAMPLE = Path(__file__).parents[2] / "examples/train_torch.py"


def test_a_killed_run_resumes_with_the_batches_and_losses_of_an_unbroken_one(tmp_path):
    for name, content in simulate().items():
        (tmp_path / name).write_bytes(content)
    folds = build(config=tmp_path / "job.yaml", folds=8, out=tmp_path / "folds")

    def train(name, *flags, kill_when=None):
        def run(rank):
            sys.argv = ["", folds.path, "--fold=3", "--epochs=2", f"--log={tmp_path / name}"]
            sys.argv += map(str, flags)
            with suppress(SystemExit):  # two epochs may not be enough to learn
                runpy.run_path(str(EXAMPLE), run_name="__main__")

        on_two_ranks(run, tmp_path, kill_when)
        return [lines(name, rank) for rank in (0, 1)]

    def lines(name, rank):
        path = tmp_path / f"{name}.{rank}"
        return path.read_text().splitlines() if path.exists() else []

    unbroken = train("unbroken")
    in_second_epoch = len(unbroken[0]) // 2 + 13
    checkpoint = ("--checkpoint", tmp_path / "run.pt")
    killed = train("killed", *checkpoint, kill_when=lambda: lines("killed", 0)[in_second_epoch:])
    resumed = train("resumed", *checkpoint)

    assert unbroken[0] != unbroken[1]
    for whole, before, after in zip(unbroken, killed, resumed, strict=True):
        saved = len(whole) - len(after)
        assert in_second_epoch - 10 <= saved <= len(before) < len(whole)
        assert before[:saved] + after == whole
