import helpers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genobeam import InputError
from genobeam.errors import Notes
from genobeam.inputs.contigs import Contigs
from genobeam.windows import leakage
from genobeam.windows.windows import Drops, Origin, Windows

LENGTHS = (40, 25)
NAMES = [("train", "valid", "test"), ("train", "test"), tuple(f"fold{n}" for n in range(5))]


@st.composite
def cases(draw):
    """Windows of mixed lengths, some hanging off their contigs, with every split filled."""
    names, crop = draw(st.sampled_from(NAMES)), draw(st.integers(0, 3))
    spans = st.tuples(st.integers(0, 1), st.integers(-8, 42), st.integers(1, 12))
    found = draw(st.lists(spans, min_size=len(names), max_size=14))
    splits = [*range(len(names)), *(draw(st.integers(0, len(names) - 1)) for _ in found)]
    rows = [(c, a, a + n + 2 * crop, s) for (c, a, n), s in zip(found, splits, strict=False)]
    return names, draw(st.permutations(rows)), crop


def as_windows(names, rows):
    contig, start, end, split = np.array(rows).T
    drops = Drops(Contigs(("a", "b"), np.array(LENGTHS)), Origin(contig, start, end))
    minus, origin = np.zeros(len(rows), bool), np.arange(len(rows))
    return Windows(contig, start, end, minus, origin, split.astype(np.int16), {}, drops, names)


def bases(row, crop=0):
    contig, start, end, _ = row
    return {(contig, at) for at in range(start + crop, end - crop) if 0 <= at < LENGTHS[contig]}


def brute_force(names, rows, crop):
    def count(one, other, own_crop, their_crop):
        theirs = [bases(row, their_crop) for row in rows if row[3] == other]
        return sum(any(bases(row, own_crop) & b for b in theirs) for row in rows if row[3] == one)

    return [
        {
            "split": names[one],
            "other": names[other],
            "target_target": count(one, other, crop, crop),
            "target_input": count(one, other, crop, 0),
            "input_input": count(one, other, 0, 0),
        }
        for first in range(len(names))
        for second in range(first + 1, len(names))
        for one, other in ((second, first), (first, second))
        if count(one, other, 0, 0)
    ]


@given(cases())
def test_the_audit_counts_what_comparing_every_base_counts(case):
    names, rows, crop = case
    leaks = leakage.audit(as_windows(names, rows), crop)
    assert [leak.model_dump() for leak in leaks] == brute_force(names, rows, crop)


@given(cases())
def test_drop_removes_just_the_windows_that_touch_a_kept_one_of_a_later_split(case):
    names, rows, crop = case
    kept = []
    for at in sorted(range(len(rows)), key=lambda at: -rows[at][3]):
        if not any(bases(rows[at]) & bases(rows[k]) for k in kept if rows[k][3] != rows[at][3]):
            kept.append(at)
    if len({rows[at][3] for at in kept}) < len(names):
        with pytest.raises(InputError, match="Dropping overlaps would leave"):
            leakage.without_overlaps(as_windows(names, rows), "drop", Notes())
    else:
        windows = leakage.without_overlaps(as_windows(names, rows), "drop", Notes())
        leaks = leakage.audit(windows, crop)
        assert (windows.origin.tolist(), leaks) == (sorted(kept), [])
        assert sum(windows.drops.counts().values()) == len(rows) - len(kept)


def test_only_the_worst_pairs_are_described():
    rows = [(0, 0, 5, 0), (0, 1, 6, 1), (0, 2, 7, 2), (0, 3, 8, 3), (0, 3, 8, 3)]
    same = "(2 within the labelled span, and 2 within both labelled spans)"
    assert leakage.describe(leakage.audit(as_windows(NAMES[2][:4], rows), 0)) == (
        f"Leakage: splits share bases. The split fold0 overlaps 2 fold3 windows {same}; "
        f"fold1 overlaps 2 fold3 windows {same}; fold2 overlaps 2 fold3 windows {same}; "
        "and 3 more pairs of splits."
    )


# Stored spans are 100 bp and labelled spans 40 bp, around these centres.
CENTRES = {"train": [100, 300, 500, 700], "test": [130, 360, 590, 800]}
LEAKS = [
    {"split": one, "other": other, "target_target": 1, "target_input": 2, "input_input": 3}
    for one, other in (("test", "train"), ("train", "test"))
]
WORDS = (
    "Leakage: splits share bases. The split train overlaps 3 test windows "
    "(2 within the labelled span, and 1 within both labelled spans)."
)


@pytest.fixture
def flags(tmp_path):
    fasta = helpers.write_fasta(tmp_path / "g.fa", {"c": helpers.random_bases(1000)})
    rows = [("c", at - 5, at + 5, split) for split, found in CENTRES.items() for at in found]
    bed = helpers.write_rows(tmp_path / "rows.bed", rows)
    out = ["--out", tmp_path / "out", "--json"]
    return ["--fasta", fasta, "--intervals", bed, "--length", 100, "--crop", 30, *out]


@pytest.mark.parametrize("command", ["plan", "build"])
def test_given_splits_are_kept_with_one_warning_if_asked(cli, flags, command):
    result = cli(command, *flags, "--leakage", "warn")
    assert (result.json["splits"], result.json["leakage"]) == ({"train": 4, "test": 4}, LEAKS)
    assert result.json["warnings"] == [f"{WORDS} --leakage drop removes the training windows."]
    assert result.err.count(WORDS) == 1


@pytest.mark.parametrize("command", ["plan", "build"])
def test_error_refuses_before_anything_is_written(cli, flags, command, tmp_path):
    result = cli(command, *flags, "--leakage", "error")
    assert (result.status, result.json["error"]) == (
        2,
        f"{WORDS} Use --leakage drop to remove the training windows, "
        "or --leakage warn to keep them.",
    )
    assert not list(tmp_path.glob("out/[a-z]*"))


def test_drop_removes_the_training_side_and_lists_it(cli, flags, tmp_path):
    for command in ("plan", "build"):
        found = cli(command, *flags, "--leakage", "drop").json
        assert (found["splits"], found["leakage"]) == ({"train": 1, "test": 4}, [])
        assert found["dropped"] == {"leakage": 3}
    assert [record["start"] for record in helpers.raw_records(tmp_path / "out")] == [650]
    assert (tmp_path / "out/dropped.tsv").read_text().splitlines()[1:] == [
        "c\t95\t105\t1\tleakage",
        "c\t295\t305\t2\tleakage",
        "c\t495\t505\t3\tleakage",
    ]
