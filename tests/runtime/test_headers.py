"""The runtime's ctypes structures and constants, against the real headers through a C compiler.

The compiler finds the headers by CPATH, as `.ci/run` sets it.
"""

import ast
import ctypes
import importlib
import inspect
import pkgutil
import re
import shutil
import subprocess

import pytest

from dotfuse.dialects.device import APIS as TARGETS
from tests.runtime.c_names import APIS, OURS, C
from tests.support import lacks

each_api = pytest.mark.parametrize("package", APIS)


def declarations(package):
    """Each name that a module of the package defines at its top level, with its value."""
    root = importlib.import_module(f"dotfuse.runtime.{package}")
    inner = pkgutil.walk_packages(root.__path__, f"{root.__name__}.")
    for module in (root, *(importlib.import_module(found.name) for found in inner)):
        for statement in ast.parse(inspect.getsource(module)).body:
            names = [statement.name] if isinstance(statement, ast.ClassDef) else []
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                targets = getattr(statement, "targets", None) or [statement.target]
                names = [x.id for t in targets for x in ast.walk(t) if isinstance(x, ast.Name)]
            yield from ((name, getattr(module, name)) for name in names)


def layout_of(value):
    """The Structure class that a value is, or makes."""
    layout = getattr(value, "layout", value)
    return layout if inspect.isclass(layout) and issubclass(layout, ctypes.Structure) else None


def plain(value):
    """A constant without ctypes. A Vulkan structure is what it was given."""
    if isinstance(value, ctypes.Structure):
        return {name: given for name, given in value.kept.items() if name != "type"}
    if isinstance(value, ctypes.Array):
        return list(value)
    return value.value if isinstance(value, ctypes._SimpleCData) else value


def leaves(value):
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def structures(package):
    return [(name, value) for name, value in declarations(package) if layout_of(value)]


def constants(package):
    values = ((name, plain(value)) for name, value in declarations(package))
    return [(name, x) for name, x in values if any(type(leaf) is int for leaf in leaves(x))]


class Compiler:
    """Evaluates integer expressions under an API's headers. Skips the test if they are absent."""

    def __init__(self, api, folder):
        self._folder = folder
        includes = "".join(f"#include <{name}>\n" for name in ("stddef.h", *api.headers.split()))
        self._prelude = f"#define __HIP_PLATFORM_AMD__\n{includes}#include <stdio.h>\n"
        check = f"#if !({api.recent_enough})\n#error too old\n#endif\n"
        self.text = shutil.which("cc") and self._cc(check, "-E", check=False)
        if not self.text:
            wanted = api.headers.replace(" ", " and ")
            lacks("headers", f"it needs cc, and a recent {wanted} on CPATH")

    def evaluate(self, expressions):
        expressions = list(dict.fromkeys(expressions))
        lines = "".join(f'printf("%lld\\n", (long long) ({x}));\n' for x in expressions)
        self._cc(f"int main(void) {{\n{lines}}}\n", "-o", program := self._folder / "values")
        values = subprocess.check_output([program]).split()
        return dict(zip(expressions, map(int, values), strict=True))

    def _cc(self, source, *flags, check=True):
        command = ["cc", "-xc", "-", *flags]
        done = subprocess.run(command, input=self._prelude + source, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return "" if done.returncode else done.stdout


def first_scalar(kind):
    while issubclass(kind, ctypes.Array | ctypes.Structure):
        kind = kind._type_ if issubclass(kind, ctypes.Array) else kind._fields_[0][1]
    return kind


def claims(make, description, header):
    """For each C expression, the values that would agree with our structure."""
    layout, (c_type, *pairs) = layout_of(make), description.split()
    c_type, _, end = c_type.partition(":")
    members = {pair.partition("=")[0]: pair.rpartition("=")[2] for pair in pairs}
    kinds = {name: kind for name, kind in layout._fields_ if not name.startswith("_")}
    yield f"offsetof({c_type}, {end})" if end else f"sizeof({c_type})", {ctypes.sizeof(layout)}
    if c_type.startswith("Vk") and "next" in kinds:
        members |= {"type": "sType", "next": "pNext"}
        spelled = "_?".join(c_type.removeprefix("Vk").upper())
        yield re.search(rf"VK_STRUCTURE_TYPE_{spelled}\b", header)[0], {make().type}
    assert members.keys() == kinds.keys(), f"c_names.py lacks a field of {c_type}"
    for name, kind in kinds.items():
        yield f"offsetof({c_type}, {members[name]})", {getattr(layout, name).offset}
        # An array or a structure of ours may stand for several members, and is named by the first.
        sizes = {ctypes.sizeof(kind), ctypes.sizeof(first_scalar(kind))}
        yield f"sizeof((({c_type} *) 0)->{members[name]})", sizes


def substituted(value, numbers):
    if isinstance(value, dict):
        return {substituted(k, numbers): substituted(v, numbers) for k, v in value.items()}
    if isinstance(value, list):
        return [substituted(item, numbers) for item in value]
    return numbers[value] if isinstance(value, C) else value


def test_every_gpu_has_its_names():
    assert set(APIS) == set(TARGETS) - {"cpu"}


@each_api
def test_every_declaration_has_its_c_name(package):
    api = APIS[package]
    assert {name for name, _ in structures(package)} == api.structures.keys(), "see c_names.py"
    assert {name for name, _ in constants(package)} <= api.constants.keys(), "see c_names.py"


@pytest.mark.parametrize("package", [name for name, api in APIS.items() if api.structures])
def test_structures_have_the_headers_sizes_and_offsets(package, tmp_path):
    api = APIS[package]
    compiler = Compiler(api, tmp_path)
    claimed = [
        (name, *claim)
        for name, make in structures(package)
        for claim in claims(make, api.structures[name], compiler.text)
    ]
    numbers = compiler.evaluate(expression for _, expression, _ in claimed)
    assert [
        (name, x, numbers[x], ours) for name, x, ours in claimed if numbers[x] not in ours
    ] == []


@each_api
def test_constants_have_the_headers_values(package, tmp_path):
    api = APIS[package]
    expressions = (leaf for leaf in leaves(api.constants) if isinstance(leaf, C))
    theirs = substituted(api.constants, Compiler(api, tmp_path).evaluate(expressions))
    for name, value in constants(package):
        assert theirs[name] is OURS or value == theirs[name], name
