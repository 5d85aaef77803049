"""The metadata of a `.vmfb`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dotfuse import DType, InputError, Shape
from dotfuse.dialects.device import Device, MatrixShape
from dotfuse.runtime.signature import Input, Output, Signature, Specialization, needs_of
from tests.runtime.programs import layers

F16_MATRIX = MatrixShape(16, 16, 16, DType.F16, DType.F32)
GPU = Device(
    "vulkan", "card", "", frozenset({DType.F16, DType.F32, DType.F64}), 8, 32, (F16_MATRIX,)
)
SIGNATURE = Signature(
    (
        Specialization.of(layers().get_main_module()),
        Specialization("other", (Input('"é\\\0', Shape("u8")),), (Output("", Shape("bf16", [0])),)),
    ),
    (GPU,),
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)


def record():
    return json.loads(SIGNATURE.reflection()["dotfuse"])


def read(value):
    return Signature.from_reflection({"dotfuse": json.dumps(value)})


def places(value):
    """Each list or dict in a JSON value, with each of its keys."""
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_it_round_trips_as_ascii():
    assert SIGNATURE.reflection()["dotfuse"].isascii()
    assert read(record()) == SIGNATURE


def test_an_index_input_gets_its_limit():
    limits = {tensor.name: tensor.index_limit for tensor in SIGNATURE.specializations[0].inputs}
    assert limits == {"x": None, "ids": 5}


def test_a_file_needs_only_the_types_that_it_uses():
    assert needs_of(GPU, {DType.F32}).types == {DType.F32}
    assert needs_of(GPU, {DType.F32}).matrix_shapes == ()
    assert needs_of(GPU, {DType.F16}).matrix_shapes == (F16_MATRIX,)


def test_unknown_fields_are_ignored():
    assert read({**record(), "later": 1}) == SIGNATURE


@pytest.mark.parametrize(
    ("reflection", "message"),
    [
        ({}, "not compiled by dotfuse"),
        ({"dotfuse": '{"version": 3}'}, "format version 3"),
        ({"dotfuse": '{"version": 1}'}, "damaged"),
        ({"dotfuse": "[" * 100_000}, "damaged"),
    ],
)
def test_other_metadata_is_refused(reflection, message):
    with pytest.raises(InputError, match=message):
        Signature.from_reflection(reflection)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, len(list(places(record()))) - 1), JSON, st.booleans())
def test_any_edit_is_refused_or_gives_a_valid_signature(place, value, delete):
    edited = record()
    container, key = list(places(edited))[place]
    if delete:
        del container[key]
    else:
        container[key] = value
    try:
        signature = read(edited)
    except InputError:
        return
    assert Signature.from_reflection(signature.reflection()) == signature
