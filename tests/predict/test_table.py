"""predictions.parquet."""

import polars
import tensorflow as tf
from helpers import build, random_bases, write_fasta, write_rows

BASES = random_bases(2000)


@tf.function(input_signature=[tf.TensorSpec((None, 20, 4), tf.float32)])
def heads(bases):
    return {"counts": tf.reduce_sum(bases, 1), "first": bases[:, 0, :1], "profile": bases + 1}


def test_outputs_of_a_few_values_are_columns_beside_the_names_and_labels(cli, tmp_path, out):
    rows = [("chrom", "start", "end", "name", "split", "kind")]
    rows += [
        ("c", 50 * n, 50 * n + 20, f"r{n}", ("train", "test")[n // 30], ("off", "on")[n % 2])
        for n in range(40)
    ]
    dataset = build(
        fasta=write_fasta(tmp_path / "genome.fa", {"c": BASES}),
        intervals=write_rows(tmp_path / "rows.tsv", rows),
        label_column="kind",
        length=20,
        records_per_shard=16,
        format="parquet",
        out=tmp_path / "dataset",
    )
    tf.saved_model.save(tf.Module(), str(model := tmp_path / "model"), {"serving_default": heads})
    assert cli("predict", dataset.path, "--model", model, "--out", out).status == 0
    found = polars.read_parquet(out / "predictions.parquet").to_dicts()
    assert [row["name"] for row in found] == dataset.table()["name"].to_pylist()
    for row in found:
        chrom, start, end, name, split, kind = rows[1 + int(row["name"][1:])]
        counts = {
            f"prediction/counts:{at}": BASES[start:end].count(b) for at, b in enumerate("ACGT")
        }
        row.pop("genome", None)
        assert row == counts | {
            "name": name,
            "chrom": chrom,
            "start": start,
            "end": end,
            "strand": "+",
            "split": split,
            "label": kind,
            "prediction/first": BASES[start] == "A",
        }
