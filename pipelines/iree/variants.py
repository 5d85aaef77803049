"""Choosing among several architectures in one file.

IREE tells variants apart only by their format, which all ROCm architectures share, so it would
load the first on any card. Here each gets a condition, which asks the program that loads the file.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import cycle, islice

from iree.compiler import ir
from iree.compiler.dialects import arith, hal, util

from dotfuse.lowering.tensors import nested_ops
from dotfuse.pipelines.iree.edits import children, symbol_of, top_level

QUESTION = "dotfuse.architecture"
"""An optional import that gives a position in the signature's devices. Without it that is 0."""
_ANY = "position"
_DEFAULT = "first_architecture"
_SOURCE, _OWNED = "hal.executable.source", "on"


def gathered(module: ir.Module, others: Sequence[ir.Module]) -> ir.Operation:
    """A copy of the module, with the kernels of later architectures. Their names say whose."""
    whole = module.operation.clone(ip=False)
    body = whole.regions[0].blocks[0]
    for other in others:
        for source in children(other.operation):
            source.clone(ip=ir.InsertionPoint(body))
    sources = (op for op in children(whole.operation) if op.name == _SOURCE)
    for position, own in enumerate([module, *others]):
        for source in islice(sources, len(top_level(own, _SOURCE))):
            name = f"{_OWNED}{position}_{symbol_of(source)}"
            source.attributes["sym_name"] = ir.StringAttr.get(name, module.context)
    return whole


def owner_of(source: ir.Operation) -> str:
    """The start that `gathered` gave to a kernel's name, if any."""
    found = re.match(rf"{_OWNED}\d+_", symbol_of(source))
    return found[0] if found else ""


def keep_own_variants(module: ir.Module, architectures: int) -> None:
    """Edits a `gathered` module at the end of the phase `executable-sources`.

    IREE has copied each kernel for every architecture, and it loads every executable on any card.
    So each executable gets one kernel of each architecture, and one that has too few repeats some.
    """
    executables = top_level(module, "hal.executable")
    owned = [
        [x for x in executables if symbol_of(x).startswith(f"{_OWNED}{position}_")]
        for position in range(architectures)
    ]
    longest = max(owned, key=len)
    portable = [x for x in executables if not any(x in own for own in owned)]
    for position, own in enumerate(owned):
        if own is longest:
            continue
        for host, guest in zip(longest, cycle(own or portable), strict=False):
            foreign = children(host)[position]
            children(guest)[position].clone(ip=ir.InsertionPoint(foreign))
            foreign.erase()
        for guest in own:
            guest.erase()


def keep_binaries_apart(module: ir.Module) -> None:
    """IREE stores equal binaries once, but a plan names each by its executable and variant.

    A binary holds the locations of its exports, so these are made to differ.
    """
    for executable in top_level(module, "hal.executable"):
        for position, variant in enumerate(children(executable)[:-1]):
            for op in children(variant):
                if op.name == "hal.executable.export":
                    op.location = ir.Location.file(symbol_of(executable), position, 0)


def add_conditions(module: ir.Module) -> None:
    """Edits a module at the end of IREE's phase `executable-sources`."""
    for op in module.body.operations:
        if op.operation.name == "hal.executable":
            *variants, _ = op.regions[0].blocks[0].operations
            for position, variant in enumerate(variants):
                with ir.InsertionPoint.at_block_begin(variant.regions[0].blocks[0]):
                    _emit_condition(position)


def asking_for_architecture(result: str) -> str:
    """As text, an op that gives the architecture's position once `answer_conditions` has run."""
    return (
        f'%asked, {result} = hal.device.query<%device : !hal.device> key("{QUESTION}" :: "{_ANY}") '
        ": i1, i32"
    )


def answer_conditions(module: ir.Module) -> None:
    """Edits it at the end of the phase `hal`, where the conditions can reach an import."""
    number = ir.IntegerType.get_signless(32)
    for op in nested_ops(module):
        if op.name == "hal.device.query" and op.attributes["category"].value == QUESTION:
            with ir.InsertionPoint(op):
                answer, key = util.call([number], QUESTION, []), op.attributes["key"].value
                if key != _ANY:
                    position = arith.constant(number, int(key))
                    answer = arith.cmpi(arith.CmpIPredicate.eq, answer, position)
            op.results[1].replace_all_uses_with(answer)
            op.erase()
    with ir.InsertionPoint.at_block_begin(module.body):
        _declare_question()


def _emit_condition(position: int) -> None:
    device, flag = ir.Type.parse("!hal.device"), ir.IntegerType.get_signless(1)
    condition = hal.ExecutableConditionOp(ir.TypeAttr.get(ir.FunctionType.get([device], [flag])))
    with ir.InsertionPoint(body := condition.regions[0].blocks.append(device)):
        query = hal.DeviceQueryOp(flag, flag, body.arguments[0], QUESTION, str(position))
        hal.return_([query.results[1]])


def _declare_question() -> None:
    number = ir.IntegerType.get_signless(32)
    kind = ir.TypeAttr.get(ir.FunctionType.get([], [number]))
    question = util.FuncOp(QUESTION, kind, sym_visibility="private")
    question.attributes["vm.fallback"] = ir.FlatSymbolRefAttr.get(_DEFAULT)
    default = util.FuncOp(_DEFAULT, kind, sym_visibility="private")
    with ir.InsertionPoint(default.regions[0].blocks.append()):
        util.return_([arith.constant(number, 0)])
