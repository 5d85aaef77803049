"""The API reference is current and whole, and each name in it is explained."""

import dotfuse as df
from tests.docs import reference

NAMES = reference.names()
WITH_MEMBERS = [*NAMES, *(f"{name}.{x}" for name, members in NAMES.items() for x in members)]


def test_the_page_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), reference.__doc__


def test_it_has_the_exported_names_and_no_others():
    assert sorted(name for name in NAMES if "." not in name) == df.__all__


def test_every_name_has_a_docstring():
    assert [name for name in WITH_MEMBERS if not reference.docstring(name)] == []


def test_every_optional_argument_is_explained():
    unexplained = [
        f"{name}: {argument.name}"
        for name in WITH_MEMBERS
        if (signature := reference.signature(name))
        for argument in signature.parameters.values()
        if argument.default is not argument.empty
        and argument.name not in NAMES.get(name, ())
        and f"`{argument.name}`" not in reference.docstring(name)
    ]
    assert unexplained == []
