"""Array types used throughout."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Ints: TypeAlias = npt.NDArray[np.int64]
Bools: TypeAlias = npt.NDArray[np.bool_]
Columns: TypeAlias = dict[str, Array]
"""Equally long arrays keyed by feature name, one row a record."""

TEXT = np.dtypes.StringDType()
