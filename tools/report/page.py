"""The report's data, and the page that holds it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.program import Program
from dotfuse.tools.graph import Box, boxes_of
from dotfuse.tools.profile import OpTime, format_seconds
from dotfuse.tools.report.layout import BOX_HEIGHT, BOX_WIDTH, lay_out
from dotfuse.tools.verification.compare import Comparison


@dataclass
class Report:
    title: str
    fused: Program
    summary: dict[str, str] = field(default_factory=dict)
    mlir: Mapping[str, str] = field(default_factory=dict)
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    times: Mapping[str, OpTime] = field(default_factory=dict)
    """Like the two before it, by the name of the `mlir_op`."""
    errors: Mapping[Instruction, Comparison] = field(default_factory=dict)

    def html(self) -> str:
        boxes = boxes_of(self.fused.get_main_module(), fused=True)
        layout = lay_out([box.inputs for box in boxes])
        data = {
            "title": self.title,
            "summary": self.summary,
            "width": layout.width,
            "height": layout.height,
            "box": (BOX_WIDTH, BOX_HEIGHT),
            "arrows": layout.arrows,
            "nodes": [
                self._node(box) | {"corner": corner}
                for box, corner in zip(boxes, layout.corners, strict=True)
            ],
        }
        script = json.dumps(data, allow_nan=False).replace("<", "\\u003c")  # No tag can end it.
        template = files("dotfuse.tools.report").joinpath("page.html").read_text("utf-8")
        return template.replace("REPORT_DATA", script)

    def _node(self, box: Box) -> dict[str, Any]:
        found = box.instruction
        name = found.modules[0].name if box.kind == "mlir_op" else box.title
        facts = {"Result": str(box.shape)}
        sections: dict[str, str] = {}
        node = {"kind": box.kind, "name": name, "title": box.title, "shape": str(box.shape)}
        node["heading"] = name
        if box.kind in ("input", "output"):
            return node | {"facts": {box.kind.title(): str(box.shape)}, "sections": sections}
        if box.kind == "mlir_op":
            node["heading"], facts["mlir_op"] = " from ".join([box.title, *found.origin[:1]]), name
        figures: dict[str, Any] = {}
        if timed := self.times.get(name):
            figures["seconds"], facts["Time"] = timed.seconds, format_seconds(timed.seconds)
            facts["Rate"] = f"{timed.teraflops:.3f} TFLOP/s, {timed.gigabytes_per_second:.1f} GB/s"
        if reason := self.fallbacks.get(name):
            sections["Why it may be slow"] = reason
        if compared := self.errors.get(found):
            error = min(1e9, compared.relative_error)
            figures |= {"error": error, "errorText": f"{error:.2g}", "failed": not compared.passed}
            facts["Relative error up to here"] = describe(compared)
            if not compared.passed:
                sections["Problems"] = "\n".join(compared.problems)
        sections["Source nodes"] = "\n".join(found.origin) or "none"
        sections["Instructions"] = "\n\n".join(map(str, found.modules)) or found.describe()
        if name in self.mlir:
            sections["MLIR, by the portable route"] = self.mlir[name]
        return node | figures | {"facts": facts, "sections": sections}


def describe(compared: Comparison) -> str:
    return f"{'' if compared.passed else 'failed: '}{compared.relative_error:.3g}"
