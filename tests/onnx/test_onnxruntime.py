"""Scripts for onnxruntime, run on it and on dotfuse.onnxruntime."""

import pickle
import queue
import warnings

import numpy as np
import onnx
import onnxruntime as peer
import pytest

import dotfuse as df
import dotfuse.onnxruntime as ort
from dotfuse.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from dotfuse.runtime import devices
from tests.onnx.support import text_model
from tests.runtime.test_files import python
from tests.support import require

CPU = "CPUExecutionProvider"
X = np.arange(6, dtype=np.float32).reshape(3, 2)
GPUS = [("vulkan", "WebGpuExecutionProvider", "webgpu"), ("cuda", "CUDAExecutionProvider", "cuda")]


def _model():
    model = text_model("""g (float[n,2] x, float[2] b = {1, 1}) => (float[n,2] y, float[n,2] z)
        <float[2] w = {2, 3}> { y = Mul (x, w)  z = Add (x, b) }""")
    model.producer_name, model.model_version, model.doc_string = "maker", 7, "about"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    return model


MODEL = _model().SerializeToString()


def _described(arguments):
    return [(x.name, x.type, x.shape) for x in arguments]


def keywords(ort):
    options, run = ort.SessionOptions(), ort.RunOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode, options.log_severity_level = ort.ExecutionMode.ORT_PARALLEL, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session = ort.InferenceSession(
        path_or_bytes=MODEL, sess_options=options, providers=[CPU], provider_options=[{}]
    )
    session.disable_fallback()
    return [
        session.run(["z"], {"x": X}, None),
        session.run(output_names=[], input_feed={"x": X}, run_options=run),
        session.get_providers(),
        session.get_provider_options(),
        session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning"),
    ]


def metadata(ort):
    session = ort.InferenceSession(MODEL, None, [(CPU, {})])
    meta = session.get_modelmeta()
    names = [name for name in dir(peer.ModelMetadata) if not name.startswith("_")]
    return [getattr(meta, x) for x in names], _described(session.get_overridable_initializers())


def overrides(ort):
    by_name, by_denotation = ort.SessionOptions(), ort.SessionOptions()
    by_name.add_free_dimension_override_by_name("n", 3)
    by_name.add_free_dimension_override_by_name("absent", 5)
    by_denotation.add_free_dimension_override_by_denotation("DATA_BATCH", 3)
    by_denotation.add_initializer("w", weight := ort.OrtValue.ortvalue_from_numpy(X[2].copy()))
    sessions = [ort.InferenceSession(MODEL, x, [CPU]) for x in (by_name, by_denotation)]
    for session in sessions:
        with pytest.raises(Exception, match="3"):
            session.run(None, {"x": X[:2]})
    return [(_described(x.get_inputs()), x.run(None, {"x": X})) for x in sessions], weight.shape()


def values(ort):
    session, value = _session(ort), ort.OrtValue.ortvalue_from_numpy(array := X.copy())
    value.update_inplace(X * 2)
    empty = ort.OrtValue.ortvalue_from_shape_and_type([2, 1], np.int64)
    [y] = session.run_with_ort_values(["y"], {"x": value})
    facts = ("shape", "data_type", "element_type", "device_name", "tensor_size_in_bytes")
    described = [[getattr(x, fact)() for fact in facts] for x in (y, empty)]
    return array, y.numpy(), described, session.run(None, {"x": value}), np.from_dlpack(y)


def bindings(ort):
    session, x, z = _session(ort), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, z.shape, z.ctypes.data)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    first = binding.copy_outputs_to_cpu()
    x += 1
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return first, z, [value.numpy() for value in binding.get_outputs()]


def callbacks(ort):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session, got = ort.InferenceSession(MODEL, options, [CPU]), []
    for x in (X, X[:, :1].copy()):
        session.run_async(["y"], {"x": x}, lambda *answer: answers.put(answer), "mine")
        results, user_data, error = answers.get(timeout=120)
        got.append((results, user_data, bool(error)))
    return got


def _session(ort):
    return ort.InferenceSession(MODEL, providers=[CPU])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("script", [keywords, metadata, overrides, values, bindings, callbacks])
def test_a_script_gives_what_it_gives_on_onnxruntime(script):
    np.testing.assert_equal(script(ort), script(peer))


def test_there_is_one_session_and_the_model_may_be_named_either_way():
    assert ort.InferenceSession is df.InferenceSession
    assert df.InferenceSession(model=MODEL, target="ref").get_providers() == [CPU]


def test_the_available_providers_lead_to_the_best_device():
    available = ort.get_available_providers()
    assert available[-1] == CPU
    assert ort.InferenceSession(MODEL, providers=available)._builds.device is devices.probe()[0]


def test_the_thread_count_reaches_the_executable():
    session = ort.InferenceSession(MODEL, ort.SessionOptions(intra_op_num_threads=1), [CPU])
    session.run(None, {"x": X})
    assert [build.compiled._threads for build in session._builds.executables()] == [1]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda o: o.add_session_config_entry("session.set_denormal_as_zero", "1"), "denormal"),
        (lambda o: ort.RunOptions().add_run_config_entry("qnn.perf_mode", "1"), "perf_mode"),
        (lambda o: o.register_custom_ops_library("ops.so"), "library ops.so"),
        (lambda o: setattr(o, "enable_profiling", True), "enable_profiling"),
        (lambda o: setattr(o, "optimized_model_filepath", "m.onnx"), "optimized_model_filepath"),
        (lambda o: o.add_initializer("v", X), "initializer 'v'"),
        (lambda o: ort.InferenceSession(MODEL, peer.SessionOptions()), "all but the thread count"),
        (lambda o: ort.InferenceSession(MODEL, o, [CPU], [{"trt_fp16_enable": 1}]), "trt_fp16"),
        (lambda o: ort.InferenceSession(MODEL, o, ["QNNExecutionProvider"]), "QNN.*uses the CPU"),
    ],
)
def test_what_is_not_honoured_is_named(act, message):
    with pytest.warns(UserWarning, match=message):
        act(options := ort.SessionOptions())
        ort.InferenceSession(MODEL, options, [CPU])


@pytest.mark.parametrize(("given", "asks"), [("1", True), ("0", False)])
def test_use_tf32_reaches_the_target(given, asks, monkeypatch):
    asked = []

    def get_target(name, **options):
        asked.append(options.get("tf32", False))
        return df.get_target(name, **options)

    monkeypatch.setattr("dotfuse.onnxruntime.session.get_target", get_target)
    ort.InferenceSession(MODEL, providers=[(CPU, {"use_tf32": given})])
    assert asked == [asks]


def _bound(**outputs):
    session = ort.InferenceSession(MODEL, target="ref")
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    for name, array in outputs.items():
        binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(array))
    session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: ort.InferenceSession(), "give the session a model"),
        (lambda: ort.InferenceSession(MODEL, novel=1), "no option novel"),
        (lambda: ort.InferenceSession(MODEL, None, [CPU], [{}, {}]), "one dict"),
        (lambda: ort.InferenceSession(MODEL, None, [(CPU, {"device_id": "a"})]), "a number"),
        (lambda: ort.OrtValue.ortvalue_from_numpy(X, "tpu"), "unknown device type"),
        (lambda: ort.OrtValue.ortvalue_from_numpy(X).update_inplace(X[:1]), "Incorrect shape"),
        (lambda: _session(ort).io_binding().bind_input("x", "cpu", 0, "f4", [1], 0), "null"),
        (lambda: _bound(), "no output is bound"),
        (lambda: _bound(y=X[:1].copy()), "Incorrect shape.*output: y"),
        (lambda: _bound(v=X.copy()), "no output named v"),
    ],
)
def test_bad_use_is_an_invalid_argument(act, message):
    with pytest.raises(InvalidArgument, match=message):
        act()


def test_terminate_refuses_a_call():
    with pytest.raises(df.DotfuseError, match="terminate"):
        _session(ort).run(None, {"x": X}, ort.RunOptions(terminate=True))


def test_a_seed_repeats_the_draws_of_each_session(monkeypatch):
    monkeypatch.setattr("dotfuse.onnxruntime.session._seed", None)
    model = text_model("g () => (y) { y = RandomUniform <shape = [4]> () }")
    ort.set_seed(5)
    sessions = [ort.InferenceSession(model, target="ref") for _ in range(2)]
    first, second = ([x.run(None, {})[0].tolist() for _ in range(2)] for x in sessions)
    assert first == second
    assert first[0] != first[1]


@pytest.mark.parametrize(("target", "provider", "name"), GPUS)
def test_bound_values_stay_on_a_gpu(target, provider, name):
    require(target)
    session = ort.InferenceSession(MODEL, providers=[(provider, {"device_id": 0}), CPU])
    assert session.get_provider_options() == {provider: {"device_id": "0"}, CPU: {}}
    x = ort.OrtValue.ortvalue_from_numpy(X, name)
    z = ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, name)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", name)
    if target == "cuda":
        binding.bind_input("x", name, 0, np.float32, X.shape, x.data_ptr())
        binding.bind_output("z", name, 0, np.float32, X.shape, z.data_ptr())
    else:
        binding.bind_ortvalue_output("z", z)
    for given in (X, -X):
        x.update_inplace(given)
        session.run_with_iobinding(binding)
        assert [value.device_name() for value in binding.get_outputs()] == [name, name]
        np.testing.assert_equal(binding.copy_outputs_to_cpu(), [given * [2, 3], given + 1])
    np.testing.assert_equal(_session(ort).run(["y"], {"x": z}), [(1 - X) * [2, 3]])
    with pytest.raises(InvalidArgument, match=f"no {target} device 99"):
        session.set_providers([provider], [{"device_id": 99}])


WORKER = """if True:
    import pickle, sys, numpy as np
    session = pickle.loads(open(sys.argv[1], "rb").read())
    assert session.run(["y"], {"x": np.ones((5, 2), "f4")})[0].tolist() == [[2, 3]] * 5
    assert "iree.compiler" not in sys.modules
"""


def test_a_pickled_session_brings_its_compile_to_another_process(tmp_path):
    (session := _session(ort)).run(None, {"x": X})
    (tmp_path / "session").write_bytes(pickle.dumps(session))
    python(WORKER, tmp_path / "session", DOTFUSE_CACHE_DIR=str(tmp_path))


def test_a_pickled_session_brings_its_external_data(tmp_path):
    model = _model()
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    pickled = pickle.dumps(ort.InferenceSession(tmp_path / "m.onnx", target="ref"))
    assert [path.unlink() for path in tmp_path.iterdir()] == [None, None]
    np.testing.assert_equal(pickle.loads(pickled).run(["y"], {"x": X}), [X * [2, 3]])


def test_a_session_that_arrives_at_another_kind_of_device_compiles_again(monkeypatch):
    require("vulkan")
    session = ort.InferenceSession(MODEL, providers=["WebGpuExecutionProvider"])
    session.run(None, {"x": X})
    pickled, search = pickle.dumps(session), devices._search
    monkeypatch.setattr(devices, "_search", lambda api: search(api) if api == "cpu" else ([], ""))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        moved = pickle.loads(pickled)
    assert "compiles again on this machine" in str(caught[-1].message)
    assert moved.get_providers() == [CPU]
    np.testing.assert_equal(moved.run(["y"], {"x": X}), [X * [2, 3]])
