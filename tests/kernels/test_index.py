"""Index expressions keep their value however they simplify, and do simplify."""

import itertools
import operator
import random

from dotfuse.lowering.kernels.index import (
    Index,
    Lane,
    Variable,
    flatten,
    guards,
    lane_index,
    unflatten,
)


def value_of(index, values):
    return index.offset + sum(n * atom_value(atom, values) for atom, n in index.terms.items())


def atom_value(atom, values):
    if isinstance(atom, Variable | Lane):
        return values[atom]
    left, right = value_of(atom.left, values), value_of(atom.right, values)
    if atom.operation == "clamp":
        return min(max(left, 0), right - 1)
    assert left >= 0, "kernels divide with unsigned instructions"
    return {"//": operator.floordiv, "%": operator.mod, "^": operator.xor}[atom.operation](
        left, right
    )


def random_expression(rng, atoms, depth):
    """A function that builds the same expression from integers or from indices."""
    if depth == 0:
        atom = rng.choice(atoms)
        return lambda values: values[atom]
    left, right = (random_expression(rng, atoms, rng.randrange(depth)) for _ in range(2))
    n, shift = rng.choice([2, 3, 4, 6, 8, 12]), rng.randrange(-9, 9)
    return rng.choice(
        [
            lambda v: left(v) * n + right(v),
            lambda v: left(v) * -n + right(v) + shift,
            lambda v: (left(v) + shift) // n,
            lambda v: (left(v) * n + right(v)) % (2 * n),
            lambda v: left(v) // n * n + left(v) % n + right(v),
            lambda v: left(v) // n % 3 + left(v) % (n * 3) // n,
        ]
    )


def test_simplifying_keeps_the_value_and_the_range():
    rng = random.Random(0)
    atoms = [Variable(3), Variable(13), Lane(4)]
    points = [
        dict(zip(atoms, at, strict=True)) for at in itertools.product(range(3), range(13), range(4))
    ]
    for _ in range(300):
        expression = random_expression(rng, atoms, 5)
        index = expression({atom: Index.of(atom) for atom in atoms})
        for point in rng.sample(points, 20):
            assert index.low <= value_of(index, point) == expression(point) <= index.high
            assert value_of(index.at_lane(point[atoms[2]]), point) == expression(point)


def test_a_reshape_and_its_inverse_cancel():
    position = Index.of(Variable(2 * 197 * 12 * 16)) * 4 + lane_index(4)
    lens = (2, 197, 12, 64)
    assert flatten(unflatten(position, lens), lens) == position


def test_a_transposed_access_is_a_vector_only_along_the_last_axis():
    at = unflatten(Index.of(Variable(6 * 8 * 3)) * 4 + lane_index(4), (6, 8, 12))
    assert flatten((at[1], at[0], at[2]), (8, 6, 12)).vector_number() is not None
    assert flatten((at[0], at[2], at[1]), (6, 12, 8)).vector_number() is None


def test_guards_vanish_when_they_always_hold():
    row = Index.of(Variable(4)) * 64 + Index.of(Variable(64))
    assert guards(row, 256) == ()
    assert len(guards(row, 197)) == len(guards(row - 1, 256)) == 1
