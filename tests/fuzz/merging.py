"""Compiling many random graphs as one program, and shrinking one that fails."""

import re
from itertools import chain, islice

import dotfuse as df


def samples_of(case):
    """The runs of a case, each with its inputs and expected results. A fixed one has one."""
    return getattr(case, "samples", [case])


def merge(cases):
    """One program whose outputs are those of every case, and its inputs for each run."""
    program, results = df.Program(), []
    build = df.Builder(program.get_main_module())
    for number, case in enumerate(cases):
        main = case.program.get_main_module()
        parameters = [
            build.module.add_parameter(f"{number}.{parameter.op.parameter}", parameter.shape)
            for parameter in main.bound_parameters
        ]
        build.origin = (f"case {number};",)
        results += build.inline(main.copy(), parameters)
    build.module.add_return(results)
    runs = [
        {f"{i}.{name}": x for i, sample in enumerate(run) for name, x in sample.inputs.items()}
        for run in zip(*map(samples_of, cases), strict=True)
    ]
    return program, runs


def failures(cases, target):
    """Each case that is wrong, or does not compile, with the complaint. Lazily, and in order."""
    program, runs = merge(cases)
    try:
        executable = df.compile(program, target, cache=False)
        outputs = [iter(executable.run(inputs)) for inputs in runs]
    except df.DotfuseError as error:
        yield from _failures_apart(cases, target, str(error))
        return
    for case in cases:
        complaints = [
            sample.complaint(list(islice(results, len(sample.expected))))
            for sample, results in zip(samples_of(case), outputs, strict=True)
        ]
        if complaint := next(filter(None, complaints), None):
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
    parts = case.parts()
    while batch := list(islice(parts, 16)):
        for failure in failures(batch, target):
            return failure
    return case, complaint
