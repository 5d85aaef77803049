"""An emulator of AMD cards, which runs the machine code that the ROCm target gives to HIP.

    python -m tests.amd gfx942 pytest tests/kernels -k rocm

`hip.c` stands in for the HIP library, and sends each launch to `server.py`. That loads the code
object (`objects.py`), has LLVM decode it (`decoding.py`), and runs its waves (`waves.py`).
Instructions are rows of one table (`table.py`), which the files in `instructions/` fill.

An unknown instruction or modifier is a fault, and so is an access outside an allocation, LDS or
scratch memory. Time is not modelled: a load arrives at once, so a missing wait goes unnoticed.
"""

CHIPS = ("gfx942", "gfx1100", "gfx1201")
FAULTS = "DOTFUSE_AMD_FAULTS"
"""The variable that names a folder, in which each process that had faults has a list of them."""


class Fault(Exception):
    """A kernel did something that a card would not allow, or that the emulator does not know."""
