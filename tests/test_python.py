"""The Python package, beside onnx and onnxruntime in one process."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import architectures
import numpy as np
import onnx
import onnxruntime
import onnxshard
import pytest
from harness import ROOT, Model, Plan
from onnx import TensorProto, helper
from rank_folders import command_line
from test_session import resident_bytes

pytestmark = pytest.mark.in_python


def reference(proto):
    return onnxruntime.InferenceSession(proto.SerializeToString())


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max(initial=0), strict=True)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """The model, its rank folder, and ONNX Runtime's session."""
    model, folder = architectures.decoder(), tmp_path_factory.mktemp("decoder") / "ranks"
    onnx.save(model.proto(), folder.parent / "model.onnx")
    plan = Plan(onnxshard.partition(folder.parent / "model.onnx", folder, 2, strategy="tensor"))
    assert plan.largest_share("weights") < 0.51 and plan.largest_share("state") == 0.5
    return model, folder, reference(model.proto())


def test_a_session_answers_as_onnx_runtime_does(decoder):
    model, folder, original = decoder
    session = onnxshard.Session(folder)
    for ours, theirs in zip(session.get_inputs(), original.get_inputs(), strict=True):
        assert (ours.name, ours.type, ours.shape) == (theirs.name, theirs.type, theirs.shape)
    assert [port.name for port in session.get_outputs()] == [port.name for port in original.get_outputs()]
    feeds = [model.feeds({"batch": 2, "seq": seq, "past": past}) for seq, past in [(3, 0), (1, 5), (2, 1), (4, 4)]]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda each: session.run(None, each), feeds))
    names = ["present.1.key", "logits"]
    assert_close(session.run(names, feeds[0]), original.run(names, feeds[0]))
    session.close()
    for result, each in zip(results, feeds):  # outputs outlive later calls, and the session
        assert_close(result, original.run(None, each))
    with pytest.raises(onnxshard.Error, match="closed"):
        session.run(None, feeds[0])


def test_large_outputs_are_handed_over_and_freed_with_their_arrays(decoder):
    model, folder, original = decoder
    feeds, step = model.feeds({"batch": 1, "seq": 1, "past": 500}), {"input_ids": [[7]]}
    expected = original.run(None, feeds)
    with onnxshard.Session(folder) as session:
        first = session.run(None, feeds)
        assert_close(session.run(None, step), original.run(None, step | dict(zip(session.state, expected[1:]))))
        settled = resident_bytes()
        for _ in range(50):
            session.run(None, feeds)
        assert resident_bytes() - settled < 10 * sum(each.nbytes for each in first)
    assert_close(first, expected)
    assert first[1].flags.writeable and not first[1].flags.owndata


def test_inputs_may_be_lists_strided_byte_swapped_or_ort_values(decoder):
    model, folder, original = decoder
    feeds = model.feeds({"batch": 2, "seq": 3, "past": 2})
    forms = [np.ndarray.tolist, np.asfortranarray, lambda x: x.astype(">f4"), onnxruntime.OrtValue.ortvalue_from_numpy]
    given = feeds | {name: form(feeds[name]) for name, form in zip(feeds, forms)}
    assert_close(onnxshard.Session(folder).run(None, given), original.run(None, feeds))


@pytest.mark.parametrize("style", ["placeholders", "not asked for", "gathered but left out"])
def test_state_carries_over_between_calls(decoder, style):
    model, folder, original = decoder
    session = onnxshard.Session(folder, keep_state=style == "placeholders")
    feeds = whole = model.feeds({"batch": 1, "seq": 3, "past": 0})
    for token in range(4):
        logits, *state = session.run(["logits"] if style == "not asked for" else None, feeds)
        expected, *present = original.run(None, whole)
        assert_close([logits], [expected])
        feeds = {"input_ids": np.array([[token]])}
        whole = feeds | dict(zip(session.state, present))
        if style == "placeholders":
            assert [(type(each), each.shape) for each in state] == [(onnxshard.KeptState, x.shape) for x in present]
            feeds |= dict(zip(session.state, state))
    assert_close(session.run(["present.0.key"], feeds), original.run(["present.0.key"], whole))


def test_state_reaches_a_stage_that_reads_it_and_does_not_make_it(decoder, tmp_path):
    model, folder, original = decoder
    onnxshard.partition(folder.parent / "model.onnx", tmp_path / "ranks", 2, strategy="pipeline", whole_io=True)
    session, feeds = onnxshard.Session(tmp_path / "ranks"), model.feeds({"batch": 1, "seq": 1, "past": 0})
    session.run(["logits"], feeds | {"input_ids": [[1, 2]]})
    expected = original.run(["logits"], feeds | {"input_ids": [[1, 2, 3]]})[0][:, 2:]
    assert_close(session.run(["logits"], {"input_ids": [[3]]}), [expected])


def test_only_the_latest_kept_state_can_be_fed(decoder):
    model, folder, _ = decoder
    session, feeds = onnxshard.Session(folder, keep_state=True), model.feeds({"batch": 1, "seq": 1, "past": 0})
    stale, latest = session.run(None, feeds), session.run(None, feeds)
    for wrong in stale[1], latest[2]:
        with pytest.raises(ValueError, match="not the state that the last call kept"):
            session.run(None, feeds | {"past_key_values.0.key": wrong})
    with pytest.raises(TypeError, match="stayed in the ranks"):
        np.asarray(latest[1])


def test_failures_raise_and_the_session_goes_on(decoder, tmp_path):
    model, folder, original = decoder
    session, feeds = onnxshard.Session(folder), model.feeds({"batch": 1, "seq": 2, "past": 0})
    for names, given, kind, message in [
        (None, {"input_ids": feeds["input_ids"]}, onnxshard.Error, "'past_key_values.0.key' is missing"),
        (None, feeds | {"input_ids": np.array([[1, 5000]])}, onnxshard.Error, r"rank \d: .*Gather"),
        (None, feeds | {"input_ids": np.ones((1, 2))}, onnxshard.Error, "is double, but must be int64"),
        (None, feeds | {"ids": 1}, ValueError, "no input 'ids'"),
        (["logit"], feeds, ValueError, "no output 'logit'"),
    ]:
        with pytest.raises(kind, match=message):
            session.run(names, given)
    assert_close(session.run(None, feeds), original.run(None, feeds))
    with pytest.raises(onnxshard.Error, match="manifest.json"):
        onnxshard.Session(tmp_path)


def test_every_kind_of_value_passes_through(tmp_path):
    def typed(code, *values):
        return np.array(values, helper.tensor_dtype_to_np_dtype(code))

    tensors = {
        "words": np.array([["ä", ""], ["b c", "d"]], object),
        "scalar": np.array(True),
        "brain": typed(TensorProto.BFLOAT16, 1.5, -2),
        "nibbles": typed(TensorProto.INT4, -8, 7, 1),
    }
    model = Model()
    for name, array in tensors.items():
        model.input(*array.shape, dtype=array.dtype, name=name)
        model.output(model.op("Transpose" if name == "nibbles" else "Identity", name))
    model.inputs.append(helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, None))
    model.output(model.op("Identity", "list"))
    model.output(model.op("ZipMap", np.float32([[0.5, 2]]), domain="ai.onnx.ml", classlabels_strings=["a", "b"]))
    onnxshard.partition(model.proto(), tmp_path / "ranks", 2)
    sequence = [np.float32([1, 2]), np.float32([3])]
    *arrays, items, maps = onnxshard.Session(tmp_path / "ranks").run(None, tensors | {"list": sequence})
    for got, wanted in zip([*arrays, *items], [*tensors.values(), *sequence], strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
    assert maps == [{"a": 0.5, "b": 2}]


def test_options_are_keywords(tmp_path, monkeypatch):
    proto = architectures.mlp(32).proto()
    options = {"mesh": {"dp": 2, "tp": 2}, "strategy": {"dp": "data", "tp": "tensor"}, "dim": {"batch": 64}}
    plan = onnxshard.plan(proto, **options, split_io=True, whole_io=False, save=tmp_path / "saved plan")
    assert [(axis["name"], axis["strategy"]) for axis in plan["mesh"]] == [("dp", "data"), ("tp", "tensor")]
    monkeypatch.chdir(tmp_path)
    onnx.save(proto, "-m.onnx")
    assert onnxshard.plan("-m.onnx", plan="saved plan")["layouts"] == plan["layouts"]
    with pytest.raises(ValueError, match=r"^unknown option --memory-limt; did you mean --memory-limit\?$"):
        onnxshard.plan(proto, 2, memory_limt="1GiB")
    with pytest.raises(onnxshard.Error, match="absent.onnx"):
        onnxshard.plan("absent.onnx", 2)


def test_a_model_too_large_for_one_message_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(onnxshard._planning, "_MOST_INLINE_BYTES", 0)
    model = architectures.mlp(32)
    proto, feeds = model.proto(), model.feeds({"batch": 3})
    onnxshard.partition(proto, tmp_path / "ranks", 2, strategy="tensor")
    assert proto.graph.initializer == model.proto().graph.initializer
    assert_close(onnxshard.Session(tmp_path / "ranks").run(None, feeds), reference(proto).run(None, feeds))


def under_mpirun(folder, body):
    start = """
        import sys, numpy as np, onnxruntime, onnxshard
        session, original = onnxshard.Session("ranks", timeout=20), onnxruntime.InferenceSession("model.onnx")
        feeds = {"input_ids": np.array([[1, 2]])} | {name: np.zeros((1, 4, 0, 32), "f") for name in session.state}
    """
    line = [*command_line(processes=2)[:-1], sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(body)]
    module_path = os.pathsep.join(str(ROOT / name) for name in ("python", "tests", "models"))
    environment = os.environ | {"PYTHONPATH": module_path, "MALLOC_PERTURB_": "85"}  # overwrites freed memory
    return subprocess.run(line, cwd=folder.parent, env=environment, capture_output=True, text=True, timeout=60)


def test_under_mpirun_every_process_gets_the_outputs_and_the_errors(decoder):
    body = """
        second = onnxshard.Session("ranks")
        second.run(["logits"], feeds)
        for wrong in {}, feeds | {"extra": 1}:
            try:
                session.run(None, wrong if session.leads else None)
                sys.exit("no error")
            except (onnxshard.Error, ValueError):
                pass
        np.testing.assert_allclose(session.run(None, feeds)[2], original.run(None, feeds)[2], atol=1e-4)
        (logits,) = second.run(["logits"], {"input_ids": [[3]]})
        expected = original.run(None, feeds | {"input_ids": [[1, 2, 3]]})[0][:, 2:]
        np.testing.assert_allclose(logits, expected, atol=1e-3)
        for _ in range(2):  # the state that was not asked for is fed from the last call's outputs
            second.run(["logits", "present.0.key"], {"input_ids": [[3]]})
        sys.stdout.write(f"{session.leads}\\n")
    """
    done = under_mpirun(decoder[1], body)
    assert (done.returncode, sorted(done.stdout.split()), done.stderr) == (0, ["False", "True"], "")


def test_under_mpirun_a_failed_rank_raises_everywhere_and_the_state_stands(decoder):
    body = """
        session.run(["logits"], feeds)
        for attempt in [
            lambda: session.run(["logits"], {"input_ids": [[5000]]}),
            lambda: onnxshard.Session("ranks" if session.leads else "absent"),
            lambda: onnxshard.Session("absent"),
        ]:
            try:
                attempt()
            except onnxshard.Error as error:
                sys.stdout.write(f"{error}\\n")
        expected = original.run(None, feeds | {"input_ids": [[1, 2, 3]]})[0][:, 2:]
        np.testing.assert_allclose(session.run(["logits"], {"input_ids": [[3]]})[0], expected, atol=1e-3)
    """
    done = under_mpirun(decoder[1], body)
    assert (done.returncode, done.stderr) == (0, "")
    assert [done.stdout.count(each) for each in ("running Gather", "rank 1: ", "absent/manifest")] == [2, 2, 4]


def test_under_mpirun_other_inputs_end_the_job(decoder):
    done = under_mpirun(decoder[1], "session.run(None, feeds | {'input_ids': [[session.leads]]})")
    assert done.returncode and "rank 1 was given other inputs than rank 0" in done.stderr


def test_interrupted_call_leaves_state_unchanged(decoder, monkeypatch):
    model, folder, original = decoder
    session, feeds = onnxshard.Session(folder), model.feeds({"batch": 1, "seq": 1, "past": 0})
    session.run(None, feeds | {"input_ids": [[1]]})
    run = session._library.osh_session_run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session._library, "osh_session_run", interrupted)
        session.run(None, {"input_ids": [[2]]})
    assert_close(session.run(None, {"input_ids": [[3]]})[1:], original.run(None, feeds | {"input_ids": [[1, 3]]})[1:])


def test_the_example_generates_what_the_original_does(decoder):
    model, folder, original = decoder
    tokens, feeds = [5, 17, 230], model.feeds({"batch": 1, "seq": 1, "past": 0})
    for _ in range(6):
        tokens.append(original.run(["logits"], feeds | {"input_ids": [tokens]})[0][0, -1].argmax())
    line = [sys.executable, ROOT / "examples" / "generate.py", folder, "5 17 230", "--tokens", "6"]
    printed = subprocess.check_output(line, env=os.environ | {"PYTHONPATH": str(ROOT / "python")})
    assert list(map(int, printed.split())) == tokens
