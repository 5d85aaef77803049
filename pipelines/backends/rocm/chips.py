"""IREE's own description of an AMD chip, which is the one to use since IREE schedules the code."""

from __future__ import annotations

import re
from functools import cache

from dotfuse.dialects.files import scratch_folder
from dotfuse.pipelines.iree.process import iree_compile
from dotfuse.pipelines.settings import DEFAULT_TIME_LIMIT

_RDNA_WORKGROUP_MEMORY = 32768
"""IREE sizes its tiles by the workgroup memory, and with all of it RDNA's registers overflow."""


@cache
def executable_target(arch: str) -> str:
    flags = [
        "--iree-hal-target-device=hip",
        f"--iree-rocm-target={arch}",
        "--mlir-print-local-scope",
        "--compile-to=preprocessing",
    ]
    with scratch_folder() as folder:
        (source := folder / "empty.mlir").write_text("module {}")
        described = iree_compile(source, "out.mlir", flags, DEFAULT_TIME_LIMIT).read_text()
    # The bindings cannot edit this attribute. Unpacking raises if its text has another form.
    ((before, memory, after),) = re.findall(
        r"(#hal\.executable\.target<.*max_workgroup_memory_bytes = )(\d+)(.*}>)", described
    )
    return f"{before}{_RDNA_WORKGROUP_MEMORY if arch.startswith('gfx1') else memory}{after}"
