"""What a command prints: results on stdout, and all else on stderr."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Sequence
from typing import Any

_SYNTAX = re.compile(
    r"""(?P<string>"(?:[^"\\\n]|\\.)*") | (?P<comment>//.*) | (?P<value>[%@^][\w.$#:-]+)
    | (?P<type>\b(?:bf16|f8e\w+|[fiu]\d+|bool|index|tensor|memref|vector)\b)
    | (?P<operator>(?<==\ )[a-z_][\w.]*|\b[a-z_]\w*(?:\.\w+)+|^module\b)""",
    re.VERBOSE | re.MULTILINE,
)
_COLOURS = {"string": "32", "comment": "2", "value": "36", "type": "33", "operator": "1;35"}


class Console:
    def __init__(self, *, quiet: bool, as_json: bool) -> None:
        self._quiet, self.as_json = quiet, as_json
        self._start = time.monotonic()
        self._line_is_open = False

    def result(self, text: str, record: Any) -> None:
        """Prints one or the other."""
        self.end_phase()
        print(json.dumps(record, indent=2, allow_nan=False) if self.as_json else text, flush=True)

    def stream(self, piece: str) -> None:
        """A part of a result that is still growing. In JSON, only the whole is printed."""
        if not self.as_json:
            self.end_phase()
            print(piece, end="", flush=True)

    def phase(self, name: str) -> None:
        """On a terminal, each phase takes the place of the last."""
        line = f"[{time.monotonic() - self._start:5.1f}s] {name}"
        if self._quiet or "\n" in name or not _is_terminal(sys.stderr):
            self.note(line)
            return
        self.end_phase()
        print(line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
        self._line_is_open = True

    def end_phase(self) -> None:
        if self._line_is_open:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._line_is_open = False

    def note(self, message: str) -> None:
        if not self._quiet:
            self._say(message)

    def warn(self, message: str) -> None:
        self._say(f"warning: {message}")

    def error(self, message: str) -> None:
        self._say(f"error: {message}")

    def _say(self, message: str) -> None:
        self.end_phase()
        print(message, file=sys.stderr, flush=True)


def highlighted(code: str) -> str:
    """Programs, MLIR and assembly in colour, if stdout is a terminal that wants it."""
    if not _is_terminal(sys.stdout) or os.environ.get("NO_COLOR"):
        return code
    return _SYNTAX.sub(lambda m: f"\x1b[{_COLOURS[str(m.lastgroup)]}m{m[0]}\x1b[0m", code)


def table(rows: Sequence[Sequence[object]], right: Sequence[int] = ()) -> str:
    """Columns as wide as their widest cells. Those numbered in `right` align right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    cells = (
        [f"{cell!s:{'>' if i in right else '<'}{widths[i]}}" for i, cell in enumerate(row)]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in cells)


def _is_terminal(stream: Any) -> bool:
    return bool(stream.isatty()) and os.environ.get("TERM") != "dumb"
