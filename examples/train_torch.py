"""Trains a tiny PyTorch model on the demo's labels and tracks, and checks that it has learnt.

genobeam demo
python examples/train_torch.py [genobeam-demo]
"""

import argparse
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import genobeam

EPOCHS = 6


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
        bins = self.motifs(sequence.transpose(1, 2) - 0.25)
        target = functional.softplus(self.target(bins)).transpose(1, 2)
        return self.label(bins.amax(dim=2)), target


def train(model, dataset):
    reader = dataset.torch("train", batch_size=32, shuffle=True, reverse_complement=True)
    loader = DataLoader(reader, batch_size=None)  # the reader makes the batches
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(EPOCHS):
        total = 0.0
        for batch in loader:
            label, target = model(batch["sequence"])
            loss = functional.poisson_nll_loss(target, batch["target"], log_input=False)
            loss += 0.1 * functional.cross_entropy(label, batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"Epoch {epoch + 1}/{EPOCHS}: loss {total / len(loader):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", default="genobeam-demo")
    dataset = genobeam.open_dataset(parser.parse_args().dataset)
    torch.manual_seed(0)
    model = Model(dataset)
    train(model, dataset)

    (test,) = dataset.torch("test", batch_size=dataset.count("test"))
    with torch.no_grad():
        label, target = model.eval()(test["sequence"])
    accuracy = (label.argmax(dim=1) == test["label"]).float().mean()
    chance = test["label"].bincount().max() / len(test["label"])
    correlations = [
        np.corrcoef(target[..., track].ravel(), test["target"][..., track].ravel())[0, 1]
        for track in range(len(dataset.tracks))
    ]
    print(f"Held-out accuracy: {accuracy:.2f} (chance: {chance:.2f})")
    print(f"Held-out track correlation: {np.mean(correlations):.2f} (chance: 0)")
    if not (accuracy > chance + 0.2 and np.mean(correlations) > 0.5):
        sys.exit("That is not clearly better than chance.")


if __name__ == "__main__":
    main()
