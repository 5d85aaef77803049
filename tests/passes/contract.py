"""What lowering may assume of a program after fusion, as assertions."""

from dotfuse.dialects.composite import Composite
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.structure import dependency_order
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Dot
from dotfuse.dialects.ops.movement import Concat
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose
from dotfuse.pipelines.passes.fusion.group import MAX_BINDINGS

OUTER = {
    "@param",
    "@literal",
    "@return",
    "reshape",
    "get_tuple_elem",
    "if",
    "loop",
    "measure",
    "mlir_op",
}

_QUANTIZED = (DType.I4, DType.U4, DType.I8, DType.U8)


def assert_fused(program):
    names = [module.name for module in program.modules]
    assert len(names) == len(set(names))
    for module in program.modules:
        for instruction in module if not module.bypass else ():
            assert instruction.name in OUTER
            if instruction.name == "mlir_op":
                _assert_mlir_op(instruction)


def _assert_mlir_op(instruction):
    (body,), root = instruction.modules, instruction.op.op
    assert body.bypass
    assert len(instruction.inputs) + len(body.results) <= MAX_BINDINGS
    steps = [x for x in body if x.name not in ("@param", "@return")]
    if [x.name for x in steps] == ["@literal", "multibroadcast"]:
        return  # It may be empty, since no literal can be a result of open shape.
    for step in steps:
        assert step.user_count and not step.modules
        assert not isinstance(step.op, Composite) or step.op == root
        assert step.literal is None or not step.shape.rank
        assert all(x.shape.elements != 0 for x in (step, *step.inputs))
    computing = [x for x in steps if x.inputs and not x.op.has(Trait.VIEW | Trait.MOVES)]
    anchors = [x for x in computing if not isinstance(x.op, Elementwise)]
    if root.has(Trait.ROOT):
        *norms, product = anchors
        assert all(isinstance(x.op, Reduce) and isinstance(root, Dot) for x in norms)
        _assert_root(body, steps, product, has_norm=bool(norms))
    elif isinstance(root, Reduce):
        _assert_reduction(body, steps, anchors)
    elif root.name == "pointwise":
        assert not anchors
        assert len({result.shape.lens for result in body.results}) == 1
    else:
        assert [x.op for x in steps if x.name != "get_tuple_elem"] == [root]


def _after(steps, anchors):
    found = set(anchors)
    for step in steps:
        if found.intersection(step.inputs):
            found.add(step)
    return found


def _assert_root(body, steps, root, has_norm):
    assert getattr(root.op, "channels_last", True)
    generated = [x for x in root.inputs[3:] if any(y.name == "iota" for y in dependency_order([x]))]
    for loader in dependency_order([x for x in root.inputs[has_norm:] if x not in generated]):
        decodes = loader.name == "dequantizelinear"
        widens = loader.name == "convert" and loader.inputs[0].shape.dtype is DType.BF16
        moves = loader.op.has(Trait.VIEW) or loader.name == "pad"
        assert not loader.inputs or moves or decodes or widens
        assert not decodes or loader.inputs[0].shape.dtype in _QUANTIZED
    after = _after(steps, [root])
    cutting = (Slice, Concat) if isinstance(root.op, Dot) else ()
    assert all(
        isinstance(x.op, (Elementwise, Reshape, Transpose, *cutting)) for x in after - {root}
    )
    assert after.issuperset(body.results)


def _assert_reduction(body, steps, reductions):
    assert all(isinstance(x.op, Reduce) for x in reductions)
    ((full, reduced),) = {(x.inputs[0].shape.lens, x.shape.lens) for x in reductions}
    assert not any(isinstance(x.op, Concat) and not x.shape.is_open for x in steps)
    for step in _after(steps, reductions):
        if isinstance(step.op, Reshape | Transpose):
            assert all(x.name in ("reshape", "transpose", "@return") for x in step.users)
        else:
            assert isinstance(step.op, Elementwise | MultiBroadcast | Reduce)
            assert step.shape.lens in (full, reduced)
    for result in body.results:
        while result.shape.lens not in (full, reduced):
            assert isinstance(result.op, Reshape | Transpose)
            result = result.inputs[0]
