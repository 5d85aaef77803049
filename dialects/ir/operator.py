"""The base class of operators, and the registry that finds one by name."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np

from dotfuse.dialects.dims import Condition, Dim, Open, dims_in, substitute
from dotfuse.dialects.dims.requirements import record
from dotfuse.dialects.errors import InputError, ShapeError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait

_T = TypeVar("_T")
OPERATORS: dict[str, Callable[..., Operator]] = {}


class Operator:
    """The base class of operators. An operator says what an instruction computes.

    Subclass it as a frozen dataclass, whose fields are the attributes, and give the name as a class
    keyword: `class Swish(Operator, name="swish")`.

    `infer` and `compute` take one positional argument for each input. Either may declare a
    keyword-only `modules` to receive the instruction's submodules, and `compute` a keyword-only
    `context` to receive the context of the target that the program was compiled for.
    """

    name: str
    takes_tuples = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is None:
            return
        taken = OPERATORS.get(name)
        if taken is not None and taken.__module__ != cls.__module__:
            raise InputError(f"an operator named '{name}' already exists; choose another name")
        cls.name = name
        OPERATORS[name] = cls

    def __post_init__(self) -> None:
        """Stores lists as tuples and type names as DTypes, so that equal operators hash alike."""
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if value is not None and "DType" in str(field.type):
                value = DType.of(value)
            object.__setattr__(self, field.name, _frozen(value))

    def infer(self, *inputs: Any, **extras: Any) -> Shape:
        """Returns the result's `Shape`, given those of the inputs, or raises `ShapeError`."""
        raise NotImplementedError(f"operator '{self.name}' has no shape rule")

    def compute(self, *inputs: Any, **extras: Any) -> Any:
        """Returns the result, given the inputs as numpy arrays. This defines what is right.

        The result is an array or a tuple of them, and is then rounded to the inferred type.
        """
        raise NotImplementedError(f"operator '{self.name}' has no numpy meaning")

    @property
    def traits(self) -> Trait:
        """A subclass states its own as a class attribute."""
        return Trait.NONE

    def has(self, traits: Trait) -> bool:
        """Whether it has any of these traits."""
        return bool(self.traits & traits)

    def neutral_operand(self) -> float | None:
        """The number that, as the second of two inputs, makes the result the first."""
        return None

    def positive_input(self) -> int | None:
        """The input that must be positive for the result to be of use."""
        return None

    def output_alias(self) -> int | None:
        """Returns the position of the input that the result is only a view of, or else None."""
        return None

    def finalize(self, context: Any) -> None:
        """Is called with the target's context for each instruction, by `Program.compile`."""

    def attributes(self) -> dict[str, Any]:
        names = getattr(self, "__dataclass_fields__", ())
        return {name: getattr(self, name) for name in names if name != "name"}


class Measuring(Operator):
    """An operator that gives dimensions their sizes as the program runs. No input binds those.

    It is their *definer*: whatever mentions one of them comes after it, and keeps it alive.
    """

    lengths: tuple[int, ...]

    @property
    def defined(self) -> tuple[Dim, ...]:
        return cast("tuple[Dim, ...]", self.lengths)

    def check_lengths(self) -> None:
        are_dims = all(isinstance(n, Dim) and n.name for n in self.lengths)
        require(are_dims, "each of its lengths must be a named dimension of more than one size")
        require(len({dim.name for dim in self.defined}) == len(self.lengths), "a length repeats")

    def refitted(self, shape: Shape, modules: Sequence[Any]) -> tuple[Operator, dict[str, int]]:
        """For an instruction of this shape, once lengths in its submodules have been substituted.

        It gives the operator, and what to put in place of the dimensions that it defines no more.
        """
        return self, {}


def defined_by(op: Operator) -> tuple[Dim, ...]:
    return op.defined if isinstance(op, Measuring) else ()


def make_op(name: str, /, **attributes: Any) -> Operator:
    """Returns the operator of that name, as in `make_op("transpose", permutation=[1, 0])`.

    `dotfuse ops --ir` lists the operators and their attributes.
    """
    if name not in OPERATORS:
        close = difflib.get_close_matches(name, OPERATORS, n=1)
        hint = f"did you mean '{close[0]}'?" if close else "`dotfuse ops` lists them"
        raise InputError(f"unknown operator '{name}'; {hint}")
    try:
        return OPERATORS[name](**attributes)
    except TypeError as error:
        known = ", ".join(inspect.signature(OPERATORS[name]).parameters) or "none"
        given = ", ".join(attributes) or "none"
        raise InputError(f"the attributes of '{name}' are: {known}; given: {given}") from error


@cache
def signature_of(method: Callable[..., Any]) -> tuple[int, float, frozenset[str]]:
    """The fewest and most inputs that a method takes, and its keyword-only parameters."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return (
        sum(p.default is p.empty for p in positional),
        float("inf") if variadic else len(positional),
        frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
    )


def require(condition: object, complaint: str) -> None:
    """For shape rules: raises ShapeError unless the condition holds.

    A comparison that open lengths leave undecided becomes a requirement, which each call checks.
    """
    if isinstance(condition, Condition):
        record(condition)
    elif not condition:
        raise ShapeError(complaint)


def dims_of(op: Operator) -> tuple[Dim, ...]:
    """The open dimensions that an operator's attributes depend on."""
    return dims_in(_lengths_in(op))


def with_dims(value: _T, sizes: Mapping[str, int]) -> _T:
    """An operator or an attribute, with these in place of the dimensions that they name."""
    changed: Any = value
    if isinstance(value, Open):
        changed = substitute(value, sizes)
    elif isinstance(value, Shape):
        changed = value.with_dims(sizes)
    elif isinstance(value, tuple):
        changed = tuple(with_dims(item, sizes) for item in value)
    elif isinstance(value, Operator) and sizes and dims_of(value):
        attributes = {name: with_dims(x, sizes) for name, x in value.attributes().items()}
        changed = dataclasses.replace(changed, **attributes)
    return cast(_T, changed)


def _lengths_in(value: Any) -> Iterator[object]:
    if isinstance(value, Operator | tuple):
        for item in value if isinstance(value, tuple) else value.attributes().values():
            yield from _lengths_in(item)
    else:
        yield from value.dims if isinstance(value, Shape) else [value]


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(_frozen, value))
    return value
