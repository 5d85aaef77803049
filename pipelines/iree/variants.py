"""Choosing among several architectures in one file.

IREE tells variants apart only by their format, which all ROCm architectures share, so it would
load the first on any card. Here each gets a condition, which asks the program that loads the file.
"""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import arith, hal, util

from dotfuse.lowering.tensors import nested_ops

QUESTION = "dotfuse.architecture"
"""An optional import that gives a position in the signature's devices. Without it that is 0."""
_ANY = "position"
_DEFAULT = "first_architecture"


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
