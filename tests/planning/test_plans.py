"""Plans: what they compute, what memory they take, and how the file follows them."""

import signal
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from iree.compiler import ir
from iree.compiler.dialects import arith, scf, tensor

import dotfuse as df
from dotfuse.lowering.portable.loops import Loops
from dotfuse.lowering.weights import dense
from dotfuse.runtime.plan import Copy, Invoke, each_step
from tests.passes.networks import Network, transformer
from tests.planning.programs import MATRIX, control_flow
from tests.planning.simulator import plan_of, simulate
from tests.runtime.programs import run_in_stock_iree
from tests.support import Cases, assert_matches_reference, slow

COUNTING = """
    go = @param:go -> bool[]
    x = @param:x -> f32[1024]
    trips = @param:trips -> i64[]
    ended = loop[carried=2](go, trips, x), [step]
    y = get_tuple_elem[index=1](ended)
    @return(y)

    module step
    left = @param:x0 -> i64[]
    x = @param:x1 -> f32[1024]
    one = @literal{1} -> i64[]
    zero = @literal{0} -> i64[]
    fewer = sub(left, one)
    again = greater(fewer, zero)
    y = neg(x)
    @return(again, fewer, y)
"""


def lowered_for_a_gpu(program):
    return df.lower(program, arch="plain")


@pytest.mark.parametrize("seeds", [range(30), slow(range(30, 600))], ids=str)
def test_a_plan_computes_what_its_graph_does(seeds):
    simulated = 0
    for seed in seeds:
        program, inputs = control_flow(seed)
        lowered = lowered_for_a_gpu(program)
        if any(len(code.kernels) > 1 for code in lowered.assembly.code.values()):
            continue  # The simulator knows what an mlir_op computes, but not its parts.
        simulated += 1
        largest = MATRIX.bytes * (2 if seed % 2 else 99)
        plan = plan_of(lowered, largest)
        assert max(plan.blocks) <= largest
        got = simulate(lowered, plan, inputs)
        np.testing.assert_array_equal(got, program.eval(inputs), f"seed {seed}")
    assert simulated > 0.8 * len(seeds)


@pytest.mark.parametrize("portable", [False, slow(True)])
def test_branches_and_loops_run_by_their_plan_and_under_stock_iree(target, portable, tmp_path):
    cases = Cases()
    for seed in (0, 3, 12):
        program, inputs = control_flow(seed)
        main = program.get_main_module()
        for result in cases.build.inline(main, list(map(cases.given, inputs.values()))):
            cases.add(f"seed {seed}", result)
    executable = cases.check(target, portable=portable)
    kinds = {type(step).__name__ for step in each_step(executable._archive.plan("main").steps)}
    assert kinds == {"Run", "Branch", "Loop"}
    got = run_in_stock_iree(executable, cases.inputs, tmp_path)
    np.testing.assert_array_equal(got, cases.program.eval(cases.inputs))


def test_a_loop_updates_its_state_in_place():
    *_, loop = plan_of(lowered_for_a_gpu(df.parse_text(COUNTING))).steps
    (trip,) = loop.body
    assert not any(isinstance(command, Copy) and command.size > 8 for command in trip.commands)
    assert any(set(x.buffers) == {x.buffers[0]} and 4096 in x.sizes for x in trip.commands)


@pytest.mark.parametrize(("width", "in_place"), [(128, True), (129, False)])
def test_a_result_overwrites_its_operand_only_if_each_element_is_stored_once(width, in_place):
    program = df.parse_text(COUNTING.replace("1024", str(4 * width)))
    *_, loop = plan_of(lowered_for_a_gpu(program)).steps
    copies = [x.size for x in loop.body[0].commands if isinstance(x, Copy)]
    assert (16 * width not in copies) == in_place


@pytest.mark.parametrize("length", [1024, 1021])
def test_results_in_place_are_right(target, length):
    inputs = {"go": True, "trips": 5}
    assert_matches_reference(COUNTING.replace("1024", str(length)), target, inputs)


def test_a_deep_model_takes_the_memory_of_a_shallow_one():
    plans = [plan_of(lowered_for_a_gpu(transformer(layers))) for layers in (2, 6)]
    assert plans[0].blocks == plans[1].blocks


def test_branches_run_together_unless_that_takes_much_memory():
    def widest_stage(rows):
        net = Network()
        x = net.input(rows, 8)
        ends = [net("dot", net("dot", x, net.input(8, 512)), net.input(512, 8)) for _ in range(6)]
        (run,) = plan_of(lowered_for_a_gpu(net.finish(*ends))).steps
        return max(len(stage.commands) for stage in run.stages)

    assert (widest_stage(8), widest_stage(4096)) == (6, 1)


def test_the_plan_can_be_read():
    text = df.read_stage(df.parse_text(COUNTING), "plan", arch="x86-64")
    assert "%1 = input x, f32[1024]" in text
    assert "\nwhile %" in text and "\n    launch kernel" in text


@dataclass(frozen=True)
class Awkward(df.Operator, name="test_awkward"):
    """(x + w + a table), where `branching` first negates x if its first element is negative."""

    branching: bool

    def infer(self, x, w):
        return x

    def compute(self, x, w):
        return (-x if self.branching and x[0] < 0 else x) + w + np.arange(len(x))


@df.register_lowering(Awkward)
def _lower_awkward(op, x, w):
    if op.branching:
        first = tensor.extract(x, [arith.constant(ir.IndexType.get(), 0)])
        negative = arith.cmpf(arith.CmpFPredicate.OLT, first, arith.constant(first.type, 0.0))
        branch = scf.IfOp(negative, [x.type], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            with Loops(x.type.shape) as loops:
                negated = loops.collect([arith.negf(loops.load(x, loops.index))])
            scf.yield_(negated)
        with ir.InsertionPoint(branch.else_block):
            scf.yield_([x])
        x = branch.results[0]
    table = arith.ConstantOp(dense(np.arange(x.type.shape[0], dtype=np.float32)), None).result
    with Loops(x.type.shape) as loops:
        a, b, c = (loops.load(operand, loops.index) for operand in (x, w, table))
        return loops.collect([arith.addf(arith.addf(a, b), c)])


@pytest.mark.parametrize("branching", [False, True])
def test_a_users_lowering_is_a_step_of_the_plan(target, branching, tmp_path):
    program = df.parse_text(f"""
        x = @param:x -> f32[300]
        w = @literal{{seed=1}} -> f32[300]
        a = neg(x)
        b = test_awkward[branching={str(branching).lower()}](a, w)
        c = exp(x)
        d = add(b, c)
        @return(d)""")
    inputs = {"x": np.linspace(1, 2, 300, dtype=np.float32)}
    reason = "crosses the host" if branching else "portable route"
    with pytest.warns(UserWarning, match=f"line 5.*{reason}|{reason}.*line 5"):
        executable = assert_matches_reference(program, target, inputs)
    steps = executable._archive.plan("main").steps
    assert any(isinstance(step, Invoke) for step in steps) == branching
    got = run_in_stock_iree(executable, inputs, tmp_path)
    np.testing.assert_allclose(got, program.eval(inputs), rtol=1e-5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_long_loop(target, number, tmp_path):
    df.compile(df.parse_text(COUNTING), target).save(tmp_path / "loop.vmfb")
    np.savez(tmp_path / "inputs.npz", go=True, trips=2**62)
    command = [sys.executable, "-m", "dotfuse", "run", "loop.vmfb", "--input", "inputs.npz"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("generated values" in line for line in process.stderr)  # Just before.
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(number)
            assert process.wait(30) == 128 + number
        finally:
            process.kill()
