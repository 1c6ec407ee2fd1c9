"""The how-to's recipe, on short windows, beside alphagenome-pytorch's own dataset and heads."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import NO_SPLITS, build, random_bases, write_bigwig, write_fasta, write_rows

PAGE = Path(__file__).parents[2] / "docs/how-to/alphagenome.md"
SIZE, LENGTH = 13_000, 2048
FILES = {"dnase": ["dnase"], "cage": ["plus", "minus"], "chip_histone": ["h3k27ac"]}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """What the page's Python defines, and each output's bigWigs."""
    folder, random = tmp_path_factory.mktemp("alphagenome"), np.random.default_rng(0)
    rows, files = [("identifier", "file", "output", "strand_pair")], {}
    for output, names in FILES.items():
        for name, pair in zip(names, names[::-1], strict=True):
            starts = np.flatnonzero(random.random(SIZE // 5) < 0.4) * 5
            runs = [("chr1", at, at + 5, random.gamma(len(name), 2)) for at in starts]
            file = write_bigwig(folder / f"{name}.bw", {"chr1": SIZE}, runs)
            files.setdefault(output, []).append(str(file))
            rows.append((name, file, output, pair))
    fasta = write_fasta(folder / "g.fa", {"chr1": random_bases(SIZE, letters="ACGTacgt" * 4 + "N")})
    options = {"targets": write_rows(folder / "t.txt", rows), "length": LENGTH + 2048, **NO_SPLITS}
    build(preset="alphagenome", fasta=fasta, out=folder / "alphagenome", **options)
    code = "".join(re.findall(r"(?ms)^```py(?:thon)?\n(.*?)^```", PAGE.read_text()))
    names = {"folder": folder, "files": files, "fasta": str(fasta)}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(code.replace("1_048_576", str(LENGTH)), names)
    return SimpleNamespace(**names)


def test_a_batch_is_that_of_the_packages_own_dataset(recipe):
    from alphagenome_pytorch.extensions.finetuning import datasets

    records = list(recipe.dataset.records("train", length=LENGTH, jitter=1024))
    rows = [(record["chrom"], record["start"], record["end"]) for record in records]
    bed = write_rows(recipe.folder / "windows.bed", rows)
    each = {
        name: datasets.GenomicDataset(recipe.fasta, own, bed, head.resolutions, LENGTH)
        for (name, own), head in zip(recipe.files.items(), recipe.heads.values(), strict=True)
    }
    theirs = datasets.MultimodalDataset(each)
    expected = datasets.collate_multimodal([theirs[at] for at in range(3)])
    torch.testing.assert_close(recipe.collate(records), expected, rtol=2**-11, atol=0)


def test_the_means_are_the_packages_over_the_genome_and_both_strands(recipe):
    from alphagenome_pytorch.extensions.finetuning.datasets import compute_track_means

    bed = write_rows(recipe.folder / "genome.bed", [("chr1", 0, SIZE)])
    for name, own in recipe.files.items():
        expected = compute_track_means(own, bed, SIZE).mean().item()
        assert recipe.heads[name].track_means.tolist() == [pytest.approx([expected] * len(own))]


class Trunk(torch.nn.Module):
    """Stands in for the model's 450 million weights, with embeddings of the same shapes."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = torch.nn.Conv1d(4, 1536, 1), torch.nn.Conv1d(4, 3072, 128, 128)

    def forward(self, sequences, organisms, **options):
        bases = sequences.transpose(1, 2)
        return {"embeddings_1bp": self.fine(bases), "embeddings_128bp": self.coarse(bases)}


def test_the_packages_training_loop_moves_every_head(recipe):
    from alphagenome_pytorch.extensions.finetuning import training

    heads = recipe.heads
    weights = [weight for head in heads.values() for weight in head.parameters()]
    before, optimizer = [each.clone() for each in weights], torch.optim.Adam(weights)
    loss, by_output = training.train_epoch_multihead(
        *(Trunk(), heads, recipe.loader, optimizer),
        scheduler=training.create_lr_scheduler(optimizer, 0, 3),
        device=torch.device("cpu"),
        modality_weights={},
        resolution_weights={n: dict.fromkeys(head.resolutions, 1.0) for n, head in heads.items()},
        positional_weight=5.0,
        count_weight=1.0,
        epoch=0,
        log_every=10,
        use_amp=False,
        frozen_backbone=True,
    )
    assert np.isfinite(loss) and by_output.keys() == FILES.keys()
    assert not any(map(torch.equal, before, weights))
