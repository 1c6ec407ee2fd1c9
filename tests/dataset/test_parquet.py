"""What is particular to Parquet. test_containers.py has what every container must do."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import polars
import pyarrow.parquet as pq
import pytest
from helpers import NO_SPLITS, build, opposite, random_bases, raw_records, write_fasta, write_rows

import genobeam
from genobeam import Feature
from genobeam.dataset.containers import parquet

BASES, COUNT = random_bases(9000, letters="ACGTacgt"), 100
FEATURES = {
    "lower": Feature("bool", per="base", make=lambda w: np.frombuffer(w["sequence"], "u1") > 96),
    "grid": Feature("float16", (2, 3), make=lambda w: np.arange(6, dtype="e").reshape(2, 3)),
}


@pytest.fixture(scope="module", autouse=True)
def _small_row_groups():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "_GROUP_BYTES", 1000)
        patch.setattr(parquet, "_BATCH_BYTES", 3000)
        yield


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    rows = [("c", 90 * n, 90 * n + 30, "train", n, "+-"[n % 2]) for n in range(COUNT)]
    return {
        "fasta": write_fasta(folder / "genome.fa", {"c": BASES}),
        "intervals": write_rows(folder / "rows.bed", rows),
        "label_column": 5,
        "stranded": True,
        "length": 30,
        "records_per_shard": 60,
        "features": FEATURES,
    } | NO_SPLITS


@pytest.fixture(scope="module")
def dataset(job):
    return build(out=job["fasta"].parent / "out", format="parquet", **job)


def shards(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).glob("parquet/*"))}


def test_another_reader_finds_text_and_lists(dataset):
    rows = polars.read_parquet(f"{dataset.path}/parquet/train-*.parquet").to_dicts()
    assert sorted(row["label"] for row in rows) == list(range(COUNT))
    for row in rows:
        start = 90 * row["label"]
        text = opposite(BASES[start : start + 30]) if row["label"] % 2 else BASES[start:][:30]
        assert (row["sequence"], row["chrom"], row["start"]) == (text, "c", start)
        assert row["lower"] == [letter.islower() for letter in text]
        assert row["grid"] == [[0, 1, 2], [3, 4, 5]]


def test_any_rows_are_read_across_row_groups(dataset):
    assert pq.read_metadata(f"{dataset.path}/parquet/train-00000.parquet").num_row_groups > 9
    rows = polars.read_parquet(f"{dataset.path}/parquet/train-*.parquet").to_dicts()
    records = pickle.loads(pickle.dumps(dataset.records("train", dtype="letters")))
    for places in ([7], [0, 1, 2], [3, 11, 12, 40, 59], [99, 0, 61, 0], range(5, 58)):
        for place, record in zip(places, records.__getitems__(places), strict=True):
            assert {name: np.asarray(v).tolist() for name, v in record.items()} == rows[place]
    for rank in range(3):
        share = dataset.numpy("train", rank=rank, world_size=3, dtype="letters")
        texts = {row["label"]: row["sequence"] for row in rows}
        assert all(record["sequence"] == texts[record["label"]] for record in share)


def test_converting_there_and_back_gives_the_same_bytes(dataset, cli, tmp_path):
    assert cli("convert", dataset.path, "--out", there := tmp_path / "there").status == 0
    assert raw_records(there)[0]["sequence"].decode() in BASES + opposite(BASES)
    assert cli("convert", there, "--format", "parquet", "--out", tmp_path / "back").status == 0
    assert shards(tmp_path / "back") == shards(dataset.path)


def test_a_conversion_with_the_fasta_gives_the_rows_of_a_build(dataset, job, cli, tmp_path):
    source = build(out=tmp_path / "one-hot", **job).path
    flags = ["--format", "parquet", "--fasta", job["fasta"], "--out", out := tmp_path / "out"]
    assert cli("convert", source, *flags).status == 0
    found, built = (polars.read_parquet(f"{f}/parquet/*").to_dicts() for f in (out, dataset.path))
    assert found == built and found[0]["genome"] == "genome"
    assert cli("validate", out, "--deep").status == 0


def test_a_stopped_build_keeps_its_shards_and_has_no_card(dataset, job, tmp_path, monkeypatch):
    write, out = parquet.ParquetFiles.write, tmp_path / "out"
    calls = []

    def fail_second(self, batches, level):
        calls.append(None)
        if len(calls) == 2:
            raise genobeam.GenobeamError("stopped")
        return write(self, batches, level)

    monkeypatch.setattr(parquet.ParquetFiles, "write", fail_second)
    with pytest.raises(genobeam.GenobeamError, match="stopped"):
        build(out=out, format="parquet", **job)
    assert not (out / "README.md").exists()
    build(out=out, format="parquet", **job)
    assert len(calls) == 3 and shards(out) == shards(dataset.path)


def test_an_edited_card_is_no_damage_and_a_rerun_keeps_it(dataset, job, cli, tmp_path):
    card = shutil.copytree(dataset.path, copy := tmp_path / "copy") / "README.md"
    card.write_text(text := card.read_text() + "\nPlease cite us.\n")
    assert cli("validate", copy).status == 0
    assert cli("convert", copy, "--out", tmp_path / "there").status == 0
    build(out=copy, format="parquet", **job)
    assert card.read_text() == text
    (copy / "sequences.bed").write_text("edited\n")
    assert "sequences.bed" in cli("validate", copy).err


def test_the_card_explains_a_mask_only_if_there_is_one(dataset, job, tmp_path):
    rows = [("c", 90 * n, 90 * n + 30, "train", label) for n, label in enumerate([1, "NA", 2])]
    options = job | {"intervals": write_rows(tmp_path / "rows.bed", rows), "stranded": False}
    build(out=tmp_path / "out", format="parquet", keep_missing=True, **options)
    assert "Where `label_mask` is 0" in (tmp_path / "out/README.md").read_text()
    assert "mask" not in Path(dataset.path, "README.md").read_text()


def test_one_changed_base_is_found_by_its_pages_checksum(dataset, tmp_path):
    copy = shutil.copytree(dataset.path, tmp_path / "copy")
    path = copy / "parquet/train-00000.parquet"
    footer, content = pq.read_metadata(path), bytearray(path.read_bytes())
    column = footer.row_group(5).column(0)
    content[column.data_page_offset + column.total_compressed_size - 3] ^= 1
    path.write_bytes(content)
    first = sum(footer.row_group(at).num_rows for at in range(5))
    with pytest.raises(genobeam.ValidationError, match=f"read at record {first}: .*checksum"):
        list(genobeam.open_dataset(copy).numpy("train"))


def test_records_of_varying_length_keep_their_values_for_each_base(tmp_path):
    contigs = {f"c{n}": BASES[100 * n :][: 20 + 7 * n] for n in range(12)}
    dataset = build(
        fasta=write_fasta(tmp_path / "genome.fa", contigs),
        variable_length=True,
        features={"lower": FEATURES["lower"]},
        format="parquet",
        out=tmp_path / "out",
        **NO_SPLITS,
    )
    streamed = list(dataset.numpy("train", dtype="letters", shuffle=True))
    for record in [*streamed, *dataset.records("train", dtype="letters")[::2]]:
        assert record["sequence"] == contigs[record["chrom"]]
        assert record["lower"].tolist() == [letter.islower() for letter in record["sequence"]]
    assert len(streamed) == 12


def test_another_encoding_is_refused(job, out):
    with pytest.raises(genobeam.InputError, match="in the letters encoding"):
        build(out=out, format="parquet", encoding="index", **job)
