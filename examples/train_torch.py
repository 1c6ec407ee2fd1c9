"""Trains a tiny PyTorch model on the demo's labels and tracks, and checks that it has learnt.

genobeam demo
python examples/train_torch.py [genobeam-demo]

On a dataset of folds, on two ranks, and so that the same command resumes it after a kill:

torchrun --nproc-per-node 2 examples/train_torch.py folds --fold 0 --checkpoint run.pt
"""

import argparse
import os
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.data import DistributedSampler

import genobeam

EPOCHS = 6
BATCH_SIZE = 32
STEPS_BETWEEN_CHECKPOINTS = 10
INPUTS = {"channels_first": True, "features": ["sequence", "label", "target"]}


class Model(nn.Module):
    """Finds motifs; the label is whether one occurs, and the tracks are where."""

    def __init__(self, dataset):
        super().__init__()
        self.motifs = nn.Sequential(
            nn.Conv1d(4, 32, 11, padding="same"),
            nn.MaxPool1d(dataset.bin),
            nn.BatchNorm1d(32),
            nn.ReLU(),
        )
        self.label = nn.Linear(32, len(next(iter(dataset.classes.values()))))
        self.target = nn.Conv1d(32, len(dataset.tracks), 5, padding="same")

    def forward(self, sequence):
        bins = self.motifs(sequence - 0.25)
        return self.label(bins.amax(dim=2)), functional.softplus(self.target(bins))


def train(model, dataset, arguments, rank, ranks):
    records = dataset.records("train", reverse_complement=True, **INPUTS)
    sampler = DistributedSampler(records, ranks, rank)
    # This DataLoader tells the sampler and the records each epoch, and has a state to save.
    loader = genobeam.torch_loader(records, batch_size=BATCH_SIZE // ranks, sampler=sampler)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        step = load(arguments.checkpoint, parts)
        print(f"Resuming after step {step}")
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model)

    for epoch in range(step // len(loader), arguments.epochs):
        for batch in loader:
            label, target = model(batch["sequence"])
            loss = functional.poisson_nll_loss(target, batch["target"], log_input=False)
            loss += 0.1 * functional.cross_entropy(label, batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if arguments.log:
                with open(f"{arguments.log}.{rank}", "a") as log:
                    print(step, zlib.crc32(batch["sequence"].numpy()), loss.item(), file=log)
            if arguments.checkpoint and rank == 0 and step % STEPS_BETWEEN_CHECKPOINTS == 0:
                save(arguments.checkpoint, parts, step)
        if rank == 0:
            print(f"Epoch {epoch + 1}/{arguments.epochs}: last loss {loss.item():.4f}")


def save(path, parts, step):
    """Replaces the checkpoint whole, so that a kill cannot leave half of one."""
    draft = path.with_name(f"{path.name}.draft")
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, draft)
    draft.replace(path)


def load(path, parts):
    saved = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    return saved["step"]


def evaluate(model, dataset):
    (test,) = dataset.torch("test", batch_size=dataset.count("test"), **INPUTS)
    with torch.no_grad():
        label, target = model.eval()(test["sequence"])
    accuracy = (label.argmax(dim=1) == test["label"]).float().mean()
    chance = test["label"].bincount().max() / len(test["label"])
    correlations = [
        np.corrcoef(target[:, track].ravel(), test["target"][:, track].ravel())[0, 1]
        for track in range(len(dataset.tracks))
    ]
    print(f"Held-out accuracy: {accuracy:.2f} (chance: {chance:.2f})")
    print(f"Held-out track correlation: {np.mean(correlations):.2f} (chance: 0)")
    if not (accuracy > chance + 0.2 and np.mean(correlations) > 0.5):
        sys.exit("That is not clearly better than chance.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", default="genobeam-demo")
    parser.add_argument("--fold", type=int, help="the fold to test on, in a dataset of folds")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--log", help="each rank notes its batches and losses in LOG.<rank>")
    arguments = parser.parse_args()

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1 and not distributed.is_initialized():
        distributed.init_process_group("gloo")
    dataset = genobeam.open_dataset(arguments.dataset, fold=arguments.fold)
    torch.manual_seed(0)
    model = Model(dataset)
    train(model, dataset, arguments, rank, ranks)
    if rank == 0:
        evaluate(model, dataset)


if __name__ == "__main__":
    main()
