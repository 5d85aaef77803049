"""The instructions, by family. Importing a file adds its rows to the table."""

from functools import lru_cache

from tests.amd import Fault
from tests.amd.decoding import parse
from tests.amd.instructions import control, floats, integers, lanes, loads, matrices, packed, scalar
from tests.amd.table import build, together

__all__ = ["control", "floats", "integers", "lanes", "loads", "matrices", "packed", "scalar"]


@lru_cache(maxsize=1 << 16)
def step_of(text, chip, lanes):
    """The function that executes a line of assembly. RDNA writes a pair with `::` between them."""
    instructions = [parse(part, chip, lanes) for part in text.split(" :: ")]
    steps = [build(instruction) for instruction in instructions]
    if unknown := [name for instruction in instructions for name in instruction.modifiers]:
        raise Fault(f"the emulator does not know the modifier {unknown[0]} here")
    return together(*steps) if len(steps) > 1 else steps[0]
