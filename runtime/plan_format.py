"""Plans as they are stored: JSON in the reflection of `f.replay`, under a key with its version."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from dotfuse.dialects.dims import Dim
from dotfuse.runtime.plan import Invoke, Operand, Place, Plan
from dotfuse.runtime.records import from_json, to_json
from dotfuse.runtime.signature import Specialization

_KEY, _KEY_OF_VERSION_1 = "dotfuse.plan.2", "dotfuse.plan.1"


def plan_reflection(plan: Plan) -> dict[str, str]:
    """Stores a plan as a list of one. In older files, the list has one for each architecture."""
    return {_KEY: json.dumps(to_json((plan,)), separators=(",", ":"))}


def read_plan(reflection: Mapping[str, str], architecture: int, dims: Sequence[Dim]) -> Plan | None:
    """None if there is none of a known version. Raises ValueError or TypeError if it is damaged."""
    if _KEY in reflection:
        return from_json(tuple[Plan, ...], json.loads(reflection[_KEY]), dims)[architecture]
    if _KEY_OF_VERSION_1 in reflection:  # It was one run, and had `stages` in place of `steps`.
        record = dict(json.loads(reflection[_KEY_OF_VERSION_1]))
        return from_json(Plan, record | {"steps": [{"stages": record.get("stages")}]})
    return None


def plain_call(entry: Specialization) -> Plan:
    """For a function that has no plan: IREE calls it as it is."""
    shapes = [x.shape for x in entry.inputs] + [x.shape for x in entry.outputs]
    tensors = [Operand(Place(slot), shape) for slot, shape in enumerate(shapes)]
    inputs, outputs = tuple(tensors[: len(entry.inputs)]), tuple(tensors[len(entry.inputs) :])
    blocks, results = tuple(x.shape.bytes for x in outputs), tuple(x.place for x in outputs)
    return Plan(blocks, results, (Invoke(entry.function, inputs, outputs),), ())
