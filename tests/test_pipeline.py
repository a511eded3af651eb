"""Pipelines: stages, micro-batches, and other strategies along further axes."""

import json
import re

import numpy as np
import onnx
import pytest
from architectures import mlp
from harness import Case, Model, onnxshard

SIZES = ({"batch": 11}, {"batch": 1}, {"batch": 3})


def layers(m, x, count, width=16):
    for _ in range(count):
        wide = m.op("Tanh", m.op("Add", m.op("MatMul", x, m.weight(width, 4 * width)), m.weight(4 * width)))
        x = m.op("Add", x, m.op("MatMul", wide, m.weight(4 * width, width)))
    return x


def chain():
    m = Model()
    first = layers(m, m.input("batch", 16), 1)
    return m.output(first, m.op("Add", layers(m, first, 5), first))


def test_stages_are_even_and_cut_where_little_crosses(tmp_path):
    m = Model()
    case = Case(tmp_path, m.output(layers(m, m.input("batch", 16), 6)), *SIZES)
    plan = case.check("-n", 3, "--strategy", "pipeline", "--micro-batches", 12)
    assert plan.collectives == {"Recv": 2}
    assert [rank["weights"] * 3 for rank in plan["ranks"]] == [plan["unsplit"]["weights"]] * 3
    assert plan["micro_batches"] == 12
    assert {each["bytes"] for each in plan["collectives"]} == {12 * 16 * 4}
    graphs = [onnx.load(case.ranks / f"rank{rank}.onnx").graph for rank in range(3)]
    assert [len(graph.output) for graph in graphs] == [1, 1, 2]


@pytest.mark.parametrize("pieces", [1, 2, 5])
@pytest.mark.parametrize(
    "strategy", ["x=pipeline,y=tensor", "x=data,y=pipeline", "x=pipeline,y=random", "x=random,y=pipeline"]
)
def test_combines_with_other_strategies(tmp_path, strategy, pieces):
    plan = Case(tmp_path, chain(), *SIZES).check("--mesh", "2x3", "--strategy", strategy, "--micro-batches", pieces)
    assert plan.collectives["Recv"] and all(axis["split"] for axis in plan["mesh"])
    assert plan.largest_share("work") < 0.4 and plan["micro_batches"] == pieces


def test_the_number_of_pieces_is_the_fastest(tmp_path):
    m = Model()
    case = Case(tmp_path, m.output(layers(m, m.input("batch", 256), 4, 256)), *SIZES)
    counts = []
    for batch in 4, 64, 2048:  # each piece reads the weights anew
        options = "-n", 2, "--strategy", "pipeline", "--dim", f"batch={batch}"
        plan = case.check(*options)
        counts.append(plan["micro_batches"])
        assert all(plan["speedup"] > 0.99 * case.plan(*options, "--micro-batches", n)["speedup"] for n in (1, 2, 4, 8))
    assert counts[0] == 1 < counts[1] < counts[2] == 8


def light_then_heavy():
    """Half of the arithmetic is in the first half of the nodes, and nearly all weights are in the second."""
    m = Model()
    x = m.input("batch", 64, 32)
    for _ in range(8):
        x = m.op("MatMul", x, m.weight(32, 32))
    x = m.op("MatMul", m.op("Flatten", x), m.weight(2048, 64))
    for _ in range(3):
        x = m.op("MatMul", m.op("MatMul", x, m.weight(64, 1024)), m.weight(1024, 64))
    return m.output(x)


def test_stages_take_equal_time_unless_a_limit_needs_equal_memory(tmp_path):
    case = Case(tmp_path, light_then_heavy(), *SIZES)
    options = "-n", 2, "--strategy", "pipeline", "--dim", "batch=64", "--micro-batches", 8
    free = case.check(*options)
    first, second = (rank["seconds"] for rank in free["ranks"])
    assert 0.7 < first / second < 1.4 and free.largest_share("weights") > 0.7
    limit = int(0.9 * max(rank["weights"] + rank["peak_activations"] for rank in free["ranks"]))
    tight = case.check(*options, "--memory-limit", limit)
    assert all(rank["weights"] + rank["peak_activations"] <= limit for rank in tight["ranks"])


@pytest.mark.parametrize("inside", ["scratch", "body"])
def test_a_stage_that_needs_room_inside_a_node_gets_fewer_weights(tmp_path, inside):
    m = Model(23)
    x = m.input(1, 256, 128)
    if inside == "scratch":
        x = m.op("Attention", x, x, x, q_num_heads=8, kv_num_heads=8)
    else:
        wide, plain = m.body(), m.body()
        wide.output(wide.op("ReduceMax", wide.op("Tile", x, [16, 1, 1]), [0]))
        x = m.op("If", m.input(dtype=bool), then_branch=wide, else_branch=plain.output(plain.op("Neg", x)))
    for _ in range(48):
        x = m.op("MatMul", x, m.weight(128, 128))
    plan = Case(tmp_path, m.output(x)).plan("-n", 2, "--strategy", "pipeline", "--memory-limit", "3MiB")
    assert all(rank["weights"] + rank["peak_activations"] <= 3 << 20 for rank in plan["ranks"])


def test_pieces_pass_a_reshape_after_a_broadcast(tmp_path):
    m = Model()
    x = m.input("batch", "seq", 16)
    hidden = layers(m, m.op("Add", x, m.input("other", 16)), 2)
    target = m.op("Concat", [-1], m.op("Shape", x, start=1), axis=0)
    m.output(m.op("Reshape", hidden, target))
    sizes = [{"batch": 5, "seq": seq, "other": other} for seq, other in ((3, 3), (3, 1), (1, 4), (1, 1))]
    plan = Case(tmp_path, m, *sizes).check("-n", 2, "--strategy", "pipeline", "--micro-batches", 3)
    assert plan["micro_batches"] == 3


def test_samples_that_depend_on_each_other_run_in_one_piece(tmp_path):
    m = Model()
    x = layers(m, m.input("batch", 16), 2)
    m.output(layers(m, m.op("Sub", x, m.op("ReduceMean", x, [0])), 2))
    plan = Case(tmp_path, m, *SIZES).check("-n", 2, "--strategy", "pipeline", "--micro-batches", 4)
    assert plan["micro_batches"] == 1 and plan.largest_share("weights") < 0.6
    assert "needs the whole batch at once" in plan["why_one_piece"]


def test_a_sample_keeps_its_position_in_the_batch(tmp_path):
    m = Model()
    x = m.input("batch", 16)
    positions = m.op("Range", np.int64(0), m.op("Gather", m.op("Shape", x), np.int64(0)), np.int64(1))
    m.output(m.op("Add", layers(m, x, 2), m.op("Unsqueeze", m.op("Cast", positions, to=1), [1])))
    assert (
        Case(tmp_path, m, *SIZES).check("-n", 2, "--strategy", "pipeline", "--micro-batches", 8)["micro_batches"] == 8
    )


def test_a_size_that_depends_on_data_reaches_later_stages(tmp_path):
    m = Model()
    x = layers(m, m.input("batch", 16), 1)
    count = m.op("Size", m.op("NonZero", m.op("Greater", x, 0.0)))
    m.output(m.op("Add", layers(m, x, 5), m.op("Cast", count, to=1)))
    assert Case(tmp_path, m, *SIZES).check("-n", 3, "--strategy", "pipeline").largest_share("weights") < 0.4


def test_state_stays_on_its_stage(tmp_path):
    m = Model()
    x = m.input("batch", 16)
    for layer in range(4):
        past = m.input("past", 16, name=f"past.{layer}")
        present = m.op("Concat", past, layers(m, x, 1), axis=0, outputs=[f"present.{layer}"])
        x = m.op("Add", x, m.op("ReduceSum", present, [0]))
        m.output(present)
    case = Case(tmp_path, m.output(x), {"batch": 2, "past": 0}, {"batch": 1, "past": 5})
    assert case.check("-n", 2, "--strategy", "pipeline").largest_share("state") == 0.5
    inputs = json.loads((case.ranks / "manifest.json").read_text())["inputs"]
    assert [[step["coord"] for step in each["layout"]] for each in inputs] == [[], [0], [0], [1], [1]]


def cached(folder):
    """Each sample has a cache of its own, which a data-parallel axis can split only with the batch in one piece."""
    m = Model()
    x = m.input("batch", 1, 64)
    for layer in range(8):
        past = m.input("batch", "past", 64, name=f"past.{layer}")
        present = m.op("Concat", past, layers(m, x, 1, 64), axis=1, outputs=[f"present.{layer}"])
        x = m.op("Add", x, m.op("ReduceSum", present, [1]))
        m.output(present)
    return Case(folder, m.output(x), {"batch": 5, "past": 3})


DATA_THEN_STAGES = "--mesh", "dp=2,pp=4", "--strategy", "dp=data,pp=pipeline", "--dim", "batch=4096"


def test_a_limit_that_only_one_piece_meets(tmp_path):
    case, options = cached(tmp_path), (*DATA_THEN_STAGES, "--dim", "past=8")
    ranks = case.plan(*options, "--micro-batches", 1)["ranks"]
    limit = max(rank["weights"] + rank["state"] + rank["peak_activations"] for rank in ranks)
    assert case.check(*options, "--memory-limit", limit)["micro_batches"] == 1


def test_a_saved_plan_takes_a_request_for_more_pieces(tmp_path):
    case, saved = cached(tmp_path), tmp_path / "plan.json"
    case.plan(*DATA_THEN_STAGES, "--micro-batches", 1, "--save", saved)
    assert case.check("--plan", saved, "--micro-batches", 3).largest_share("state") < 0.2


def test_more_stages_than_nodes(tmp_path):
    m = Model()
    case = Case(tmp_path, m.output(m.op("Relu", m.op("Neg", m.input(1, 4))), m.weight(3)))
    assert case.check("-n", 5, "--strategy", "pipeline").collectives["Recv"]


def test_only_one_axis_is_a_pipeline(tmp_path):
    done = onnxshard("plan", Case(tmp_path, chain(), *SIZES).path, "--mesh", "2x2", "--strategy", "pipeline", status=1)
    assert "only one mesh axis" in done.stderr


def test_the_explanation_of_a_weight_names_its_stage(tmp_path):
    options = "--mesh", "pp=2,tp=2", "--strategy", "pp=pipeline,tp=tensor", "--explain", "1.down.weight"
    text = Case(tmp_path, mlp(32).proto()).plan(*options)["explanation"]
    assert "is held along tp" in text and text.count("'1.down.weight' is on stage 1 of pp") == 1


def test_the_explanation_prices_the_other_stages(tmp_path):
    options = "-n", 2, "--strategy", "pipeline", "--dim", "batch=512", "--explain", "0.down.weight"
    text = Case(tmp_path, mlp(64).proto()).plan(*options)["explanation"]
    assert re.search(r"chosen +on stage 0: .*\n +\+[\d.]+ .s +on stage 1: ", text)
