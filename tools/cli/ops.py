"""`dotfuse ops`."""

import inspect
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from dotfuse.dialects.ir.operator import OPERATORS
from dotfuse.tools.cli.console import Console, table

_Section = tuple[str, Any]


def run(options: Namespace, console: Console) -> None:
    every = {"onnx": _onnx, "ir": _ir, "passes": _passes}
    chosen = [name for name in every if getattr(options, name)] or every
    sections = {name: every[name]() for name in chosen}
    text = "\n\n".join(text for text, _ in sections.values())
    console.result(text, {name: record for name, (_, record) in sections.items()})


def _onnx() -> _Section:
    from dotfuse.dialects.onnx import supported_operators

    operators = supported_operators()
    rows = [(x.name, x.domain, x.since, "yes" if x.supported else "no", x.note) for x in operators]
    heading = ("ONNX operator", "domain", "since", "supported", "note")
    return table([heading, *rows], right=[2]), list(map(asdict, operators))


def _ir() -> _Section:
    names = sorted(name for name in OPERATORS if not name.startswith("@"))
    attributes = {name: list(inspect.signature(OPERATORS[name]).parameters) for name in names}
    rows = [(name, ", ".join(listed)) for name, listed in attributes.items()]
    return table([("operator", "attributes"), *rows]), attributes


def _passes() -> _Section:
    from dotfuse.pipelines.passes import PASSES

    return "\n".join(["pass", *PASSES]), list(PASSES)
