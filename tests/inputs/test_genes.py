"""GTF and GFF3 files, read as genes and transcripts."""

import csv
import gzip
import io

import annotations
import numpy as np
import pytest

from genobeam.errors import InputError, Notes
from genobeam.inputs import gff
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.genes import read_genes
from genobeam.inputs.text import TextFile

CONTIGS = Contigs(("chr1", "chr2", "chrY"), np.array([3000, 2000, 200_000]))
GENES = [
    ("G1.4", "PIP1;2", 0, 300, 900, "+", [(300, 450), (600, 700), (800, 900)]),
    ("G2.1", "LNC", 0, 1500, 2000, "-", [(1500, 1600), (1900, 2000)]),
    ("G3.12", "MINUS", 1, 999, 1300, "-", [(999, 1300)]),
]


@pytest.fixture
def read(tmp_path):
    def run(content, notes=None, **options):
        path = tmp_path / "genes.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_genes(TextFile(str(path)), CONTIGS, notes or Notes(), **options)

    return run


def described(annotation):
    return [
        (g.id, g.name, g.contig, g.start, g.end, g.strand, g.exons().within(0, 10**6))
        for g in annotation.genes
    ]


def ids(annotation):
    return [gene.id for gene in annotation.genes]


def lines(*rows):
    """From `type start end strand attributes`, on chr1."""
    cells = (row.split(" ", 4) for row in rows)
    return "".join(f"chr1\ts\t{t}\t{a}\t{b}\t.\t{s}\t.\t{rest}\n" for t, a, b, s, rest in cells)


@pytest.mark.parametrize("form", annotations.FORMS)
def test_every_publisher_s_form_gives_the_same_genes(read, form):
    notes = Notes()
    assert described(read(form(), notes)) == GENES
    assert not notes.warnings
    transcripts = read(form(), level="transcript").genes
    assert [(one.id, one.start, one.end) for one in transcripts] == [
        ("T1.1", 300, 700),
        ("T2.3", 350, 900),
        ("T3.1", 1500, 2000),
        ("T4.2", 999, 1300),
    ]
    assert ids(read(form(), where=["gene_type=protein_coding"])) == ["G1.4", "G3.12"]
    assert ids(read(form(), where=["gene_biotype!=protein_coding"])) == ["G2.1"]
    chosen = ["gene_type=lncRNA,protein_coding", "tag=MANE_Select"]
    assert ids(read(form(), level="transcript", where=chosen)) == ["T2.3", "T4.2"]


def saved_by_pandas(text):
    out = io.StringIO()
    rows = (line.split("\t") for line in text.splitlines() if line[0] != "#")
    csv.writer(out, delimiter="\t").writerows(rows)
    return out.getvalue()


@pytest.mark.parametrize("form", [annotations.gencode_gtf, annotations.gencode_gff3])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\t\r\n\r\n").encode("utf-16"),
        lambda text: "track name=genes\n" + text.replace("\t1000\t", "\t1e+03\t").rstrip(),
        lambda text: "\n".join(reversed(text.splitlines())),
        saved_by_pandas,
    ],
)
def test_how_a_file_was_saved_or_sorted_makes_no_difference(read, form, save, monkeypatch):
    monkeypatch.setattr(gff, "_BATCH_LINES", 4)
    assert sorted(described(read(save(form())))) == GENES


@pytest.mark.parametrize("form", [annotations.gencode_gtf, annotations.gencode_gff3])
def test_a_gene_on_two_chromosomes_is_two_genes(read, form):
    gene, notes = annotations.GENES[0], Notes()
    on_y = gene._replace(chrom="chrY")
    assert ids(read(form([gene, on_y._replace(id="G1.4_PAR_Y")]), notes)) == ["G1.4", "G1.4_PAR_Y"]
    assert not notes.warnings
    found = read(form([gene, on_y]), notes).genes
    assert [(one.id, one.contig, one.start) for one in found] == [
        ("G1.4", 0, 300),
        ("G1.4", 2, 300),
    ]
    assert "1 id on several contigs or strands (G1.4)" in next(iter(notes.warnings))


def test_gff3_hierarchies(read):
    text = lines(
        "gene 11 90 + ID=bacterial",
        "CDS 21 80 + ID=cds1;Parent=bacterial",
        "gene 101 190 + ID=mir",
        "primary_transcript 101 190 + ID=pre;Parent=mir",
        "exon 101 190 + Parent=pre",
        "miRNA 111 130 + ID=mature;Parent=pre",
        "exon 111 130 + Parent=mature",
        "protein_coding_gene 201 290 - ID=shared",
        "mRNA 201 290 - ID=a;Parent=shared",
        "mRNA 201 250 - ID=b;Parent=shared",
        "exon 201 220 - Parent=a,b",
        "transcript 301 390 + ID=t;geneID=from_gffread",
        "ncRNA_gene 501 590 ? ID=bare",
    )
    assert [(row[0], *row[5:]) for row in described(read(text))] == [
        ("bacterial", "+", [(20, 80)]),
        ("mir", "+", [(100, 190)]),
        ("shared", "-", [(200, 220)]),
        ("from_gffread", "+", [(300, 390)]),
        ("bare", ".", [(500, 590)]),
    ]
    assert ids(read(text, level="transcript")) == ["pre", "mature", "a", "b", "t"]


def test_a_cds_with_no_parent_is_a_gene_only_where_the_file_has_few_others(read):
    gene = ["gene 11 290 + ID=g", "mRNA 11 290 + ID=t;Parent=g", "CDS 21 80 + Parent=t"]
    within, outside = "CDS 31 80 + ID=old", ["CDS 401 490 + ID=a", "CDS 501 590 - ID=b"]
    for more, genes, left_out in [
        ([within], ["g"], [4]),
        (outside[:1], ["g"], [4]),
        ([*outside, within], ["g", "a", "b"], [6]),
    ]:
        found = read(lines(*gene, *more))
        assert (ids(found), [row.line for row in found.bad]) == (genes, left_out)
    assert ids(read(lines(*outside))) == ["a", "b"]


@pytest.mark.parametrize("tags", ['"a" "b"', '"a","b"', '"a", "b"', '"a,b"', '"a"; tag "b"', "a,b"])
def test_each_of_an_attribute_s_values_counts(read, tags):
    text = lines(
        f'gene 1 9 + gene_id "x"; tag {tags}; gene_name "P1,2";',
        'gene 11 19 + gene_id "y"; tag "a"; note "b";',
        'gene 21 29 + gene_id "z"; tag "b, perhaps";',
    )
    assert [gene.name for gene in read(text, where=["tag=b"]).genes] == ["P1,2"]
    assert ids(read(text, where=["tag!=a"])) == ["z"]


def test_copies_that_share_an_id_are_pointed_out(read):
    notes = Notes()
    text = lines(
        'exon 11 90 + gene_id "U6"; transcript_id "a";',
        'exon 2011 2090 + gene_id "U6"; transcript_id "b";',
    )
    assert described(read(text, notes))[0][3:5] == (10, 2090)
    assert "1 gene in pieces that lie apart (U6)" in next(iter(notes.warnings))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (lines('gene 0 9 + gene_id "x";'), "line 3: the start, '0', is not a whole number from 1"),
        (lines('gene 9 5 + gene_id "x";'), "line 3: the end, '5', is before the start"),
        (lines('gene 1 9 plus gene_id "x";'), "line 3: the strand, 'plus'"),
        (lines('exon 1 9 + transcript_id "x";'), "line 3: it has no gene_id"),
        (lines("exon 1 9 + Name=x"), "line 3: it has no Parent"),
        (lines('gene 3001 3009 + gene_id "x";'), "another assembly"),
        ("chr1\ts\tgene\t1\n", "line 3: .* does not have nine columns"),
        ('chrUn\ts\tgene\t1\t9\t.\t+\t.\tgene_id "x";\n', "line 3: the FASTA has no contig"),
    ],
)
def test_a_bad_line_is_refused_or_set_aside(read, line, words):
    text = "# a comment\n\n" + line + annotations.gencode_gtf()
    with pytest.raises(InputError, match=words):
        read(text)
    found = read(text, skip_bad=True)
    assert described(found) == GENES
    assert [row.line for row in found.bad] == [3]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("chr1\t5\t9\n", {}, "is not a GTF or GFF3"),
        (lines("match 1 9 + ID=m"), {}, "has no genes"),
        (annotations.gencode_gtf().replace("chr", "NC_"), {}, "shares no contig.*--aliases"),
        (None, {"where": ["gene_typ=x"]}, "no gene has .*Did you mean gene_type"),
        (None, {"where": ["gene_type=protein-coding"]}, "Did you mean protein_coding"),
        (None, {"where": ["gene_type=protein_coding,lncRna"]}, "Did you mean lncRNA"),
        (None, {"where": ["gene_type!=lncRna"]}, "Did you mean lncRNA"),
        (None, {"where": ["gene_type=lncRNA", "gene_name=MINUS"]}, "no gene passes"),
        (None, {"where": ["tag=basic"]}, "--level transcript"),
    ],
)
def test_refusals(read, text, options, words):
    with pytest.raises(InputError, match=words):
        read(text or annotations.gencode_gtf(), **options)


def test_genes_on_other_contigs_can_be_ignored(read):
    text = annotations.gencode_gtf().replace("chr2", "chrUn")
    assert described(read(text, ignore_unknown=True)) == GENES[:2]
