"""Writing weights as an IREE parameter archive (`.irpa`)."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import iree.runtime as ireert
import numpy as np

from dotfuse.dialects.dtypes import Array


def write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    index = ireert.ParameterIndex()
    for name, array in arrays.items():
        index.add_buffer(name, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    index.create_archive_file(str(path))
