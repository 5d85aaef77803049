"""One dot, convolution or attention as IREE's users write it, for IREE to schedule by itself."""

import hashlib
import math
import subprocess
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from dotfuse.dialects.files import scratch_folder
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.networks import Attention

_FLAGS = (
    "--iree-hal-target-device=hip",
    "--iree-opt-level=O3",
    "--iree-dispatch-creation-enable-fuse-padding-into-linalg-consumer-ops",
)


def source_of(root: Instruction) -> str:
    """A `main` with no epilogue, whose batches are one axis. A dot's B is turned, as is best."""
    if isinstance(root.op, Attention):
        return _attention(root, root.op)
    return _convolution(root, root.op) if isinstance(root.op, Convolution) else _dot(root)


def compile_for(arch: str, source: str, folder: Path) -> Path:
    """The `.vmfb`. Its assembly is in the same folder. Raises CalledProcessError if IREE fails."""
    tool = find_tool("iree-compile")
    dump = f"--iree-hal-dump-executable-intermediates-to={folder}"
    command = [tool, "-", *_FLAGS, f"--iree-rocm-target={arch}", dump, "-o", "main.vmfb"]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True, capture_output=True)
    return folder / "main.vmfb"


def assembly_for(arch: str, source: str, work: Path) -> str:
    """It is kept in `work`, and is empty if IREE cannot compile the source."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    if not (kept := work / f"iree-{arch}-{digest}.s").exists():
        with scratch_folder() as folder:
            try:
                compile_for(arch, source, folder)
                kept.write_text("".join(path.read_text() for path in folder.glob("*.rocmasm")))
            except subprocess.CalledProcessError:
                kept.write_text("")
    return kept.read_text()


def _element(dtype: DType) -> str:
    return f"f{str(dtype)[1:].upper()}" if dtype.is_fp8 else str(dtype).replace("u", "i")


def _tensor(dtype: DType, *lens: int) -> str:
    return f"tensor<{''.join(f'{n}x' for n in lens)}{_element(dtype)}>"


def _maps(loops: str, *operands: str) -> str:
    """Each letter is a loop."""
    maps = (f"affine_map<({', '.join(loops)}) -> ({', '.join(own)})>" for own in operands)
    return f"indexing_maps = [{', '.join(maps)}]"


def _main(parameters: dict[str, str], body: str, result: str) -> str:
    listed = ", ".join(f"%{name}: {kind}" for name, kind in parameters.items())
    return f"func.func @main({listed}) -> {result} {{\n{body}\nreturn %result : {result}\n}}"


def _summed(root: Instruction, op: str, *lens: int) -> tuple[str, str]:
    """An op that adds into zeros of 32 bits, and the type of its result."""
    dtype, zero = (DType.F32, "0.0") if root.inputs[0].shape.dtype.is_float else (DType.I32, "0")
    sums = _tensor(dtype, *lens)
    body = f"""%zero = arith.constant {zero} : {dtype}
        %empty = tensor.empty() : {sums}
        %zeros = linalg.fill ins(%zero : {dtype}) outs(%empty : {sums}) -> {sums}
        %result = {op} outs(%zeros : {sums}) -> {sums}"""
    return body, sums


def _dot(root: Instruction) -> str:
    (*batch, m, n), shape = root.shape.lens, root.inputs[0].shape
    a, b = (_tensor(shape.dtype, math.prod(batch), rows, shape.lens[-1]) for rows in (m, n))
    op = f"linalg.batch_matmul {_maps('bmnk', 'bmk', 'bnk', 'bmn')} ins(%a, %b : {a}, {b})"
    return _main({"a": a, "b": b}, *_summed(root, op, math.prod(batch), m, n))


def _convolution(root: Instruction, op: Convolution) -> str:
    """Of an image with its channels last, in one group or in one for each channel."""
    x, w = (operand.shape for operand in root.inputs)
    axes, (batch, *sides, channels) = op.window(x, w), x.lens
    read = [(a.outputs - 1) * a.stride + (a.taps - 1) * a.dilation + 1 for a in axes]
    after = [max(n - side - a.before, 0) for n, side, a in zip(read, sides, axes, strict=True)]
    wide = (a.before + side + n for a, side, n in zip(axes, sides, after, strict=True))
    image, padded = _tensor(x.dtype, *x.lens), _tensor(x.dtype, batch, *wide, channels)
    name, filters = "conv_2d_nhwc_fhwc", _tensor(w.dtype, *w.lens)
    if op.group > 1:
        name, filters = "depthwise_conv_2d_nhwc_hwc", _tensor(w.dtype, *w.lens[1:3], channels)
    element, low = _element(x.dtype), [0, *(a.before for a in axes), 0]
    pad = f"""%nothing = arith.constant {"0.0" if x.dtype.is_float else "0"} : {element}
        %padded = tensor.pad %x low{low} high{[0, *after, 0]} {{
          ^bb0(%0: index, %1: index, %2: index, %3: index): tensor.yield %nothing : {element}
        }} : {image} to {padded}
    """
    window = (
        f"strides = dense<{[a.stride for a in axes]}> : tensor<2xi64>, "
        f"dilations = dense<{[a.dilation for a in axes]}> : tensor<2xi64>"
    )
    product = f"linalg.{name} {{{window}}} ins(%padded, %w : {padded}, {filters})"
    body, result = _summed(root, product, *root.shape.lens)
    return _main({"x": image, "w": filters}, pad + body, result)


def _attention(root: Instruction, op: Attention) -> str:
    """A mask is one bias for each key."""
    dtype, batch = root.shape.dtype, math.prod(root.shape.lens[:-2])
    q, k, v, result = (_tensor(dtype, batch, *x.shape.lens[-2:]) for x in (*root.inputs[:3], root))
    bias = {"bias": _tensor(dtype, batch, root.inputs[1].shape.lens[-2])} if root.inputs[3:] else {}
    operands = {"q": q, "k": k, "v": v, "scale": _element(dtype), **bias}
    maps = _maps("bmnkj", "bmk", "bjk", "bjn", "", *["bj"] * len(bias), "bmn")
    body = f"""%scale = arith.constant {op.scale:e} : {_element(dtype)}
        %empty = tensor.empty() : {result}
        %result = iree_linalg_ext.attention <{{{maps}}}>
          ins(%{", %".join(operands)} : {", ".join(operands.values())}) outs(%empty : {result}) {{
          ^bb0(%score: f32): iree_linalg_ext.yield %score : f32
        }} -> {result}"""
    return _main({"q": q, "k": k, "v": v, **bias}, body, result)
