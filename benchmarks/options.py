"""The flags that the commands share."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.results import Result

CORES = os.cpu_count() or 1

Models = Annotated[str, typer.Option(help="Names from the catalog, separated by commas.")]
Targets = Annotated[str, typer.Option(help="dotfuse's targets: cuda, vulkan, rocm, cpu.")]
Tuning = Annotated[
    Path | None, typer.Option(exists=True, help="Also build with this tuning record.")
]
Portable = Annotated[bool, typer.Option("--portable", help="Leave every kernel to IREE.")]
Top = Annotated[int, typer.Option(min=0, help="How many of a profile's kernels to print.")]
Work = Annotated[
    Path | None,
    typer.Option(file_okay=False, help="Keep exports, references and builds here, to reuse them."),
]
Json = Annotated[Path | None, typer.Option(dir_okay=False, help="Write every figure to this file.")]
Jobs = Annotated[int, typer.Option(min=1, help="Processes that prepare at once.")]
Seconds = Annotated[float, typer.Option(min=0, help="Time spent on each measure in each round.")]
Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contestant takes.")]
Timeout = Annotated[float, typer.Option(min=0, help="Seconds allowed for an export or a compile.")]
RunTimeout = Annotated[float, typer.Option(min=0, help="Seconds allowed for one turn or check.")]


def names(flag: str, text: str, known: Collection[str]) -> list[str]:
    """A list separated by commas, or `none`."""
    chosen = [] if text == "none" else _split(text)
    for name in chosen:
        if name not in known:
            raise typer.BadParameter(f"'{name}' is not one of {', '.join(known)}", param_hint=flag)
    return chosen


def counts(flag: str, text: str) -> list[int]:
    if not all(word.isdecimal() and int(word) > 0 for word in _split(text)):
        raise typer.BadParameter(f"'{text}' is not a list of positive numbers", param_hint=flag)
    return [int(word) for word in _split(text)]


@contextlib.contextmanager
def work_folder(chosen: Path | None) -> Iterator[Path]:
    if chosen is None:
        with tempfile.TemporaryDirectory(prefix="dotfuse-benchmark-") as temporary:
            yield Path(temporary)
    else:
        chosen.mkdir(parents=True, exist_ok=True)
        yield chosen


def exit_status(results: Sequence[Result]) -> typer.Exit:
    """1 if dotfuse failed or was wrong anywhere. What peers do is only reported."""
    return typer.Exit(int(any(not r.is_peer and r.status != "ok" for r in results)))


def _split(text: str) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in text.split(",") if word.strip()))
