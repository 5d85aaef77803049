"""Text to modules."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from dotfuse.dialects.dims import Condition
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.seeded import generate_literal
from dotfuse.dialects.text.attributes import read_operator
from dotfuse.dialects.text.lengths import read_condition, read_declaration, read_length
from dotfuse.dialects.text.tokens import KEYWORDS, MAX_NESTING, Line, Token

MAX_EXPANDED_BYTES = 1 << 30
"""The most that the seeded and the repeated literals of one text may come to."""

_Label: TypeAlias = tuple[str, str]
"""A module's name, and the `@2` that tells it from an earlier one of that name."""


def parse_module(
    text: str, source: str = "", weights: Callable[[int, Shape], Array] | None = None
) -> Module:
    """The text's first module, which holds the others.

    `source` names the text in messages. `weights` supplies each `@literal{offset=N}`.
    """
    parser = _Parser(weights)
    for number, content in enumerate(text.removeprefix("\ufeff").split("\n"), 1):
        parser.read(Line(content, source, number, parser.dims))
    if not parser.blocks:
        raise InputError(f"{source or 'the text'} is empty; a program has at least one instruction")
    return parser.build(next(iter(parser.blocks.values())))


@dataclass
class _Statement:
    line: Line
    start: Token
    name: str
    op: Operator
    inputs: list[Token] = field(default_factory=list)
    modules: list[tuple[Token, _Label]] = field(default_factory=list)
    shape: Shape | None = None
    origin: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Block:
    module: Module
    statements: list[_Statement] = field(default_factory=list)
    height: int | None = None
    """How deep its submodules nest, once it is built."""


class _Parser:
    """Reads every line first, since a module comes before those that it refers to."""

    def __init__(self, weights: Callable[[int, Shape], Array] | None) -> None:
        self.blocks: dict[_Label, _Block] = {}
        self.dims: dict[str, int] = {}
        self._weights = weights
        self._expanded_bytes = 0
        self._open: list[_Block] = []

    def read(self, line: Line) -> None:
        if line.next.kind == "end":
            return
        first = line.next
        if first.kind not in ("word", "sigil"):
            raise line.unexpected("an instruction, such as 'y = relu(x)'")
        line.take()
        match first.text if line.next.text != "=" else "":
            case "module":
                self._read_header(line)
            case "dim":
                read_declaration(line)
            case "require":
                self._read_requirement(line, first)
            case _:
                self._current.statements.append(self._read_body(line, first))
        line.expect_end()

    @property
    def _current(self) -> _Block:
        if not self.blocks:
            self.blocks["main", ""] = _Block(Module("main"))
        return next(reversed(self.blocks.values()))

    def build(self, block: _Block) -> Module:
        if block.height is not None:
            return block.module
        self._open.append(block)
        module, height = block.module, 0
        values: dict[str, Instruction] = {}
        for statement in block.statements:
            line = statement.line
            if len(module) and isinstance(module.last.op, Return):
                raise line.error("nothing may follow @return in a module", statement.start)
            if statement.name in values:
                raise line.error(f"'{statement.name}' is defined twice", statement.start)
            submodules = []
            for token, label in statement.modules:
                if (inner := self.blocks.get(label)) is None:
                    raise line.error(f"there is no module '{''.join(label)}'", token)
                if inner in self._open or len(self._open) + (inner.height or 0) > MAX_NESTING:
                    problem = f"refers to itself, or nests deeper than the limit of {MAX_NESTING}"
                    raise line.error(f"module '{label[0]}' {problem}", token)
                submodules.append(self.build(inner))
                height = max(height, 1 + (inner.height or 0))
            values[statement.name] = self._add(module, statement, values, submodules)
        self._open.pop().height = height
        return module

    def _add(
        self,
        module: Module,
        statement: _Statement,
        values: Mapping[str, Instruction],
        submodules: list[Module],
    ) -> Instruction:
        line, op = statement.line, statement.op
        for token in statement.inputs:
            if token.text not in values:
                raise line.error(f"'{token.text}' is not defined above in this module", token)
        inputs = [values[token.text] for token in statement.inputs]
        if isinstance(op, Return) and len(op.names) not in (0, len(inputs)):
            raise line.error(f"{len(op.names)} names for {len(inputs)} results", statement.start)
        if isinstance(op, Return) and len(op.state) not in (0, len(inputs)):
            raise line.error(f"the state needs {len(inputs)} names", statement.start)
        origin = statement.origin or self._origin_of(line)
        try:
            added = module.add_instruction(op, *inputs, modules=submodules, origin=origin)
        except InputError as error:
            raise line.error(str(error), statement.start) from error
        if statement.shape not in (None, added.shape):
            raise line.error(f"the result is {added.shape}, not {statement.shape}", statement.start)
        return added

    def _origin_of(self, line: Line) -> list[str]:
        """Saved programs have no lines that a user could look at."""
        return [] if self._weights else [f"line {line.number}"]

    def _read_requirement(self, line: Line, start: Token) -> None:
        condition: object = read_condition(line)
        origin = _read_origin(line) or self._origin_of(line)
        if isinstance(condition, Condition):
            self._current.module.requirements[condition] = tuple(origin)
        elif not condition:
            raise line.error("no size in range meets this requirement", start)

    def _read_header(self, line: Line) -> None:
        token, label = _read_label(line)
        if label in self.blocks:
            raise line.error(f"module '{''.join(label)}' is defined twice", token)
        self.blocks[label] = _Block(Module(label[0], bypass=line.accept("bypass")))

    def _read_body(self, line: Line, first: Token) -> _Statement:
        start = first
        if first.text != "@return":
            line.expect("=")
            start = line.next
            name = line.take().text if start.kind == "sigil" else line.name()
        else:
            name = first.text
        if name == "@param":
            line.expect(":")
            parameter = line.name()
            line.expect("->")
            statement = _Statement(
                line, start, first.text, Parameter(parameter, _read_tensor(line, declares=True))
            )
        elif name == "@literal":
            statement = _Statement(line, start, first.text, Literal(self._read_literal(line)))
        else:
            statement = _Statement(line, start, first.text, read_operator(line, name, start))
            statement.inputs = line.items("()", lambda: _read_reference(line))
            if line.accept(","):
                statement.modules = line.items("[]", lambda: _read_label(line))
            if line.accept("->"):
                statement.shape = _read_shape(line)
        statement.origin = _read_origin(line)
        return statement

    def _read_literal(self, line: Line) -> Array:
        start = line.next
        items = line.items("{}", lambda: _read_element(line))
        line.expect("->")
        shape = _read_tensor(line).standard()
        if shape.is_open:
            raise line.error("a literal cannot be open; broadcast it, or use iota", start)
        try:
            return self._literal(items, shape)
        except (ValueError, OverflowError) as error:
            raise line.error(f"bad literal of {shape}: {error}", start) from error

    def _literal(self, items: list[Any], shape: Shape) -> Array:
        match items:
            case [("base64", str(encoded))]:
                data = base64.b64decode(encoded, validate=True)
                if len(data) != shape.bytes:
                    raise InputError(f"it needs {shape.bytes} bytes, and has {len(data)}")
                return np.frombuffer(data, shape.dtype.numpy).reshape(shape.lens)
            case [("offset", int(offset))] if self._weights is not None:
                return self._weights(offset, shape)
            case [("seed", int(seed))]:
                self._count_expansion(shape)
                return generate_literal(shape, seed)
            case [int() | float()]:
                self._count_expansion(shape)
                return np.full(shape.lens, _as_array(items, shape.dtype)[0])
        if any(isinstance(item, tuple) for item in items):
            raise InputError('give numbers, seed=N or base64="..."')
        if len(items) != shape.elements:
            raise InputError(f"it needs {shape.elements} values or one, and has {len(items)}")
        return _as_array(items, shape.dtype).reshape(shape.lens)

    def _count_expansion(self, shape: Shape) -> None:
        self._expanded_bytes += shape.bytes
        if self._expanded_bytes > MAX_EXPANDED_BYTES:
            raise InputError("seeded and repeated literals pass the limit of 1 GiB in all")


def _read_origin(line: Line) -> list[str]:
    origin = [line.name()] if line.accept("from") else []
    while origin and line.accept(","):
        origin.append(line.name())
    return origin


def _read_element(line: Line) -> Any:
    if line.next.text == "...":
        raise line.error(
            "this weight was left out when the program was printed; "
            "print it with `dotfuse read --full`, or write seed=N for generated values"
        )
    if line.next.text in ("true", "false"):
        return KEYWORDS[line.take().text]
    if line.next.text not in ("seed", "offset", "base64"):
        return line.number_value()
    key = line.take().text
    line.expect("=")
    return key, line.name() if key == "base64" else line.integer()


def _as_array(numbers: list[Any], dtype: DType) -> Array:
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return np.array(numbers, np.float64).astype(dtype.numpy)
    lowest, highest = dtype.limits
    for number in numbers:
        if not isinstance(number, int) or not lowest <= number <= highest:
            raise InputError(f"{dtype} cannot hold {number}")
    return np.array(numbers, dtype.numpy)


def _read_reference(line: Line) -> Token:
    if line.next.kind not in ("word", "sigil"):
        raise line.unexpected("the name of a value")
    return line.take()


def _read_label(line: Line) -> tuple[Token, _Label]:
    token, name = line.next, line.name()
    return token, (name, line.take().text if line.next.kind == "sigil" else "")


def _read_shape(line: Line) -> Shape:
    if line.next.text == "(":
        return Shape.tuple_of(line.items("()", lambda: _read_shape(line)))
    return _read_tensor(line)


def _read_tensor(line: Line, declares: bool = False) -> Shape:
    start = line.next
    if start.kind != "word":
        raise line.unexpected("a shape, such as f32[2,3]")
    dtype, lens = line.take().text, line.items("[]", lambda: read_length(line, declares=declares))
    strides = line.items("{}", line.integer) if line.next.text == "{" else None
    try:
        return Shape(dtype, lens, strides)
    except InputError as error:
        raise line.error(str(error), start) from error
