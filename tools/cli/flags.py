"""Every command's flags. Each command is the module of its name in this folder."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from dotfuse import __version__
from dotfuse.tools.ranges import Range

_Parser = argparse.ArgumentParser
_STAGES = "imported (default), optimized, fused, mlir, flow, stream, plan, hal or asm"


class _TerseParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see `{self.prog} --help`\n")


def build_parser() -> _Parser:
    parser = _TerseParser(
        prog="dotfuse",
        description="Compiles a model into one .vmfb for a Vulkan, ROCm or CUDA GPU, or a CPU.",
        epilog="Exit codes: 0 success, 1 a failed verification, 2 bad input, 3 a compiler or "
        "device failure.",
    )
    parser.add_argument("-v", "--version", action="version", version=f"dotfuse {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, *groups) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=f"%(prog)s{''.join(_OPERANDS.get(x, '') for x in groups)} [options]",
            allow_abbrev=False,
        )
        for add_flags in (*groups, _messages):
            add_flags(command)
    return parser


# fmt: off
def _model(parser: _Parser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", type=_path, help=".onnx, a text program or a saved one"
    )
    flag = parser.add_argument_group("model and inputs").add_argument
    flag("--dim", metavar="NAME=SIZES", type=_dim, action="append", default=[],
         help="N pins a dimension, N,N... puts several sizes in one file, and MIN..MAX[@TYPICAL] "
         "narrows one that stays open")
    flag("--batch", metavar="N", type=_count, help="the size of each input's first dimension")
    flag("--input-dim", metavar="@NAME N", nargs="+", action="extend", default=[],
         help="an input's whole shape")
    flag("--input", metavar="[NAME=]FILE", action="append", default=[],
         help=".npy, .npz, .pb or .safetensors; its shape pins dimensions too")
    for digit, word in enumerate(("zeros", "ones")):
        flag(f"--fill{digit}", metavar="NAME", nargs="+", action="extend", default=[],
             help=f"inputs that are all {word}")
    flag("--state", metavar="OUTPUT=INPUT", nargs="?", const="", action="append", default=[],
         help="keep an output on the device as the next call's input; alone, by the usual names")
    flag("--seed", metavar="N", type=_count, default=0, help="for the inputs that are generated")
    flag("-t", "--trim", metavar="N", type=_count, default=0, help="drop the last N instructions")
    flag("-p", "--apply-pass", metavar="NAME", action="append", default=[],
         help="then run this pass; `dotfuse ops --passes` lists them")
    _target(parser)
    _precision(parser)


def _target(parser: _Parser) -> None:
    group = parser.add_argument_group("target")
    one, flag = group.add_mutually_exclusive_group().add_argument, group.add_argument
    one("--target", type=str.lower, help="ref, cpu, vulkan, rocm or cuda; the best one by default")
    one("--gpu", action="store_true", help="the best GPU")
    for name in ("cpu", "ref"):
        one(f"--{name}", dest="target", action="store_const", const=name, help=f"--target {name}")
    flag("--arch", help="compile for a device that may be absent, such as gfx942, rdna3 or sm_90")
    flag("--portable", action="store_true", help="only tosa and linalg, scheduled by IREE")
    way = group.add_mutually_exclusive_group().add_argument
    way("--tf32", action="store_true", help="let a GPU round the operands of f32 dots, for speed")
    way("--plain-f32", action="store_true", help="keep f32 dots off a GPU's 16-bit matrix cores")
    flag("--tuning", metavar="FILE", type=_path, help="a tuning record other than the user's own")
    flag("--no-cache", action="store_true", help="neither read nor write the cache")
    flag("--time-limit", metavar="SECONDS", type=_amount, help="for each run of IREE")


def _precision(parser: _Parser) -> None:
    flag = parser.add_argument_group("precision").add_argument
    for name in ("fp16", "bf16", "int8", "fp8"):
        flag(f"--{name}", action="store_true", help=f"quantize to {name}")
    flag("--int4-weights", action="store_true", help="store weights in 4 bits")
    flag("--block-size", metavar="N", type=_count, help="how many 4-bit weights share a scale")
    flag("--calibration", metavar="FILE", type=_path, nargs="+", action="extend", default=[],
         help="sample inputs: .npz or .safetensors files, or a folder of them")
    flag("--percentile", metavar="P", type=_amount, help="clip 8-bit ranges here, such as 99.99")
    flag("--keep-float", metavar="PATTERN", action="append", default=[],
         help="exempt the nodes or operators that match")
    flag("--max-error", metavar="E", type=_amount,
         help="keep the fewest layers wide that meet this relative error")


def _messages(parser: _Parser) -> None:
    flag = parser.add_argument_group("messages").add_argument
    flag("--json", action="store_true", help="print the result as JSON")
    flag("-q", "--quiet", action="store_true", help="print no progress")
    flag("--debug", action="store_true", help="print the traceback of an error")


def _compile(parser: _Parser) -> None:
    flag = parser.add_argument
    flag("-o", "--output", metavar="FILE", type=_path, help="by default, MODEL's name with .vmfb")
    flag("--dump", metavar="DIR", type=_path, help="keep every stage in numbered files")


def _run(parser: _Parser) -> None:
    parser.add_argument("-o", "--output", metavar="OUT.npz", type=_path, help="outputs, by name")


def _threads(parser: _Parser) -> None:
    parser.add_argument("--threads", metavar="N", type=_count,
                        help="for the CPU; by default, one for each core")


def _perf(parser: _Parser) -> None:
    parser.add_argument("--against", dest="peer", type=str.lower, choices=["onnxruntime"],
                        help="also time the ONNX model there, and compare the results")
    parser.add_argument("--roofline", action="store_true",
                        help="compare each kernel with the device's best, costliest first")


def _info(parser: _Parser) -> None:
    parser.add_argument("file", metavar="FILE", type=_path, help="a model or a .vmfb")


def _verify(parser: _Parser) -> None:
    one, flag = parser.add_mutually_exclusive_group().add_argument, parser.add_argument
    for short, mode, summary in (
        ("-i", "per_instruction", "also check each instruction alone"),
        ("-r", "reduce", "also check every prefix"),
        ("-b", "bisect", "search for the shortest prefix that fails"),
    ):
        name = f"--{mode.replace('_', '-')}"
        one(short, name, dest="mode", action="store_const", const=mode, help=summary)
    one("-c", "--compiled", "--compiled-model", metavar="FILE", type=_path, help="check this .vmfb")
    flag("--against", metavar="[NAME=]FILE", action="append", default=[],
         help="compare with these saved outputs, or with `onnxruntime`, and not with the reference")
    flag("--rms-tol", metavar="X", type=_amount, help="the limit of the rms error")
    flag("--rel-tol", metavar="X", type=_amount, help="the limit of the relative error")
    for name in ("--atol", "--rtol"):
        flag(name, metavar="X", type=_amount, help="each element's bound: atol + rtol * |want|")
    flag("--ref-use-double", action="store_true", help="run the reference in f64")
    flag("--reproducer", metavar="DIR", type=_path, help="where a search puts it; implies -b")


def _read(parser: _Parser) -> None:
    one, flag = parser.add_mutually_exclusive_group().add_argument, parser.add_argument
    flag("--stage", type=str.lower, help=_STAGES)
    flag("--op", metavar="NAME", help="only the mlir_op that has this name or holds this node")
    one("--explain", action="store_true", help="list the fusions that were made and refused")
    one("-g", "--graphviz", action="store_true", help="print the graph as DOT")
    one("--full", action="store_true", help="print the weights too")
    flag("-o", "--output", metavar="FILE", type=_path,
         help="write to a file; .dfp is a saved program, and .dfir its text in full")


def _timing(parser: _Parser) -> None:
    parser.add_argument("--seconds", type=_amount, default=3.0, help="time to spend measuring")


def _tune(parser: _Parser) -> None:
    flag = parser.add_argument
    flag("--seconds", type=_amount, default=300.0, help="the time budget; 300 by default")
    flag(
        "--candidates", metavar="N", type=_count, default=25, help="tilings to try for each problem"
    )


def _report(parser: _Parser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", type=_path, default=Path("report.html"),
                        help="by default, report.html")


def _generate(parser: _Parser) -> None:
    flag = parser.add_argument
    flag("folder", metavar="FOLDER", type=_path, help="a model with its tokenizer, as on the Hub")
    flag("--prompt", metavar="TEXT", required=True, help="the user's message, or a text to go on")
    one = parser.add_mutually_exclusive_group().add_argument
    one("--system", metavar="TEXT", help="the chat's system message")
    one("--raw", action="store_true", help="do not apply the chat template")
    flag("--variant", metavar="NAME", help="such as q4, for onnx/model_q4.onnx")
    flag("--max-new-tokens", metavar="N", type=_count, help="256, unless the model says otherwise")
    flag = parser.add_argument_group("sampling, if not as the model's settings say").add_argument
    flag("--temperature", metavar="T", type=_amount, help="0 always takes the likeliest token")
    flag("--top-k", metavar="K", type=_count, help="draw from the K likeliest tokens")
    flag("--top-p", metavar="P", type=_amount, help="draw from the likeliest that add up to P")
    flag("--seed", metavar="N", type=_count, help="repeat the same draws")


def _devices(parser: _Parser) -> None:
    flag = parser.add_argument
    flag("--check", action="store_true", help="run kernels against the reference, and time them")
    flag("--target", choices=("cpu", "vulkan", "cuda", "rocm"), help="only this target's devices")
    flag("-o", "--output", metavar="FILE", type=_path, help="by default, dotfuse-check.json")


def _ops(parser: _Parser) -> None:
    one = parser.add_mutually_exclusive_group().add_argument
    one("--onnx", action="store_true", help="only the ONNX operators")
    one("--ir", action="store_true", help="only the operators of programs")
    one("--passes", action="store_true", help="only the passes")


def _cache(parser: _Parser) -> None:
    parser.add_argument("--clear", action="store_true", help="empty it")
# fmt: on


_Flags = Callable[[_Parser], None]
_OPERANDS: dict[_Flags, str] = {
    _model: " MODEL",
    _info: " FILE",
    _generate: " FOLDER --prompt TEXT",
}
_COMMANDS: dict[str, tuple[str, *tuple[_Flags, ...]]] = {
    "info": ("say what a model or a .vmfb takes, gives and needs", _info),
    "compile": ("write a .vmfb", _compile, _model),
    "run": ("run a model or a .vmfb", _run, _threads, _model),
    "generate": ("stream a language model's answer to a prompt", _generate, _target, _precision),
    "verify": ("compare a target with the numpy reference", _verify, _model),
    "read": ("print a model at one stage of compiling", _read, _model),
    "perf": ("time a model or a .vmfb, and each mlir_op", _timing, _threads, _perf, _model),
    "tune": ("measure tilings on the device, and record the best", _tune, _model),
    "report": (
        "draw the fused graph, with times and errors, on one page",
        _report,
        _timing,
        _model,
    ),
    "devices": ("list the devices, best first, or check them", _devices),
    "ops": ("list operators and passes", _ops),
    "cache": ("show or clear the cache of compiled files", _cache),
}


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def _count(text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 10^18")
    return int(text)


def _amount(text: str) -> float:
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up, such as 0.01 or 1e-3")


def _dim(text: str) -> tuple[str, list[int] | Range]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=N or NAME=MIN..MAX, such as batch_size=1"
        )
    try:
        if ".." in sizes or "@" in sizes:
            return name.strip(), Range.parse(sizes)
        return name.strip(), [_count(size) for size in sizes.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    except argparse.ArgumentTypeError as error:
        forms = "write NAME=N, NAME=N,N... or NAME=MIN..MAX"
        raise argparse.ArgumentTypeError(f"{error}; {forms}") from error
