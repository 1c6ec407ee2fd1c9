import numpy as np
from helpers import (
    NO_SPLITS,
    build,
    one_hot,
    opposite,
    random_bases,
    window,
    write_bigwig,
    write_fasta,
    write_rows,
    write_targets,
)
from hypothesis import given, settings
from hypothesis import strategies as st

ENCODINGS = st.sampled_from(["uint8", "index", "bits", "float16", "float32"])


@settings(max_examples=max(settings().max_examples // 6, 1))
@given(
    rows=st.lists(st.tuples(st.integers(0, 190), st.integers(1, 9), st.booleans()), min_size=1),
    geometry=st.tuples(st.integers(1, 7), st.integers(1, 5), st.integers(0, 6)),
    pairs=st.sampled_from([(0, 1, 2), (1, 0, 2), (2, 1, 0), (0, 2, 1)]),
    tracks=st.none() | st.lists(st.integers(0, 2), min_size=1, max_size=3),
    encoding=ENCODINGS,
)
def test_a_reverse_complement_equals_a_build_on_the_opposite_strand(
    tmp_path_factory, plain, rows, geometry, pairs, tracks, encoding
):
    folder, (width, bins, crop) = tmp_path_factory.mktemp("strands"), geometry
    for number, values in enumerate(np.random.default_rng(1).integers(0, 99, (3, 200))):
        runs = [("c", at, at + 1, value) for at, value in enumerate(values)]
        write_bigwig(folder / f"{number}.bw", {"c": 200}, runs)
    table = [{"file": f"{n}.bw", "sum_stat": "sum", "strand_pair": p} for n, p in enumerate(pairs)]
    options = {
        "fasta": write_fasta(folder / "g.fa", {"c": random_bases(200, letters="ACGTacgtN")}),
        "targets": write_targets(folder / "targets.txt", table),
        "unmappable": write_rows(folder / "unmappable.bed", [("c", 100, 101)]),
        "unmappable_max": 1,
        "store_unmappable": True,
        "length": width * (bins + 2) + 2 * crop,
        "crop": crop,
        "bin": width,
        "encoding": encoding,
        "stranded": True,
        "mirror_strands": False,  # so that both strands' windows have the same coordinates
    }

    def built(name, strands):
        bed = [("c", at, at + size, "train", 0, strands[minus]) for at, size, minus in rows]
        return build(
            out=folder / name, intervals=write_rows(folder / f"{name}.bed", bed), **options
        )

    flipped = built("given", "+-").numpy("train", tracks=tracks, reverse_complement="always")
    assert plain(flipped) == plain(built("opposite", "-+").numpy("train", tracks=tracks))


def test_augmented_bases_are_those_at_the_coordinates_given(toy):
    dataset = toy.make("both-strands", "+-", stranded=True)
    options = {"length": 56, "shift": 4, "reverse_complement": True, "repeat": 12}
    draws = set()
    for record in dataset.numpy("train", **options):
        stored = toy.records[record["label"]]
        bases, target = window(toy.bases, record["start"], record["end"]), stored["target"]
        if record["strand"] == "-":
            bases, target = opposite(bases), target[::-1, [0, 2, 1]]
        np.testing.assert_array_equal(record["sequence"], one_hot(bases))
        np.testing.assert_array_equal(record["target"], target)
        draws.add((record["start"] - stored["start"] - 4, record["strand"]))
    assert draws == {(shift, strand) for shift in range(-4, 5) for strand in "+-"}


def test_a_shift_past_the_stored_bases_brings_in_zeros(toy):
    shifts = []
    for record in toy.dataset.numpy("train", shift=70, repeat=4):
        start = toy.records[record["label"]]["start"]
        shifts.append(shift := record["start"] - start)
        expected = window(toy.bases[start : start + 64], shift, shift + 64)
        np.testing.assert_array_equal(record["sequence"], one_hot(expected))
    assert min(shifts) < -64 < 64 < max(shifts)


def test_a_record_is_augmented_alike_whoever_reads_it_but_anew_each_epoch(toy, plain):
    def read(**options):
        records = toy.dataset.numpy("train", shift=3, reverse_complement=True, **options)
        return plain(sorted(records, key=lambda record: record["label"]))

    assert read() == read(shuffle=True) == read(world_size=2) + read(rank=1, world_size=2)
    assert read(epoch=1) != read() != read(seed=1)


def test_both_sequences_of_a_variant_move_together(tmp_path):
    bases = random_bases(100)
    alt = "A" if bases[50] != "A" else "C"
    header = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO"]
    rows = [["##fileformat=VCFv4.2"], header, ["c", 51, "v", bases[50], alt, ".", ".", "."]]
    dataset = build(
        fasta=write_fasta(tmp_path / "g.fa", {"c": bases}),
        variants=write_rows(tmp_path / "v.vcf", rows),
        out=tmp_path / "out",
        length=32,
        **NO_SPLITS,
    )
    options = {"length": 20, "shift": 5, "reverse_complement": "always", "repeat": 5}
    records = list(dataset.numpy(*dataset.splits, **options))
    assert len(records) == 5
    for record in records:
        for name, genome in (("sequence", bases), ("alt_sequence", bases[:50] + alt + bases[51:])):
            expected = one_hot(opposite(genome[record["start"] : record["end"]]))
            np.testing.assert_array_equal(record[name], expected)
