"""Compiling many random graphs as one program, and shrinking one that fails."""

import re
from itertools import chain, islice

import dotfuse as df


def merge(cases):
    """One program whose outputs are those of every case, and its inputs."""
    program, inputs, results = df.Program(), {}, []
    build = df.Builder(program.get_main_module())
    for number, case in enumerate(cases):
        main, parameters = case.program.get_main_module(), []
        for parameter in main.bound_parameters:
            name = f"{number}.{parameter.op.parameter}"
            inputs[name] = case.inputs[parameter.op.parameter]
            parameters.append(build.module.add_parameter(name, parameter.shape))
        build.origin = (f"case {number};",)
        results += build.inline(main.copy(), parameters)
    build.module.add_return(results)
    return program, inputs


def failures(cases, target):
    """Each case that is wrong, or does not compile, with the complaint. Lazily, and in order."""
    program, inputs = merge(cases)
    try:
        results = iter(df.compile(program, target, cache=False).run(inputs))
    except df.DotfuseError as error:
        yield from _failures_apart(cases, target, str(error))
        return
    for case in cases:
        if complaint := case.complaint(list(islice(results, len(case.expected)))):
            yield case, complaint


def _failures_apart(cases, target, error):
    """Blames the case that the error names, or else tries each half."""
    if len(cases) == 1 or (named := re.search(r"case (\d+);", error)):
        guilty = int(named[1]) if len(cases) > 1 else 0
        yield cases[guilty], error
        if others := cases[:guilty] + cases[guilty + 1 :]:
            yield from failures(others, target)
        return
    half = len(cases) // 2
    found = chain(failures(cases[:half], target), failures(cases[half:], target))
    yield next(found, (cases[0], f"only when merged with the next {len(cases) - 1}: {error}"))
    yield from found


def shrink(case, complaint, target):
    """The smallest part of a case that still fails."""
    parts = case.graph.parts()
    while batch := list(islice(parts, 16)):
        for failure in failures(batch, target):
            return failure
    return case, complaint
