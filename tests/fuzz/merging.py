"""Compiling many random graphs as one program, and shrinking one that fails."""

from itertools import islice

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
        results += build.inline(main.copy(), parameters)
    build.module.add_return(results)
    return program, inputs


def failures(cases, target):
    """Each case that is wrong, or does not compile, with the complaint. Lazily, and in order."""
    program, inputs = merge(cases)
    try:
        results = iter(df.compile(program, target, cache=False).run(inputs))
    except df.DotfuseError as error:
        half = len(cases) // 2
        found = False
        for part in (cases[:half], cases[half:]) if half else ():
            for failure in failures(part, target):
                found = True
                yield failure
        if not found:
            yield (
                cases[0],
                f"{error}" if not half else f"merged with {len(cases) - 1} more: {error}",
            )
        return
    for case in cases:
        if complaint := case.complaint(list(islice(results, len(case.expected)))):
            yield case, complaint


def shrink(case, complaint, target):
    """The smallest part of a case that still fails."""
    parts = case.graph.parts()
    while batch := list(islice(parts, 16)):
        for failure in failures(batch, target):
            return failure
    return case, complaint
