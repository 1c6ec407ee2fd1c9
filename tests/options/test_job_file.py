import pytest

from genobeam.errors import InputError
from genobeam.options import job_file
from genobeam.options.build import BuildConfig

CLEAN = "fasta: g.fa\nlength: 100000\nmax_n: 0.25\ncontigs: [010, X]\nvalid: 1\noverwrite: true\n"
FORMS = {
    "clean": CLEAN,
    "CRLF and a byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.encode("utf-16"),
    "document marks": f"---\n{CLEAN}...\n",
    "code fence": f"```yaml\n{CLEAN}```\n",
    "tabs": CLEAN.replace(": ", ":\t").replace("[010, X]", "\n\t- 010\n\t- X"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "keys as flags": CLEAN.replace("max_n", "Max-N"),
    "other numbers": CLEAN.replace("100000", "1e5").replace("0.25", "25%"),
    "grouped digits": CLEAN.replace("100000", "100,000").replace("0.25", "0,25"),
    "names with commas": CLEAN.replace("[010, X]", "010,X"),
    "yes": CLEAN.replace("true", "Yes"),
    "empty values": CLEAN + "test:\nstride: null\n",
    "JSON": '{"fasta": "g.fa", "length": 100000, "max_n": 0.25, "contigs": ["010", "X"], '
    '"valid": 1, "overwrite": true}',
}


def read(folder, content):
    (folder / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return BuildConfig(**job_file.read(str(folder / "job.yaml"), BuildConfig))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_job_file_gives_the_same_options(form, tmp_path):
    assert read(tmp_path, FORMS[form]).model_dump(exclude_unset=True) == {
        "fasta": str(tmp_path / "g.fa"),
        "length": 100000,
        "max_n": 0.25,
        "contigs": ("010", "X"),
        "valid": ("1",),
        "overwrite": True,
    }


@pytest.mark.parametrize(
    "more, message",
    [
        ("strid: 5", "line 7: there is no option 'strid'. Did you mean stride?"),
        ("length: 5", "line 7: length is given twice"),
        ("stride: 1kb", "line 7: stride: '1kb' is not a number"),
        ("bin: 1,128", "line 7: bin: '1,128' may be a list"),
        ("Max-N: 0.5", "line 7: max_n is given twice"),
        ("cluster_option: {queue: a, queue: b}", "queue is given twice"),
        ("stride: 0", "line 7: stride cannot be '0'"),
        ("encoding: onehot", "line 7: encoding cannot be 'onehot'"),
        ("stranded: maybe", "line 7: stranded cannot be 'maybe'"),
        ("out: {date}", "line 7: out takes a value or a list"),
        ('out: "\\ud800"', "line 7: out: the path"),
        ("out: a: b", "line 7: this is not valid YAML"),
        ("---\nseed: 1", "should be one YAML document"),
        ("out: " + "[\n " * 600, "not valid YAML"),
        ("#" * 1000 + "\n#" * 600_000, "is over 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_in_a_job_file_is_placed(more, message, tmp_path):
    with pytest.raises(InputError, match=r"job\.yaml") as refusal:
        read(tmp_path, CLEAN + more)
    assert message in str(refusal.value)
