"""Windows on variants."""

import numpy as np

from genobeam.inputs.contigs import Contigs
from genobeam.inputs.vcf import Variants
from genobeam.windows.windows import Drops, Origin, Windows


def from_variants(
    variants: Variants, contigs: Contigs, length: int, index: int | None = None
) -> Windows:
    """REF's first base sits at `index`, which is `length // 2` unless it is given."""
    position = variants.features["position"]
    ends = position + np.strings.str_len(variants.features["ref"])
    drops = Drops(
        contigs, Origin(variants.contig, position, ends, variants.line), variants.left_out
    )
    start = position - (length // 2 if index is None else index)
    return Windows.of(drops, start, start + length, variants.features)
