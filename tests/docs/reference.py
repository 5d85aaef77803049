"""docs/python-api.md comes from the docstrings. `python -m tests.docs.reference` writes it."""

import ast
import functools
import inspect
import itertools
import pkgutil
import sys

from tests.docs.pages import ROOT, anchor

PAGE = ROOT / "docs" / "python-api.md"

INTRODUCTION = """\
# Python API

This page describes every public name. If dotfuse is new to you, begin with the
[tutorial](tutorial.md), and look up unfamiliar words in the [glossary](glossary.md).

```python
import dotfuse as df

program = df.parse_onnx("model.onnx", dims={"batch_size": 1})
inputs = df.generate_inputs(program)
expected = program.eval(inputs)  # The numpy reference computes these.

df.compile(program).save("model.vmfb")
assert df.verify(program, inputs=inputs, compiled="model.vmfb").passed
outputs = df.load("model.vmfb").run(inputs)
```

The names here keep working in later releases, as does all that the manual says of their results.
So do the adapters: [`dotfuse.onnxruntime`](onnxruntime.md), [`dotfuse.migraphx`](migraphx.md),
`dotfuse.backend` and the [backend for `torch.compile`](torch.md). Anything else in the package may
change. Each name is imported when it is first used, so running a compiled file needs neither the
compiler nor onnx.

`python -m tests.docs.reference` writes this page from the docstrings, so make changes there."""

# Each section has an introduction and its names. A class is followed by its public members.
SECTIONS = {
    "Getting a program": (
        "[ONNX models](onnx.md) says what can be imported, and"
        " [open dimensions](open-dimensions.md) how sizes may vary.",
        "parse_onnx",
        "parse_text",
        "Dim",
        "Program get_parameter_shapes get_output_names get_output_shapes dims with_dims eval "
        "compile copy save load get_main_module apply validate sort",
    ),
    "Compiling": (
        "See [targets](targets.md) for devices and the cache, and [looking inside](inspection.md)"
        " for the stages.",
        "compile",
        "get_target",
        "lower",
        "read_stage",
        "Device api name arch types compute_units subgroup_size matrix_shapes workgroup_memory "
        "max_workgroup_threads features subgroup_sizes largest_binding binding_alignment "
        "core_cache",
    ),
    "Running": (
        "[Running a compiled model](runtime.md) has the rules for inputs, threads and deployment.",
        "load",
        "Executable run submit wait to_device pinned_array new_state save device dims "
        "get_parameter_shapes get_output_names get_output_shapes signature",
        "DeviceArray shape device numpy empty",
        "InferenceSession run get_inputs get_outputs",
    ),
    "Verifying": (
        "[Verification](verification.md) gives the tolerances, and all that a result holds.",
        "verify",
        "generate_inputs",
        "generate_argument",
        "generate_literal",
    ),
    "Quantizing": (
        "[Quantization](quantization.md) says what each precision changes, and how accurate it is.",
        "quantize",
        "Precision fp16 bf16 int8 fp8 int4_weights calibration percentile block_size keep_float "
        "max_error",
        "quantize_fp16",
        "quantize_bf16",
        "quantize_int8",
        "quantize_fp8",
        "quantize_int4_weights",
    ),
    "State and generation": (
        "[The guide to generating text](guide-generation.md) shows these in use.",
        "keep_state",
        "State length capacity truncate reset",
        "keep_last_logits",
        "generate",
    ),
    "Building and editing": (
        "[The IR](ir.md) has an example, and the text form.",
        "Shape rank",
        "DType numpy is_float",
        "Module add_parameter add_literal add_instruction insert_instruction add_return "
        "replace_instruction remove_instruction move_instruction last end dims measured_dims "
        "debug_print",
        "Instruction op name inputs users shape modules literal origin dependencies is_used "
        "replace",
        "make_op",
        "Builder broadcast reshape transpose convert",
    ),
    "Extending": (
        "[Extending dotfuse](extending.md) adds an operator, a lowering and a pass with these.",
        "Operator infer compute output_alias finalize",
        "Elementwise",
        "Composite expand",
        "register_lowering",
        "Pass name apply",
        "Target name passes context",
    ),
    "Errors": (
        "Each message says what was wrong and what to do next.",
        "DotfuseError",
        "InputError",
        "ShapeError",
        "UnsupportedError",
        "CompilerError",
        "DeviceError",
    ),
    "In other modules": (
        "Import these by their full paths.",
        "dotfuse.runtime.devices.probe",
        "dotfuse.runtime.timing.host_to_host",
        "dotfuse.runtime.timing.latency",
        "dotfuse.runtime.timing.throughput",
        "dotfuse.runtime.timing.kernel_times",
        "dotfuse.pipelines.passes.PASSES",
        "dotfuse.backend.prepare",
    ),
}

# Only dotfuse itself passes these.
INTERNAL_ARGUMENTS = {
    "parse_text": "weights",
    "Device": "abilities f32_products",
    "Program": "main",
    "Program.apply": "observe",
    "Program.compile": "observe",
}
# Users get objects of these classes from dotfuse, or subclass them, and never call them.
SHOWN_WITHOUT_ARGUMENTS = {
    *("DeviceArray", "DType", "Instruction", "State"),
    *("Operator", "Elementwise", "Composite", "Pass", "Target"),
}


def names():
    """Each name of the page, with the members that follow it."""
    entries = (entry.split() for _, *listed in SECTIONS.values() for entry in listed)
    return {name: members for name, *members in entries}


def owner_and_member(name):
    """The module or class that has a name, and the last part of the name."""
    owner, _, member = (name if name.startswith("dotfuse.") else f"dotfuse.{name}").rpartition(".")
    return pkgutil.resolve_name(owner), member


@functools.cache
def attribute_docstrings(owner):
    """The strings that follow assignments in a module, or in a class and its `__init__`."""
    module = owner if inspect.ismodule(owner) else sys.modules[owner.__module__]
    tree = ast.parse(inspect.getsource(module))
    if owner is not module:
        (tree,) = (x for x in tree.body if getattr(x, "name", "") == owner.__name__)
    bodies = [tree.body, *(x.body for x in tree.body if getattr(x, "name", "") == "__init__")]
    found = {}
    for pair in (pair for body in bodies for pair in itertools.pairwise(body)):
        match pair:
            case [
                ast.AnnAssign(target) | ast.Assign([target]),
                ast.Expr(ast.Constant(str(text))),
            ]:
                found[ast.unparse(target).removeprefix("self.")] = text
    return found


def docstring(name):
    """Its own, and never one that it inherits."""
    owner, member = owner_and_member(name)
    text = attribute_docstrings(owner).get(member) or getattr(owner, member).__doc__
    return inspect.cleandoc(text or "")


def signature(name):
    """Without annotations, which name internal types. None for what a user does not call."""
    owner, member = owner_and_member(name)
    value = getattr(owner, member, None)
    if not callable(value) or name in SHOWN_WITHOUT_ARGUMENTS or name.endswith("Error"):
        return None
    return inspect.Signature(
        x.replace(annotation=x.empty, default=... if _is_opaque(x) else x.default)
        for x in inspect.signature(value).parameters.values()
        if x.name not in ("self", *INTERNAL_ARGUMENTS.get(name, "").split())
    )


def _is_opaque(parameter):
    return parameter.default is not parameter.empty and callable(parameter.default)


def _call(name):
    arguments = signature(name)
    return name + ("" if arguments is None else str(arguments).replace("Ellipsis", "..."))


def _entry(name, members):
    value = getattr(*owner_and_member(name))
    call = _call(name)
    if name.endswith("Error"):
        call += f"({', '.join(base.__name__ for base in value.__bases__)})"
    yield f"### {name}"
    yield f"`{'class ' * inspect.isclass(value)}{call}`"
    yield docstring(name)
    for member in (f"{name}.{member}" for member in members):
        yield f"**`{_call(member)}`**\\\n{docstring(member)}"


def page():
    contents, body = ["| Section | Names |", "|---|---|"], []
    for title, (introduction, *entries) in SECTIONS.items():
        body += [f"## {title}", introduction]
        links = []
        for name, *members in map(str.split, entries):
            body += _entry(name, members)
            links.append(f"[`{name.rpartition('.')[2]}`](#{anchor(name)})")
        contents.append(f"| [{title}](#{anchor(title)}) | {', '.join(links)} |")
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
