"""The memory that a plan counts for a rank, and what `run` really takes."""

import numpy as np
import pytest
from harness import SANITIZED, Case, Model, onnxshard, peak_memory
from onnx import TensorProto, helper

MIB = 1 << 20


def convolutions(channels, side, layers):
    m = Model()
    x = m.input(2, 1, side, side)
    for inputs in [1] + [channels] * layers:
        x = m.op("Conv", x, m.weight(channels, inputs, 3, 3), pads=[1] * 4)
    return m.output(m.op("GlobalAveragePool", x))


def attention():
    m = Model(23)
    x = m.input(2, 1024, 64)
    return m.output(m.op("Attention", x, x, x, q_num_heads=8, kv_num_heads=8), dtype=np.float32)


def sequence():
    m = Model()
    x = m.input(2, 1 << 19)
    members = m.op("SequenceConstruct", *(m.op("Add", x, float(i)) for i in range(6)))
    return m.output(m.op("ReduceSum", m.op("ConcatFromSequence", members, axis=0), [1]))


def half_precision():
    m = Model()
    x = m.input(2, 1024, dtype=np.float16)
    for _ in range(8):
        x = m.op("Tanh", m.op("MatMul", x, m.weight(1024, 1024, dtype=np.float16)))
    return m.output(x)


def large_output():
    m = Model()
    return m.output(m.op("Add", m.input(2, 4096, 1), m.weight(2048)))


MODELS = {
    "images": lambda: convolutions(16, 512, 3),
    "kernels": lambda: convolutions(256, 2, 24),
    **{each.__name__: each for each in (attention, sequence, half_precision, large_output)},
}


@pytest.mark.skipif(SANITIZED, reason="ASan has an allocator of its own")
@pytest.mark.parametrize("name", MODELS)
def test_run_stays_near_the_predicted_memory(tmp_path, name):
    def predicted_and_used(folder, model):
        case, options = Case(tmp_path / folder, model), ("-n", 2, "--strategy", "data")
        onnxshard("partition", case.path, "-o", case.ranks, *options)
        used = peak_memory("run", case.ranks, "-i", case.input_sets[0], "-o", tmp_path / "outputs", "--repeat", 2)
        return sum(rank["resident"] for rank in case.plan(*options)["ranks"]), used

    predicted, used = predicted_and_used("model", MODELS[name]())
    idle = predicted_and_used("idle", convolutions(1, 1, 0))[1]
    assert used - idle < 1.2 * predicted < 1.8 * (used - idle)


def peak(tmp_path, model):
    return Case(tmp_path, model).plan("-n", 1)["unsplit"]["peak_activations"]


def test_a_limit_counts_the_scores_of_attention(tmp_path):
    case = Case(tmp_path, attention())
    assert case.plan("-n", 1)["unsplit"]["peak_activations"] == (64 + 1) * MIB
    assert "nothing fits" in onnxshard("plan", case.path, "-n", 2, "--memory-limit", "30MiB", status=1).stderr
    assert case.check("-n", 4, "--memory-limit", "30MiB").largest_share("peak_activations") < 0.3


def test_a_sequence_takes_the_room_of_its_members(tmp_path):
    assert peak(tmp_path, sequence()) == (1 + 6 + 6) * 4 * MIB


def test_a_sequence_that_a_loop_grows(tmp_path):
    m = Model()
    x, body = m.input(MIB // 4), m.body()
    body.input(dtype=np.int64)
    goes_on = body.op("Identity", body.input(dtype=bool))
    body.inputs.append(helper.make_tensor_sequence_value_info("members", TensorProto.FLOAT, None))
    body.output(goes_on, body.op("SequenceInsert", "members", body.op("Neg", x)))
    members = m.op("Loop", np.int64(20), np.array(True), m.op("SequenceEmpty"), body=body)
    assert 21 * MIB <= peak(tmp_path, m.output(m.op("SequenceLength", members))) <= 24 * MIB


def test_a_size_that_depends_on_data_counts_as_its_bound(tmp_path):
    m = Model()
    m.output(m.op("ReduceSum", m.op("NonZero", m.input(512, 512))))
    assert peak(tmp_path, m) == MIB + 2 * 4 * MIB  # the positions are listed, and then transposed


def test_a_size_that_nothing_bounds_is_named(tmp_path):
    m = Model()
    count = m.input(dtype=np.int64)
    m.output(m.op("ReduceSum", m.op("Range", np.int64(0), count, np.int64(1), outputs=["steps"])))
    case = Case(tmp_path, m)
    assert case.plan("-n", 2)["uncounted"] == ["steps"]
    assert "nothing tells the size of 'steps'" in onnxshard("plan", case.path, "-n", 2, "--memory-limit", "1G").stdout


def carrying(step, trips):
    """A loop that starts from one element. `step` has the body, what it carries, and an input of 1 MiB."""
    m = Model()
    x, body = m.input(512, 512), m.body()
    body.input(dtype=np.int64)
    body.output(body.op("Identity", body.input(dtype=bool)))
    body.output(step(body, body.input(None, None), x))
    return m.output(m.op("Loop", np.int64(trips), np.array(True), m.input(1, 1), body=body, outputs=["carried"]))


def test_a_carried_tensor_that_grows_only_once(tmp_path):
    model = carrying(lambda body, carried, x: body.op("Add", x, body.op("ReduceSum", carried)), 500)
    plan = Case(tmp_path, model).plan("-n", 1)
    assert 3 * MIB <= plan["unsplit"]["peak_activations"] < 4 * MIB and not plan["uncounted"]


def test_a_carried_tensor_that_doubles_is_named(tmp_path):
    model = carrying(lambda body, carried, _: body.op("Concat", carried, carried, axis=0), 20)
    assert Case(tmp_path, model).plan("-n", 1)["uncounted"] == ["carried"]


@pytest.mark.parametrize(("other", "uncounted"), [((1, 9), []), ((300, 1), ["either"])])
def test_branches_bound_a_size_only_if_one_is_larger_throughout(tmp_path, other, uncounted):
    m = Model()
    row, first, second = m.input(1, 400), m.body(), m.body()
    first.output(first.op("Neg", row))
    second.output(second.op("Neg", m.input(*other)))
    either = m.op("If", m.input(dtype=bool), then_branch=first, else_branch=second, outputs=["either"])
    assert Case(tmp_path, m.output(either)).plan("-n", 1)["uncounted"] == uncounted
