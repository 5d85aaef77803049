"""The file's own functions, written from the plans in IREE's `hal` dialect.

They are assembled as text, which is far quicker than through the bindings. No name or other text
of a user's is in it: the reflection is attached afterwards, as attributes.

A function either has no branches, or only chooses among calls. IREE merges blocks that differ just
in their numbers, and its bytecode can then mix those numbers up.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from iree.compiler import ir

from dotfuse.pipelines.iree.edits import Export, children, symbol_of, top_level
from dotfuse.pipelines.iree.host import constants, entries, recorders, transfers
from dotfuse.pipelines.iree.host.slots import Slots
from dotfuse.pipelines.iree.host.text import DEVICE
from dotfuse.runtime.plan import REPLAY_SUFFIX, Plan, function_on
from dotfuse.runtime.plan_format import plan_reflection
from dotfuse.runtime.signature import Signature


def add_host_functions(
    module: ir.Module,
    signature: Signature,
    plans: Mapping[str, Sequence[Plan]],
    exports: Sequence[Mapping[str, Export]],
) -> None:
    """At the end of the phase `executable-targets`. Plans and exports are by architecture."""
    used = dict.fromkeys(x for own in plans.values() for plan in own for x in plan.constants or ())
    names = {constant: f"@constant_{number}" for number, constant in enumerate(used)}
    written = [constants.loading(names)]
    if any(entry.state or entry.inner_dims for entry in signature.specializations):
        written.append(transfers.shared_functions())
    reflections = {}
    for entry in signature.specializations:
        reflections[entry.function] = {"iree.abi.declaration": entries.declaration(entry)}
        if are_several := len(exports) > 1:
            written.append(entries.choosing_function(entry, len(exports)))
        for position, (plan, kernels) in enumerate(
            zip(plans[entry.function], exports, strict=True)
        ):
            name = function_on(entry.function, position) if are_several else entry.function
            slots = Slots(replace(entry, function=name), plan, names, is_loaded=not are_several)
            written += [recorders.recorders(slots, kernels), entries.entry_function(slots)]
            reflections[name + REPLAY_SUFFIX] = plan_reflection(plan)
    reflections["main"] |= signature.reflection()
    for op in _parsed("\n".join(written), module):
        if op.name == "util.func" and (reflection := reflections.get(symbol_of(op))):
            texts = {key: ir.StringAttr.get(text) for key, text in reflection.items()}
            op.attributes["iree.reflection"] = ir.DictAttr.get(texts)


def _parsed(text: str, module: ir.Module) -> list[ir.Operation]:
    """Moves the ops of a text to the end of a module, whose device and functions they may use."""
    known = [f"util.global private {DEVICE} : !hal.device"]
    for function in top_level(module, "util.func"):
        kind = function.attributes["function_type"].value
        inputs, results = (", ".join(map(str, side)) for side in (kind.inputs, kind.results))
        known.append(f"util.func private @{symbol_of(function)}({inputs}) -> ({results})")
    parsed = ir.Module.parse("\n".join([*known, text]))
    ops = children(parsed.operation)[len(known) :]
    for op in ops:
        module.body.append(op)
    return ops
