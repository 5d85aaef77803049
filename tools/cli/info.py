"""`dotfuse info`. It compiles nothing, and opens no device."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from textwrap import fill, indent
from typing import Any, TypeAlias

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims.requirements import strongest
from dotfuse.dialects.errors import DeviceError, InputError
from dotfuse.dialects.ir.interface import requirements_of
from dotfuse.dialects.program import Program
from dotfuse.runtime import devices
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.records import to_json
from dotfuse.runtime.signature import Input, Specialization, describe_fallbacks
from dotfuse.tools.cli.console import Console, table
from dotfuse.tools.cli.describing import conditions_of, format_bytes, record_of
from dotfuse.tools.models import Choices, companions_of, kind_of, open_model

_Section: TypeAlias = tuple[list[str], dict[str, Any]]
"""Lines of text, and the same facts for JSON."""
_KINDS = {
    "onnx": "an ONNX model",
    "saved": "a saved program",
    "text": "a text program",
    "vmfb": "a compiled model",
}


def run(options: Namespace, console: Console) -> None:
    path, kind = options.file, kind_of(options.file)
    describe = {"vmfb": _compiled, "onnx": _onnx}.get(kind, _program)
    lines, record = describe(path)
    heading = f"{path} is {_KINDS[kind]} of {format_bytes(path.stat().st_size)}"
    console.result("\n".join([heading, *lines]), {"kind": kind, **record})


def _compiled(path: Path) -> _Section:
    signature = Archive(path).signature
    entries = signature.specializations
    weights, files = _beside(companions_of(path) if signature.external_weights else [])
    try:
        device, obstacle = devices.choose(signature.devices).name, None
    except (DeviceError, InputError) as error:
        device, obstacle = None, str(error)
    lines = [line for x in entries for line in ("", f"function {x.function}", *_function(x))]
    lines += ["", "it needs", f"  IREE's runtime {signature.iree_release}", *weights]
    lines += [_wrapped(f"{'or ' * bool(i)}{_needed(x)}") for i, x in enumerate(signature.devices)]
    lines += ["", f"it runs here on {device}" if device else f"it cannot run here: {obstacle}"]
    lines += [describe_fallbacks(signature.fallbacks)] if signature.fallbacks else []
    return lines, {
        "specializations": list(map(_function_record, entries)),
        "target": signature.target,
        "iree_release": signature.iree_release,
        "devices": list(map(to_json, signature.devices)),
        "weight_files": files,
        "runs_on": device,
        "obstacle": obstacle,
    }


def _onnx(path: Path) -> _Section:
    """A model that cannot be imported is described as it declares itself, with the reason."""
    from dotfuse.dialects.onnx import parse_onnx
    from dotfuse.dialects.onnx.interface import required_inputs
    from dotfuse.dialects.onnx.model import Model
    from dotfuse.dialects.onnx.tensors import external_locations

    model = Model.open(path)
    graph, obstacle = model.proto.graph, None
    try:
        lines, record = _interface(parse_onnx(model))
    except InputError as error:
        obstacle = str(error).removeprefix(f"{model.label}: ")
        inputs, outputs = _declared(required_inputs(graph)), _declared(graph.output)
        lines = ["", *_tensors("takes", inputs.items()), *_tensors("gives", outputs.items())]
        record = {"specializations": [{"inputs": inputs, "outputs": outputs}]}
    opsets = {x.domain or "ai.onnx": x.version for x in model.proto.opset_import}
    counts = dict(Counter(node.op_type for node in graph.node).most_common())
    weights, files = _beside([path.parent / name for name in external_locations(model.proto)])
    lines += ["", "it needs", *weights]
    lines += [_wrapped(f"opsets: {', '.join(f'{name} {n}' for name, n in opsets.items())}")]
    lines += [_wrapped(f"operators: {', '.join(f'{x} ({n})' for x, n in counts.items())}"), ""]
    lines += [f"it does not import as it is: {obstacle}" if obstacle else "dotfuse can import it"]
    facts = {"opsets": opsets, "operators": counts, "weight_files": files, "obstacle": obstacle}
    return lines, record | facts


def _program(path: Path) -> _Section:
    return _interface(*open_model(path, Choices(), {}))


def _interface(program: Program) -> _Section:
    main = program.get_main_module()
    entry = replace(Specialization.of(main), requirements=tuple(strongest(requirements_of(main))))
    return ["", *_function(entry)], {"specializations": [_function_record(entry)]}


def _function(entry: Specialization) -> list[str]:
    sizes = conditions_of(entry)
    sizes += [f"  {dim} depends on the data" for dim in entry.inner_dims if _shows(entry, dim)]
    return [
        *_tensors("takes", [(x.name, x.shape, _valid_values(x)) for x in entry.inputs]),
        *_tensors("gives", [(x.name, x.shape) for x in entry.outputs]),
        *_tensors("keeps", [(x.name, x.before, f"from {x.output}") for x in entry.state]),
        *(["where", *sizes] if sizes else []),
    ]


def _function_record(entry: Specialization) -> dict[str, object]:
    state = {"state": {x.name: str(x.before) for x in entry.state}} if entry.state else {}
    return {"function": entry.function, **record_of(entry), **state}


def _shows(entry: Specialization, dim: object) -> bool:
    return any(dim in output.shape.dims for output in entry.outputs)


def _valid_values(tensor: Input) -> str:
    return "" if tensor.index_limit is None else f"indices below {tensor.index_limit}"


def _tensors(verb: str, rows: Iterable[Sequence[object]]) -> list[str]:
    listed = list(rows)
    return [f"it {verb}", indent(table(listed), "  ")] if listed else []


def _declared(values: Iterable[Any]) -> dict[str, str]:
    from dotfuse.dialects.onnx.interface import Declared

    def described(info: Any) -> str:
        try:
            return str(Declared.of(info))
        except InputError:
            return "of a type that dotfuse lacks"

    return {info.name: described(info) for info in values}


def _beside(files: Sequence[Path]) -> tuple[list[str], list[str]]:
    names = sorted(set(map(str, files)))
    return [_wrapped(f"its weights in {', '.join(names)}")] if names else [], names


def _needed(device: Device) -> str:
    needs = sorted(device.features)
    if device.api != "cpu":
        operands = dict.fromkeys(str(shape.operand) for shape in device.matrix_shapes)
        needs += [f"subgroups of {device.subgroup_size}"]
        needs += [f"matrix instructions for {x}" for x in operands]
    details = f", with {', '.join(needs)}" if needs else ""
    return f"a {device.api} device like {device.arch or device.name}{details}"


def _wrapped(text: str) -> str:
    return fill(
        text,
        100,
        initial_indent="  ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
