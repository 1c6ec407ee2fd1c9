"""Genomes with known copies, and plans of them that need neither TensorFlow nor Beam."""

import random

import numpy as np

from genobeam.errors import Notes
from genobeam.jobs import commands
from genobeam.options.build import BuildConfig


def diverged(bases, share, seed=0):
    """With exactly this share of the bases changed."""
    chance, letters = random.Random(seed), list(bases)
    for at in chance.sample(range(len(bases)), round(share * len(bases))):
        letters[at] = chance.choice("ACGT".replace(letters[at], ""))
    return "".join(letters)


def planted(bases, start, copy):
    return bases[:start] + copy + bases[start + len(copy) :]


def plan(**options):
    notes = Notes()
    return commands.plan(commands.resolve(BuildConfig(**options), notes), notes)


def splits_of(plan):
    """Each window's split, by its contig and start."""
    counts = plan.manifest.splits
    places = zip(plan.rows["chrom"].tolist(), plan.rows["start"].tolist(), strict=True)
    return dict(zip(places, np.repeat(list(counts), list(counts.values())).tolist(), strict=True))


def table(plan, name):
    header, *lines = b"".join(plan.side_files[name]()).decode().splitlines()
    return [dict(zip(header.split("\t"), line.split("\t"), strict=True)) for line in lines]
