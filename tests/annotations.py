"""One set of genes, written in the forms that GENCODE, Ensembl, NCBI and UCSC publish."""

from typing import NamedTuple


class Gene(NamedTuple):
    """Coordinates count from 1 and include their ends, as in the files."""

    id: str
    symbol: str
    chrom: str
    strand: str
    type: str
    transcripts: dict

    @property
    def span(self):
        return span([exon for exons in self.transcripts.values() for exon in exons])


def span(exons):
    return min(start for start, _ in exons), max(end for _, end in exons)


GENES = [
    Gene(
        "G1.4",
        "PIP1;2",
        "chr1",
        "+",
        "protein_coding",
        {"T1.1": [(301, 400), (601, 700)], "T2.3": [(351, 450), (801, 900)]},
    ),
    Gene("G2.1", "LNC", "chr1", "-", "lncRNA", {"T3.1": [(1901, 2000), (1501, 1600)]}),
    Gene("G3.12", "MINUS", "chr2", "-", "protein_coding", {"T4.2": [(1000, 1300)]}),
]


def _line(gene, kind, place, attributes):
    return "\t".join([gene.chrom, "src", kind, *map(str, place), ".", gene.strand, ".", attributes])


def _write(genes, head, of_gene, of_transcript, of_exon, transcript_type="transcript"):
    lines = list(head)
    for gene in genes:
        if of_gene:
            lines.append(_line(gene, "gene", gene.span, of_gene(gene)))
        for name, exons in gene.transcripts.items():
            if of_transcript:
                lines.append(_line(gene, transcript_type, span(exons), of_transcript(gene, name)))
            for number, exon in enumerate(exons, 1):
                lines.append(_line(gene, "exon", exon, of_exon(gene, name, number)))
                inner = exon[0] + 5, exon[1] - 5
                lines.append(_line(gene, "CDS", inner, of_exon(gene, name, number)))
    return "\n".join([*lines, ""])


def _tags(name):
    return ["basic", "MANE_Select"] if name in ("T2.3", "T4.2") else ["basic"]


def _escaped(text):
    return text.replace(";", "%3B")


def gencode_gtf(genes=GENES, type_key="gene_type", with_lines=True):
    def of_gene(g):
        return f'gene_id "{g.id}"; {type_key} "{g.type}"; gene_name "{g.symbol}"; level 2;'

    def of_transcript(g, name, _=None):
        tags = " ".join(f'tag "{tag}";' for tag in _tags(name))
        return f'{of_gene(g)} transcript_id "{name}"; {tags}'

    own = (of_gene, of_transcript) if with_lines else (None, None)
    return _write(genes, ["##description: a test", "##format: gtf"], *own, of_transcript)


def ensembl_gtf(genes=GENES):
    return gencode_gtf([g._replace(chrom=g.chrom[3:]) for g in genes], "gene_biotype")


def exons_only_gtf(genes=GENES):
    return gencode_gtf(genes, with_lines=False)


def refseq_gtf(genes=GENES):
    def of_transcript(g, name, _=None):
        tags = " ".join(f'tag "{tag}";' for tag in _tags(name))
        return f'gene_id "{g.id}"; transcript_id "{name}"; gene "{g.symbol}"; {tags} '

    def of_gene(g):
        ids = f'gene_id "{g.id}"; transcript_id ""; db_xref "GeneID:1"; gbkey "Gene";'
        return f'{ids} gene "{g.symbol}"; gene_biotype "{g.type}"; '

    return _write(genes, ["#gtf-version 2.2"], of_gene, of_transcript, of_transcript) + "###\n"


def gencode_gff3(genes=GENES):
    def shared(g):
        plain = g.id.removesuffix("_PAR_Y")
        return f"gene_id={plain};gene_type={g.type};gene_name={_escaped(g.symbol)}"

    return _write(
        genes,
        ["##gff-version 3"],
        lambda g: f"ID={g.id};{shared(g)}",
        lambda g, name: f"ID={name};Parent={g.id};{shared(g)};tag={','.join(_tags(name))}",
        lambda g, name, number: f"ID=exon:{name}:{number};Parent={name};{shared(g)}",
    )


def ensembl_gff3(genes=GENES):
    return _write(
        [g._replace(chrom=g.chrom[3:]) for g in genes],
        [
            "##gff-version 3",
            "1\tGRCh38\tchromosome\t1\t3000\t.\t.\t.\tID=chromosome:1;Alias=chr1",
            "###",
            "1\t.\tbiological_region\t10\t20\t0.999\t+\t.\tlogic_name=eponine",
        ],
        lambda g: f"ID=gene:{g.id};Name={_escaped(g.symbol)};biotype={g.type};gene_id={g.id}",
        lambda g, name: (
            f"ID=transcript:{name};Parent=gene:{g.id};biotype=other;tag={','.join(_tags(name))}"
        ),
        lambda g, name, number: f"Parent=transcript:{name};rank={number}",
        "lnc_RNA",
    )


def refseq_gff3(genes=GENES):
    text = _write(
        genes,
        ["##gff-version 3", "chr1\tRefSeq\tregion\t1\t3000\t.\t+\t.\tID=chr1:1..3000;gbkey=Src"],
        lambda g: f"ID=gene-{g.id};gbkey=Gene;gene={_escaped(g.symbol)};gene_biotype={g.type}",
        lambda g, name: f"ID=rna-{name};Parent=gene-{g.id};gbkey=mRNA;tag={','.join(_tags(name))}",
        lambda g, name, number: f"ID=exon-{name}-{number};Parent=rna-{name};gbkey=mRNA",
        "mRNA",
    )
    return text + "##FASTA\n>chr1\nACGT\n"


FORMS = [
    gencode_gtf,
    ensembl_gtf,
    refseq_gtf,
    exons_only_gtf,
    gencode_gff3,
    ensembl_gff3,
    refseq_gff3,
]
