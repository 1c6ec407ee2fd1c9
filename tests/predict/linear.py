"""A linear model that is small enough to work out by hand, with its genome and variants.

It has four bins of 4 bp. Its tracks count A; G, as a plus strand; and C, as that pair's minus.
"""

import h5py
import numpy as np
from helpers import build, write_fasta, write_rows

WINDOW = "AAAC" + "CGGA" + "TTTG" + "GGAC"
GENOME = "TTTTA" + WINDOW + "CCC"
VARIANTS = {"snv": ("A", "G"), "insertion": ("A", "ACC"), "deletion": ("ATTT", "A")}
"""Each at the window's eighth base, where the published scripts put a variant."""
KERNEL = np.tile(np.eye(4, dtype=np.float32)[:, [0, 2, 1]], (4, 1, 1))
"""(place in the bin, base, track)"""
TABLE = [
    ("", "identifier", "sum_stat", "strand_pair", "description"),
    (0, "a", "sum", 0, "counts A"),
    (1, "pair+", "sum", 2, "counts G or C"),
    (2, "pair-", "sum", 1, "counts G or C"),
]


def build_variants(folder, **options):
    rows = [("c", 13, name, *alleles, ".", ".", ".") for name, alleles in VARIANTS.items()]
    vcf = write_rows(folder / "v.vcf", [["#CHROM", "POS", "ID", "REF", "ALT"], *rows])
    fasta = write_fasta(folder / "g.fa", {"c": GENOME})
    build(fasta=fasta, variants=vcf, out=folder / "variants", **{"length": 16} | options)
    return folder / "variants"


def scores_in(folder, names):
    with h5py.File(folder / "scores.h5") as file:
        return np.stack([file[name][:] for name in names], axis=-1)


def keras_model(channels_first=False):
    import keras

    bases = keras.Input((4, 16) if channels_first else (16, 4))
    turn = keras.layers.Permute((2, 1)) if channels_first else keras.layers.Identity()
    counter = keras.layers.Conv1D(3, 4, strides=4, use_bias=False)
    model = keras.Model(bases, turn(counter(turn(bases))))
    counter.set_weights([KERNEL])
    return model


def torch_model():
    import torch

    counter = torch.nn.Conv1d(4, 3, 4, stride=4, bias=False)
    counter.load_state_dict({"weight": torch.from_numpy(KERNEL.T.copy())})
    return torch.nn.Sequential(counter, torch.nn.Dropout(0.5))
