"""One operator applied to its inputs: a node of the graph, and a link in its module's list."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from dotfuse.dialects.dims import Dim, blaming, dims_in
from dotfuse.dialects.dims.pinning import is_users, lenient
from dotfuse.dialects.dims.requirements import Recording
from dotfuse.dialects.errors import ShapeError
from dotfuse.dialects.ir.builtins import Literal
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.operator import Operator, defined_by, dims_of, signature_of
from dotfuse.dialects.ir.shape import Shape

if TYPE_CHECKING:
    from dotfuse.dialects.ir.module import Module


class Instruction:
    """One step of a module: an operator applied to the results of earlier instructions.

    It also stands for its own result, so you pass it as an input to later ones. Modules create
    instructions, and only `replace` changes one. Instructions are compared by identity.
    """

    __match_args__ = ("op", "inputs")
    __slots__ = (
        "_next",
        "_order",
        "_previous",
        "_users",
        "inputs",
        "module",
        "modules",
        "op",
        "origin",
        "shape",
    )

    def __init__(
        self,
        op: Operator,
        inputs: Sequence[Instruction] = (),
        modules: Sequence[Module] = (),
        origin: Iterable[str] = (),
    ) -> None:
        self.shape: Shape = _infer_shape(op, [value.shape for value in inputs], modules)
        """The `Shape` of its result."""
        self.op = op
        """Its `Operator`."""
        self.modules = tuple(modules)
        """The submodules that it runs, such as the two branches of an `if`."""
        self.origin = tuple(dict.fromkeys(origin))
        """The names of the ONNX nodes, or the lines of text, that it came from."""
        self.module: Module | None = None
        self.inputs: tuple[Instruction, ...] = ()
        """The instructions whose results it takes."""
        self._users: dict[Instruction, None] = {}
        self._previous = self._next = self
        self._order = 0
        self._set_inputs(inputs)

    @property
    def name(self) -> str:
        """The name of its operator, such as `add`."""
        return self.op.name

    @property
    def users(self) -> tuple[Instruction, ...]:
        """The instructions that take this one as an input, each once."""
        return tuple(self._users)

    @property
    def user_count(self) -> int:
        return len(self._users)

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The dimensions that its attributes and submodules need to have sizes before it runs."""
        inner = (dim for module in self.modules for dim in module.dims)
        own = defined_by(self.op)
        return tuple(dim for dim in dims_in([*dims_of(self.op), *inner]) if dim not in own)

    @property
    def dependencies(self) -> tuple[Instruction, ...]:
        """Its inputs, and the instructions that measure any dimension that it uses."""
        if self.module is None or not self.module.measures:
            return self.inputs
        return (*self.inputs, *self.module.definers_of(self.dims))

    @property
    def is_used(self) -> bool:
        """Whether it is among the `dependencies` of another instruction."""
        if self._users or self.module is None or not defined_by(self.op):
            return bool(self._users)
        later = self._next
        while later is not self:
            if self in later.dependencies:
                return True
            later = later._next
        return False

    @property
    def literal(self) -> Array | None:
        """Its value as a numpy array if it is a constant, and otherwise None."""
        return self.op.value if isinstance(self.op, Literal) else None

    @property
    def position(self) -> int:
        """A key that sorts a module's instructions. Any insertion may change it."""
        return self._order

    def precedes(self, other: Instruction) -> bool:
        """Whether this comes before another instruction of its module. Takes constant time."""
        return self._order < other._order

    def replace(
        self, op: Operator, *inputs: Instruction, modules: Sequence[Module] | None = None
    ) -> None:
        """Changes its operator and, if any are given, its `inputs` or its `modules`.

        Shapes are inferred again, here and downstream. If that fails, nothing changes.
        """
        inputs = inputs or self.inputs
        modules = self.modules if modules is None else tuple(modules)
        with Recording({} if self.module is None else self.module.requirements, self.origin):
            shape = _infer_shape(op, [value.shape for value in inputs], modules)
            changes = self._shapes_if(shape)
        for instruction, changed in changes.items():
            instruction.shape = changed
        if self.module is not None and defined_by(op) != defined_by(self.op):
            self.module._define(self, defined_by(op))
        self.op, self.modules = op, modules
        self._set_inputs(inputs)

    def _shapes_if(self, shape: Shape) -> dict[Instruction, Shape]:
        """Every shape that would change if this value had the given one."""
        if shape == self.shape:
            return {}
        changed = {self: shape}
        later = self._next
        while self.module is not None and later is not self.module.end:
            if any(value in changed for value in later.inputs):
                shapes = [changed.get(value, value.shape) for value in later.inputs]
                changed[later] = _infer_shape(later.op, shapes, later.modules)
            later = later._next
        return changed

    def _set_inputs(self, inputs: Iterable[Instruction]) -> None:
        for value in self.inputs:
            value._users.pop(self, None)
        self.inputs = tuple(inputs)
        for value in self.inputs:
            value._users[self] = None

    def _replace_input(self, old: Instruction, new: Instruction) -> None:
        self.inputs = tuple([new if value is old else value for value in self.inputs])
        del old._users[self]
        new._users[self] = None

    def describe(self) -> str:
        """A short name for messages: the operator, the shape and where it came from."""
        source = f" (from {', '.join(self.origin)})" if self.origin else ""
        return f"{self.name} -> {self.shape}{source}"

    def __repr__(self) -> str:
        return f"<{self.describe()}>"

    def __str__(self) -> str:
        return repr(self) if self.module is None else self.module.debug_print(self)


@lenient
def _infer_shape(op: Operator, inputs: Sequence[Shape], modules: Sequence[Module] = ()) -> Shape:
    """Applies the shape rule, after checking the number of inputs against its signature."""
    fewest, most, keywords = signature_of(type(op).infer)
    try:
        if not fewest <= len(inputs) <= most:
            raise ShapeError(f"takes {fewest if len(inputs) < fewest else most} input(s)")
        if modules and "modules" not in keywords:
            raise ShapeError("takes no submodules")
        if not op.takes_tuples and any(shape.is_tuple for shape in inputs):
            raise ShapeError("takes no tuple; read one element with get_tuple_elem")
        extras = {"modules": modules} if "modules" in keywords else {}
        if not is_users(op):
            return op.infer(*(shape.standard() for shape in inputs), **extras)
        with blaming(f"the operator '{op.name}'", is_users=True):
            return op.infer(*(shape.standard() for shape in inputs), **extras)
    except ShapeError as error:
        raise ShapeError(f"{op.name}({', '.join(map(str, inputs))}): {error}") from None
