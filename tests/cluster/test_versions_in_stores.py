"""A series of versions on MinIO and on the GCS emulator."""

import json

from helpers import random_bases, write_fasta, write_rows


def test_versions_are_held_back_listed_and_deleted(place, cli, tmp_path):
    fasta = write_fasta(tmp_path / "genome.fa", {"chr1": random_bases(5000)})

    def night(rows):
        bed = write_rows(tmp_path / "r.bed", [("chr1", 100 * n, 100 * n + 50) for n in range(rows)])
        job = ["--fasta", fasta, "--intervals", bed, "--length", 50, "--valid", 0, "--test", 0]
        return cli("build", *job, "--out", f"{place.url}/{{fingerprint}}", "--json").json

    made = [night(rows)["out"] for rows in (20, 21, 22, 23)]
    assert night(5)["code"] == "held-back"
    for folder in made[:3]:  # as an earlier release left them, with no time to order them by
        content = json.loads(place.fs.cat_file(f"{folder}/manifest.json"))
        place.fs.pipe_file(
            f"{folder}/manifest.json", json.dumps(content | {"built": None}).encode()
        )
        place.fs.rm_file(f"{folder}/.published")
    place.fs.pipe_file(f"{made[0]}/notes.txt", b"mine")
    said = cli("versions", place.url, "--keep", 2, "--json").json
    assert [version["out"] for version in said["versions"] + said["deleted"]] == made[::-1]
    assert len(said["deleted"]) == 2
    assert (place.names(made[0]), place.names(made[1])) == (["notes.txt"], [])
    assert cli("validate", made[2]).status == cli("validate", place.url).status == 0
