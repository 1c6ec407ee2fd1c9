from itertools import combinations

import numpy as np
import pytest
from helpers import build, raw_records, write_rows
from hypothesis import given
from hypothesis import strategies as st

from genobeam import InputError
from genobeam.errors import Notes
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans
from genobeam.windows import placing, splits
from genobeam.windows.windows import Drops, Origin, Windows

USUAL = {"train": 1.0, "valid": 0.1, "test": 0.1}
GENOMES = {
    "one human chromosome": [70_000_000],
    "a parasite": [
        int(mb * 1e6) for mb in (0.6, 0.9, 1.1, 1.2, 1.3, 1.4, 1.5, 1.4, 1.5, 1.7, 2, 2.3, 2.9, 3.3)
    ],
    "a bacterium": [5_000_000],
}


def contigs_of(lengths):
    return Contigs(tuple(f"c{n}" for n in range(len(lengths))), np.array(lengths))


def tiles(lengths, length, crop, stride):
    everything = np.ones(len(lengths), bool)
    return placing.tile(
        contigs_of(lengths), everything, Spans.union(), length, crop, stride, Notes()
    )


def rows(lengths, contig, start, length):
    origin = Origin(np.array(contig), np.array(start), np.array(start) + length)
    return Windows.of(Drops(contigs_of(lengths), origin), origin.start, origin.end)


def assert_no_base_is_shared(windows):
    starts = np.maximum(windows.start, 0)
    ends = np.minimum(windows.end, windows.contigs.lengths[windows.contig])
    for first, second in combinations(np.unique(windows.split), 2):
        a, b = windows.split == first, windows.split == second
        same_contig = windows.contig[a][:, None] == windows.contig[b]
        overlap = (starts[a][:, None] < ends[b]) & (starts[b] < ends[a][:, None])
        assert not (same_contig & overlap).any()


@pytest.mark.parametrize("genome", GENOMES)
@pytest.mark.parametrize(
    "geometry",
    [(131072, 0, 131072), (131072, 0, 13107), (131072, 8192, 114688), (196608, 40960, 114688)],
)
@pytest.mark.parametrize(
    "wanted",
    [USUAL, {"train": 1.0, "valid": 0.05, "test": 0.2}, {f"fold{n}": 0.25 for n in range(4)}],
)
def test_shares_are_met_within_three_points(genome, geometry, wanted):
    for seed in range(4):
        candidates = tiles(GENOMES[genome], *geometry)
        windows = splits.assign(candidates, wanted, seed, False, Notes())
        for name, share in list(wanted.items())[1:]:
            assert windows.counts()[name] / len(windows) == pytest.approx(share, abs=0.03)
        assert len(windows) > 0.8 * len(candidates)
        assert_no_base_is_shared(windows)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(-40, 990)), min_size=1, max_size=80),
    st.integers(41, 200),
    st.sampled_from(
        [USUAL, {"train": 1.0, "valid": [1], "test": 0.3}, {"fold0": 0.5, "fold1": 0.5}]
    ),
    st.integers(0, 9),
)
def test_overlapping_rows_never_end_up_in_two_splits(places, length, wanted, seed):
    candidates = rows([1000] * 3, *zip(*places, strict=True), length)
    try:
        windows = splits.assign(candidates, wanted, seed, True, Notes())
    except InputError as error:
        assert "would be empty" in str(error)
        return
    assert_no_base_is_shared(windows)
    assert len(windows) + sum(windows.drops.counts().values()) == len(places)
    assert min(windows.counts().values()) > 0


def test_no_row_is_dropped_where_whole_clusters_can_meet_the_shares():
    starts = [1000 * cluster + offset for cluster in range(40) for offset in (0, 30, 60)]
    windows = splits.assign(rows([50_000], [0] * 120, starts, 100), USUAL, 0, True, Notes())
    assert windows.counts() == {"train": 96, "valid": 12, "test": 12}


def test_one_chain_of_rows_is_cut_with_a_warning():
    notes, candidates = Notes(), rows([50_000], [0] * 900, range(0, 45_000, 50), 100)
    windows = splits.assign(candidates, USUAL, 0, True, notes)
    assert windows.counts()["test"] / len(windows) == pytest.approx(0.1, abs=0.01)
    assert f"Left out {900 - len(windows)} rows" in next(iter(notes.warnings))


def test_contigs_are_held_out_by_name_and_mix_with_a_fraction(fasta, out):
    dataset = build(fasta=fasta, out=out, length=50, valid="3", test=0.2)
    assert dataset.splits == {"train": 24, "valid": 4, "test": 7}
    assert {record["chrom"] for record in raw_records(out, "valid")} == {b"chr3"}


def test_folds(fasta, out):
    dataset = build(fasta=fasta, out=out, length=50, folds=5)
    assert dataset.splits == {f"fold{n}": 7 for n in range(5)}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--length", "900"], "1 window cannot fill 3 splits"),
        (["--length", "500", "--folds", "4"], "fewer --folds"),
        (["--length", "100", "--test", "tiny"], "No window is left on the contigs of --test"),
        (["--length", "100", "--contigs", "chr1", "--test", "1", "--valid", "0"], "split train"),
        (["--length", "100", "--test", "chr1", "--valid", "chr1,chr2"], "both name chr1"),
        (["--length", "100", "--test", "chr9"], "--test names 'chr9', which the FASTA lacks"),
    ],
)
def test_an_impossible_split_is_explained_at_plan_time(cli, fasta, flags, words):
    result = cli("plan", "--fasta", fasta, *flags)
    assert result.status == 2 and words in result.err


def test_a_given_split_that_filters_empty_is_explained(fasta, out, tmp_path):
    bed = write_rows(tmp_path / "b", [("chr1", 0, 10, "train"), ("chr2", 340, 350, "test")])
    with pytest.raises(InputError, match="split test would be empty"):
        build(fasta=fasta, out=out, intervals=bed, length=10, max_n=0.5)


@pytest.mark.parametrize("given_rows", [False, True])
def test_windows_that_share_a_single_base_are_kept_out_of_two_splits(given_rows):
    chain = rows([20_000], [0] * 200, range(0, 99 * 200, 99), 100)
    assert_no_base_is_shared(splits.assign(chain, USUAL, 0, given_rows, Notes()))
