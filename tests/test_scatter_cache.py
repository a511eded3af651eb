"""Fixed-size caches that TensorScatter updates in place: the manifest's `scatter`, and sessions on either provider."""

import functools
import json
import time

import numpy as np
import onnx
import onnxruntime
import pytest
from cuda_harness import PLAN_OPTIONS, USES_CUDA, assert_replayed, open_session
from harness import Model, onnxshard
from onnxshard import Error

HEAD_COUNT, HEAD_SIZE, CAPACITY, VOCABULARY_SIZE = 4, 8, 16, 32
HIDDEN_SIZE = HEAD_COUNT * HEAD_SIZE
PASTS, PRESENTS = ("past_key", "past_value"), ("present_key", "present_value")
SCATTER = {"axis": 2, "mode": "linear", "length": {"input": "tokens", "dim": 1}, "indices": "write_indices"}
BY_HEAD = ("--mesh", "tp=2", "--pin", "past_*=_,tp,_,_")
BY_ROW = ("--mesh", "dp=2", "--pin", "past_*=dp,_,_,_")
BY_BOTH = ("--mesh", "dp=2,tp=2", "--pin", "past_*=dp,tp,_,_")
# The options, and the dimensions of the caches that they shard.
PLANS = {
    "heads": (BY_HEAD, [1]),
    "uneven_heads": (("--mesh", "tp=3", "--pin", "past_*=_,tp,_,_"), [1]),
    "rows": (BY_ROW, [0]),
    "rows_with_replicated_indices": ((*BY_ROW, "--pin", "write_indices=_"), [0]),
    "rows_and_heads": (BY_BOTH, [0, 1]),
}


def build_decoder(mode="linear", has_indices=True, length="length", batch="batch"):
    """One attention layer. `selection` gathers from its result, so a bad one fails after the caches are written."""
    model = Model(opset=24)
    tokens = model.input(batch, length, dtype=np.int64, name="tokens")
    selection = model.input(1, dtype=np.int64, name="selection")
    indices = model.input(batch, dtype=np.int64, name="write_indices") if has_indices else None
    hidden = model.op("Gather", model.weight(VOCABULARY_SIZE, HIDDEN_SIZE), tokens)

    def project(x):
        return model.op("MatMul", x, model.random((HIDDEN_SIZE, HIDDEN_SIZE)) / np.float32(HIDDEN_SIZE**0.5))

    def project_heads():
        heads = model.op("Reshape", project(hidden), [0, 0, HEAD_COUNT, HEAD_SIZE])
        return model.op("Transpose", heads, perm=(0, 2, 1, 3))

    for past, present in zip(PASTS, PRESENTS, strict=True):
        model.input(batch, HEAD_COUNT, "capacity", HEAD_SIZE, name=past)
        model.op("TensorScatter", past, project_heads(), indices, mode=mode, outputs=[present])
    attended = model.op("Transpose", model.op("Attention", project_heads(), *PRESENTS), perm=(0, 2, 1, 3))
    result = project(model.op("Reshape", attended, [0, 0, HIDDEN_SIZE]))
    model.op("Identity", result, outputs=["result"])
    model.op("Gather", result, selection, axis=1, outputs=["selected"])
    return model.output("result", "selected", *PRESENTS, dtype=np.float32)


def build_cache_model(
    get_indices=lambda model, indices: indices, get_update=lambda model, update: update, **attributes
):
    model = Model(opset=24)
    past, update = model.input(2, 4, 16, 8, name="past"), model.input(2, 4, "length", 8, name="update")
    indices = model.input(2, dtype=np.int64, name="write_indices")
    operands = (past, get_update(model, update), get_indices(model, indices))
    return model.output(model.op("TensorScatter", *operands, outputs=["present"], **attributes), dtype=np.float32)


def partition_model(directory, model, *options):
    """Returns the manifest."""
    onnx.save(model.proto(), directory / "model.onnx")
    onnxshard("partition", directory / "model.onnx", "-o", directory / "ranks", "--check-ir", *PLAN_OPTIONS, *options)
    return json.loads((directory / "ranks" / "manifest.json").read_text())


def get_scatter_keys(manifest):
    return [state.get("scatter") for state in manifest["state"]]


def get_sharded_dims(manifest, name):
    layout = next(entry["layout"] for entry in manifest["inputs"] if entry["name"] == name)
    return sorted(step["dim"] for step in layout if step["kind"] == "split")


@pytest.mark.parametrize("plan", PLANS)
def test_manifest_describes_sharded_caches(tmp_path, plan):
    options, sharded_dims = PLANS[plan]
    manifest = partition_model(tmp_path, build_decoder(batch=4), *options)
    assert get_scatter_keys(manifest) == [SCATTER] * 2
    assert all(get_sharded_dims(manifest, name) == sharded_dims for name in PASTS)
    assert all(state.keys() == {"input", "output", "scatter"} for state in manifest["state"])
    assert manifest["cuda_graph"] == {"allowed": True}
    assert "kv_cache" not in manifest


def test_manifest_describes_constant_length_without_indices(tmp_path):
    manifest = partition_model(tmp_path, build_decoder("circular", has_indices=False, length=3), *BY_HEAD)
    assert get_scatter_keys(manifest) == [{"axis": 2, "mode": "circular", "length": 3}] * 2


def add_output(model, op_type, *operands, dtype=np.float32, **attributes):
    return model.output(model.op(op_type, *operands, **attributes), dtype=dtype)


def build_subgraph_reader():
    model = build_cache_model()
    branches = {name: add_output(model.body(), "Neg", "past") for name in ("then_branch", "else_branch")}
    return add_output(model, "If", model.input(dtype=bool), **branches)


def build_custom_reader():
    model = build_cache_model()
    return add_output(model, "Unknown", model.op("Flatten", "present"), domain="com.example")


def build_state_indices():
    model = build_cache_model(lambda model, _: model.input(2, dtype=np.int64, name="past_indices"))
    return add_output(model, "Add", "past_indices", [1], outputs=["present_indices"], dtype=np.int64)


def build_default_indices():
    model = build_cache_model()
    model.constant([0, 0], "write_indices")
    return model


COPIED_MODELS = {
    "past_is_read": lambda: add_output(build_cache_model(), "Neg", "past"),
    "past_is_read_in_subgraph": build_subgraph_reader,
    "past_is_an_output": lambda: build_cache_model().output("past", dtype=np.float32),
    "past_is_scattered_twice": lambda: add_output(build_cache_model(), "TensorScatter", "past", "update"),
    "present_reaches_custom_operator": build_custom_reader,
    "indices_are_computed": lambda: build_cache_model(lambda model, indices: model.op("Add", indices, [1])),
    "indices_are_state": build_state_indices,
    "indices_have_default": build_default_indices,
    "length_is_computed": lambda: build_cache_model(get_update=lambda model, x: model.op("Concat", x, x, axis=2)),
}


@pytest.mark.parametrize("name", COPIED_MODELS)
def test_unproven_cache_is_copied(tmp_path, name):
    manifest = partition_model(tmp_path, COPIED_MODELS[name](), "--mesh", "tp=2")
    assert not any(get_scatter_keys(manifest))
    assert not manifest["cuda_graph"]["allowed"]


def test_shape_of_past_may_be_read(tmp_path):
    model = add_output(build_cache_model(), "Shape", "past", dtype=np.int64)
    assert all(get_scatter_keys(partition_model(tmp_path, model, "--mesh", "tp=2")))


def test_cache_sharded_along_scatter_axis_is_copied(tmp_path):
    manifest = partition_model(tmp_path, build_cache_model(), "--mesh", "tp=2", "--pin", "past=_,_,tp,_")
    assert get_sharded_dims(manifest, "past") == [2]
    assert get_scatter_keys(manifest) == [None]


@pytest.mark.in_python
@pytest.mark.parametrize("change", [{"axis": 0}, {"axis": 1}, {"mode": "other"}, {"indices": "other"}, {"length": -1}])
def test_invalid_scatter_key_is_rejected(tmp_path, change):
    manifest = partition_model(tmp_path, build_decoder(), *BY_HEAD)
    manifest["state"][0]["scatter"] |= change
    (tmp_path / "ranks" / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(Error, match="is missing or invalid"):
        open_session(tmp_path / "ranks")


def open_reference(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.proto().SerializeToString(), options, providers=["CPUExecutionProvider"])


@functools.cache
def has_scatter_kernel():
    try:
        open_reference(build_cache_model())
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return False
    return True


def read_checkpoint(path):
    """Returns the float32 tensors of a safetensors file."""
    content = path.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:header_end]), content[header_end:]
    return {
        name: np.frombuffer(data[slice(*header[name]["data_offsets"])], np.float32).reshape(header[name]["shape"])
        for name in PASTS
    }


class Sequence:
    """A state of a session, and the same state in plain ONNX Runtime. The caches start with random values."""

    def __init__(self, session, model, directory, batch_size=4, capacity=CAPACITY, seed=0):
        self.session, self.state, self.reference = session, session.new_state(), open_reference(model)
        self.checkpoint_path, self.batch_size = directory / "state.safetensors", batch_size
        self.rng = np.random.default_rng(seed)
        shape = (batch_size, HEAD_COUNT, capacity, HEAD_SIZE)
        self.caches = {name: self.rng.standard_normal(shape, np.float32) for name in PASTS}
        self.unfed_caches = dict(self.caches)

    def build_feeds(self, indices, length=1, selection=0):
        feeds = {"tokens": self.rng.integers(0, VOCABULARY_SIZE, (self.batch_size, length))}
        if indices is not None:
            feeds["write_indices"] = np.broadcast_to(np.int64(indices), self.batch_size).copy()
        return feeds | {"selection": np.array([selection])}

    def run_session(self, feeds, names=("result",)):
        return self.session.run(names, feeds | self.unfed_caches, state=self.state)

    def check_step(self, indices, length=1, names=("result",)):
        feeds = self.build_feeds(indices, length)
        expected = self.reference.run([*names, *PRESENTS], feeds | self.caches)
        for actual, value in zip(self.run_session(feeds, names), expected, strict=False):
            assert_close(actual, value)
        self.caches, self.unfed_caches = dict(zip(PASTS, expected[-2:], strict=True)), {}

    def check_caches(self):
        """Returns the session's caches."""
        self.session.save(self.checkpoint_path, state=self.state)
        saved = read_checkpoint(self.checkpoint_path)
        for name in PASTS:
            assert_close(saved[name], self.caches[name])
        return saved

    def interrupt_step(self, monkeypatch, indices, length=1):
        run = self.session._library.osh_session_run

        def run_and_interrupt(*arguments):
            assert run(*arguments) is None
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(self.session._library, "osh_session_run", run_and_interrupt)
            self.run_session(self.build_feeds(indices, length))


def assert_close(actual, expected):
    tolerance = 2e-2 if USES_CUDA else 1e-4  # CUDA multiplies in TF32
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.fixture
def open_sequence(tmp_path):
    """A function that partitions a model, checks that its caches are sharded and in place, and returns a Sequence."""
    if not has_scatter_kernel():
        pytest.skip(f"ONNX Runtime {onnxruntime.__version__} has no TensorScatter kernel")
    sessions = []

    def open_model(model, plan="heads", **options):
        manifest = partition_model(tmp_path, model, *PLANS[plan][0])
        assert all(get_scatter_keys(manifest))
        assert all(get_sharded_dims(manifest, name) == PLANS[plan][1] for name in PASTS)
        sessions.append(open_session(tmp_path / "ranks"))
        return Sequence(sessions[-1], model, tmp_path, **options)

    yield open_model
    for session in sessions:
        session.close()


@pytest.mark.in_python
@pytest.mark.parametrize("mode", ["linear", "circular"])
@pytest.mark.parametrize("plan", PLANS)
def test_decoding_matches_onnx_runtime(open_sequence, plan, mode):
    sequence = open_sequence(build_decoder(mode, batch=4), plan)
    sequence.check_step(0, length=5)
    for position in range(5, 12 if mode == "linear" else 2 * CAPACITY):
        sequence.check_step(position + np.array([0, 4, -3, 1]))
    assert_replayed(sequence.session)
    sequence.check_caches()
    sequence.check_step(2, length=3, names=("result", *PRESENTS))
    for position in range(4):
        sequence.check_step(position)
    assert_replayed(sequence.session)
    sequence.check_caches()


# The first positions of the four rows, and the length.
DISCARDED_STEPS = {
    "linear": [(3, 1), ([3, 4, 4, 3], 1), ([0, 13, 7, 7], 3), (CAPACITY - 1, 1), (0, CAPACITY)],
    "circular": [(CAPACITY, 1), (14, 4), ([15, 2, 31, 2**62 + 5], 3), ([5, 0, 9, 9], CAPACITY)],
}


@pytest.mark.in_python
@pytest.mark.parametrize("mode", DISCARDED_STEPS)
@pytest.mark.parametrize("plan", PLANS)
def test_discarded_call_restores_caches(open_sequence, monkeypatch, plan, mode):
    sequence = open_sequence(build_decoder(mode, batch=4), plan)
    sequence.interrupt_step(monkeypatch, 5)
    for indices, length in DISCARDED_STEPS[mode]:
        for position in range(3):  # so that a discarded step of one token is a replay
            sequence.check_step(position)
        expected = sequence.check_caches()
        sequence.interrupt_step(monkeypatch, indices, length)
        np.testing.assert_equal(sequence.check_caches(), expected)
        if not USES_CUDA:  # whose Gather accepts any index
            with pytest.raises(Error, match="out of data bounds"):
                sequence.run_session(sequence.build_feeds(indices, length, selection=99))
            np.testing.assert_equal(sequence.check_caches(), expected)
        sequence.interrupt_step(monkeypatch, indices, length)
        sequence.interrupt_step(monkeypatch, 8)
    sequence.check_step(1)
    sequence.check_caches()


@pytest.mark.in_python
@pytest.mark.parametrize("batch_size", [1, 3])
def test_uneven_and_empty_batch_shards_are_restored(open_sequence, monkeypatch, batch_size):
    sequence = open_sequence(build_decoder(), "rows", batch_size=batch_size)
    for position in range(3):
        sequence.check_step(position)
        sequence.interrupt_step(monkeypatch, [12, 4, 8][:batch_size], length=2)
    sequence.check_caches()


@pytest.mark.in_python
def test_cache_without_indices_is_restored(open_sequence, monkeypatch):
    sequence = open_sequence(build_decoder(has_indices=False, length=2))
    for _ in range(3):
        sequence.check_step(None, length=2)
        sequence.interrupt_step(monkeypatch, None, length=2)
    sequence.check_caches()


@pytest.mark.in_python
def test_invalid_operands_and_rewinding_are_errors(open_sequence):
    sequence = open_sequence(build_decoder(batch=4), "rows")
    sequence.check_step(0)
    for indices, length in [([1, 1, 1, -1], 1), ([CAPACITY, 1, 1, 1], 1), (CAPACITY - 1, 2), (0, CAPACITY + 1)]:
        with pytest.raises(Error, match="TensorScatter"):
            sequence.run_session(sequence.build_feeds(indices, length))
        sequence.check_caches()
    with pytest.raises(Error, match="cannot rewind"):
        sequence.state.rewind(0)
    sequence.check_step(1)


@pytest.mark.in_python
def test_states_have_separate_buffers(open_sequence, monkeypatch, tmp_path):
    model = build_decoder()
    first = open_sequence(model)
    second = Sequence(first.session, model, tmp_path, seed=1)
    for position in range(4):
        first.check_step(position)
        first.interrupt_step(monkeypatch, 9)
        second.check_step(position)
    assert_replayed(first.session)
    second.interrupt_step(monkeypatch, 9)
    second.state.close()
    first.check_caches()


@pytest.mark.in_python
def test_fed_and_restored_caches_replace_the_buffer(open_sequence):
    sequence = open_sequence(build_decoder())
    for position in range(3):
        sequence.check_step(position)
    checkpoint = sequence.check_caches()
    fed = sequence.rng.standard_normal(checkpoint["past_key"].shape, np.float32)
    sequence.caches["past_key"], sequence.unfed_caches = fed.copy(), {"past_key": fed}
    expected = fed.copy()
    for position in range(3, 6):
        sequence.check_step(position)
    np.testing.assert_equal(fed, expected)
    sequence.session.restore(sequence.checkpoint_path, state=sequence.state)
    sequence.caches = checkpoint
    for position in range(6, 9):
        sequence.check_step(position)
    assert_replayed(sequence.session)
    sequence.check_caches()


def measure_step_time(directory, feeds, past):
    """Returns the minimum time of a step in seconds, and the CUDA graph status."""
    with open_session(directory, keep_state=True) as session:
        session.run(None, feeds | {"past": past})
        times = []
        for _ in range(10):
            start = time.perf_counter()
            session.run(None, feeds)
            times.append(time.perf_counter() - start)
        return min(times), session.cuda_graph_status


@pytest.mark.in_python
@pytest.mark.usefixtures("open_sequence")
def test_step_does_not_copy_the_cache(tmp_path):
    """The control is the same partition without `scatter`, whose step copies 64 MiB."""
    model = Model(opset=24)
    past, update = model.input(1, 4, 2**16, 64, name="past"), model.input(1, 4, 1, 64, name="update")
    model.output(model.op("TensorScatter", past, update, outputs=["present"]), dtype=np.float32)
    manifest = partition_model(tmp_path, model, "--mesh", "tp=2", "--pin", "past=_,tp,_,_")
    arguments = (tmp_path / "ranks", {"update": model.random((1, 4, 1, 64))}, np.ones((1, 4, 2**16, 64), np.float32))
    in_place_time, graph_status = measure_step_time(*arguments)
    if USES_CUDA:  # where that copy is too fast to measure, and a replay needs the buffer to be in place
        assert graph_status == "replayed"
        return
    del manifest["state"][0]["scatter"]
    (tmp_path / "ranks" / "manifest.json").write_text(json.dumps(manifest))
    assert 3 * in_place_time < measure_step_time(*arguments)[0]
