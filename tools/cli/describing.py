"""What a function takes and gives, as the commands print it."""

from dotfuse.dialects.dims.binding import range_text
from dotfuse.dialects.dims.requirements import needer
from dotfuse.runtime.signature import Specialization


def conditions_of(entry: Specialization) -> list[str]:
    """A line for each open dimension, and for each other requirement on a call."""
    return [
        *(f"  {dim} is open: {range_text(dim)}, tuned for {dim.typical}" for dim in entry.dims),
        *(f"  {needer(x.origin)} needs {x.condition}" for x in entry.requirements),
    ]


def record_of(entry: Specialization) -> dict[str, object]:
    record: dict[str, object] = {
        "inputs": {x.name: str(x.shape) for x in entry.inputs},
        "outputs": {x.name: str(x.shape) for x in entry.outputs},
    }
    if entry.dims:
        ranges = {x.name: {"min": x.min, "max": x.max, "typical": x.typical} for x in entry.dims}
        record |= {"dims": ranges, "requirements": [str(x.condition) for x in entry.requirements]}
    return record


def format_bytes(size: int) -> str:
    for unit, scale in (("B", 1), ("kB", 1e3), ("MB", 1e6)):
        if size < 999.5 * scale:
            return f"{size / scale:.3g} {unit}"
    return f"{size / 1e9:.3g} GB"
