"""A reduced enformer-pytorch model, with random weights, through `module:function`."""

import h5py
import numpy as np
import torch
from helpers import build, one_hot, random_bases, write_fasta, write_rows

LENGTH = 2048


def small_enformer():
    from enformer_pytorch import Enformer

    torch.manual_seed(1)
    sizes = {"dim": 96, "dim_divisible_by": 16, "depth": 1, "heads": 2, "target_length": 8}
    return Enformer.from_hparams(**sizes, output_heads={"human": 5, "mouse": 3})


def test_its_scores_are_those_of_calling_it_directly(cli, tmp_path):
    bases = random_bases(3000)
    ref, alt = bases[1500:1503], bases[1500:1503].translate(str.maketrans("ACGT", "CATG"))
    vcf = write_rows(tmp_path / "v.vcf", [["#CHROM"], ("c", 1501, "v", ref, alt)])
    fasta = write_fasta(tmp_path / "g.fa", {"c": bases})
    build(fasta=fasta, variants=vcf, length=LENGTH, out=tmp_path / "variants")
    result = cli(
        *("predict", tmp_path / "variants", "--model", f"{__file__}:small_enformer"),
        *("--outputs", "human", "--scores", "D2", "--out", tmp_path / "out"),
    )
    assert result.status == 0, result.err

    window = slice(1501 - LENGTH // 2, 1501 + LENGTH // 2)
    alleles = np.stack([one_hot((bases[:1500] + a + bases[1503:])[window]) for a in (ref, alt)])
    with torch.no_grad():
        before, after = small_enformer().eval()(torch.from_numpy(alleles))["human"].numpy()
    expected = np.linalg.norm(after - before, axis=0)
    assert expected.min() > 0
    with h5py.File(tmp_path / "out/scores.h5") as file:
        np.testing.assert_allclose(file["D2"][0], expected, rtol=0.02)
