"""Splits and collectives inside If, Loop and Scan."""

import numpy as np
import onnx
import pytest
from harness import Case, Model, onnxshard
from onnx import helper

SIZES = ({"a": 7, "b": 3}, {"a": 1, "b": 2}, {"a": 2, "b": 1})


def mlp(m, x, width=6):
    hidden = m.op("Tanh", m.op("Add", m.op("MatMul", x, m.weight(width, 8)), m.weight(8)))
    return m.op("Add", m.op("MatMul", hidden, m.weight(8, width)), m.weight(width))


def branches(m, condition, then, otherwise, outputs=1):
    """`then` and `otherwise` each take a body and return its outputs."""
    bodies = [m.body(), m.body()]
    for body, build in zip(bodies, (then, otherwise), strict=True):
        body.output(build(body))
    return m.op("If", condition, then_branch=bodies[0], else_branch=bodies[1], outputs=outputs)


def loop(m, trips, condition, starts, build):
    """`build` takes the body, the trip's number and the carried values, and returns the condition and the outputs."""
    body = m.body()
    trip, going = body.input(dtype=np.int64), body.input(dtype=bool)
    carried = [body.fresh("carried") for _ in starts]
    body.inputs += map(helper.make_empty_tensor_value_info, carried)
    again, *results = build(body, trip, *carried)
    body.output(again or body.op("Identity", going), results)
    return m.op("Loop", trips, condition, *starts, body=body, outputs=len(results))


def scan(m, starts, scanned, build, **attributes):
    body = m.body()
    names = [body.fresh("step") for _ in (*starts, *scanned)]
    body.inputs += map(helper.make_empty_tensor_value_info, names)
    results = build(body, *names)
    body.output(results)
    return m.op("Scan", *starts, *scanned, body=body, num_scan_inputs=len(scanned), outputs=len(results), **attributes)


def size_of(m, x, dim, less=0):
    return m.op("Sub", m.op("Gather", m.op("Shape", x), np.int64(dim)), np.int64(less))


def is_large(m, x):
    return m.op("Greater", size_of(m, x, 0), np.int64(1))


def conditionals(m):
    x = m.op("Relu", m.input("a", 6))
    shared = m.weight(6, 6)
    m.output(branches(m, is_large(m, x), lambda b: mlp(b, x), lambda b: b.op("MatMul", x, shared)))
    m.output(m.op("MatMul", x, shared))
    from_data = m.op("Greater", m.op("ReduceSum", m.input("a", "b"), keepdims=0), 0.0)
    unlike = branches(
        m,
        from_data,
        lambda b: [b.op("Concat", x, x, axis=0), b.op("Identity", x), b.op("ReduceMax", x, [0], keepdims=0)],
        lambda b: [b.op("Softmax", x, axis=0), b.op("Identity", shared), b.op("Neg", x)],
        outputs=3,
    )
    m.output(*(m.op("Exp", each) for each in unlike))
    m.output(m.op("Abs", branches(m, np.bool_(True), lambda b: b.op("MatMul", x, shared), lambda b: b.op("Neg", x))))
    return {"MatMul", "Softmax", "Concat", "Exp"}


def loops(m):
    x, y = m.input("a", 6), m.input("b", 6)
    trips = size_of(m, y, 0, less=1)  # 2, 1 and 0

    def recur(b, _, h):
        return None, b.op("Add", mlp(b, h), x)

    def grow(b, _, h):
        return None, b.op("Concat", h, b.op("Softmax", h, axis=0), axis=0)

    def halve(b, _, h):
        half = b.op("Mul", h, 0.5)
        return b.op("Greater", b.op("ReduceMax", half, keepdims=0), 0.1), half, b.op("ReduceMean", half, [0])

    def swap(b, trip, first, second):
        return None, b.op("Identity", second), b.op("Add", b.op("Sin", first), b.op("Cast", trip, to=1))

    def flatten(b, _, h):
        return None, b.op("Unsqueeze", b.op("Cos", h), [0])

    def transpose(b, _, h):
        return None, b.op("Transpose", b.op("Erf", h))

    m.output(loop(m, trips, None, [x], recur), m.op("Neg", loop(m, trips, None, [x], grow)))
    m.output(loop(m, None, np.bool_(True), [m.op("Abs", x)], halve), loop(m, trips, None, [x, m.op("Exp", x)], swap))
    m.output(loop(m, trips, None, [x], flatten), m.op("Abs", loop(m, trips, None, [x], transpose)))
    m.output(loop(m, trips, None, [m.weight(5, 6)], lambda b, _, h: (None, mlp(b, h))))
    return {"MatMul", "Softmax", "ReduceMax", "Sin", "Erf"}


def stacking_loops(m):
    """What a loop of no trips stacks has a shape that ONNX Runtime makes up."""
    x, y, fixed = m.input("a", 6), m.input("b", 6), m.input(5, 6)
    for source in (x, fixed):
        stacked = loop(m, size_of(m, y, 0, less=1), None, [], lambda b, _, h=source: (None, b.op("Tanh", h)))
        m.output(stacked, m.op("Shape", stacked), m.op("Neg", stacked))
    return {"Tanh"}


def scans(m):
    steps, start = m.input("b", "a", 6), m.input("a", 6)

    def recur(b, h, step):
        h = mlp(b, b.op("Add", h, step))
        return [h, b.op("Softmax", h, axis=0)]

    def multiply(b, first, second):
        return [b.op("Mul", first, second), b.op("ReduceSum", first, keepdims=0)]

    m.output(scan(m, [start], [steps], recur))
    m.output(scan(m, [start], [steps], recur, scan_input_directions=[1], scan_output_axes=[-1]))
    m.output(scan(m, [], [steps, m.input("a", "b", 6)], multiply, scan_input_axes=[0, 1], scan_output_axes=[1, 0]))
    return {"MatMul", "Softmax", "Mul"}


def nests(m):
    x, y = m.op("Tanh", m.input("a", 6)), m.input("b", 6)

    def inner(b, h):
        return loop(b, size_of(b, y, 0, less=1), None, [h], lambda c, _, g: (None, c.op("Add", mlp(c, g), x)))

    def outer(b, trip, h):
        first = b.op("Equal", trip, np.int64(0))
        return None, branches(b, first, lambda c: inner(c, h), lambda c: c.op("LogSoftmax", c.op("Mul", h, x), axis=0))

    m.output(loop(m, np.int64(3), None, [x], outer))
    m.output(branches(m, is_large(m, x), lambda b: inner(b, x), lambda b: b.op("Neg", x)))
    return {"MatMul", "LogSoftmax"}


def sequences(m):
    x, y = m.op("Tanh", m.input("a", 6)), m.input("b", 6)

    def append(b, _, items, h):
        h = mlp(b, h)
        return None, b.op("SequenceInsert", items, h), h

    items, last = loop(m, size_of(m, y, 0), None, [m.op("SequenceConstruct", y), x], append)
    m.output(items, last, m.op("Exp", m.op("ConcatFromSequence", items, axis=0)))
    m.output(m.op("Sin", m.op("SequenceAt", m.op("SequenceConstruct", x, y), np.int64(-1))))
    each = m.body()
    each.output(each.op("Add", each.input(None, 6), each.op("ReduceSum", x, [0])), dtype=np.float32)
    m.output(m.op("SequenceMap", items, body=each))
    return {"MatMul", "Tanh", "Sin"}


FAMILIES = [conditionals, loops, stacking_loops, scans, nests, sequences]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_strategy(tmp_path, family):
    model = Model()
    expected = family(model)
    case = Case(tmp_path, model, *SIZES)
    assert {op for op, _ in case.check_every_strategy("-n", 3)} >= expected
    assert all(axis["split"] for axis in case.check("--mesh", "2x2", "--strategy", "random")["mesh"])


def test_a_loop_carries_its_batch_split(tmp_path):
    m = Model()
    m.output(loop(m, np.int64(3), None, [m.input("a", 6)], lambda b, _, h: (None, mlp(b, h))))
    plan = Case(tmp_path, m, *SIZES).check("-n", 2, "--strategy", "data", "--dim", "a=64")
    assert plan.collectives == {"AllGather": 1}
    assert plan.largest_share("work") == pytest.approx(0.5, abs=0.01)
    assert "AllGather" in [node.op_type for node in onnx.load(tmp_path / "ranks" / "rank0.onnx").graph.node]


def test_a_scan_splits_the_weights_in_its_body(tmp_path):
    m = Model()
    m.output(scan(m, [m.input("a", 6)], [m.input("b", "a", 6)], lambda b, h, step: [mlp(b, b.op("Add", h, step))]))
    plan = Case(tmp_path, m, *SIZES).check("-n", 2, "--strategy", "tensor")
    assert plan.collectives == {"AllReduce": 1}
    assert plan.largest_share("weights") < 0.6


def test_state_stays_split_through_an_if(tmp_path):
    """A merged decoder: one branch starts the cache, and the other extends it."""
    m = Model()
    x, past = m.input("b", 6), m.input("a", 8, name="past_key_values.0.key")
    keys, out = m.weight(6, 8), m.weight(8, 6)

    def step(b, *earlier):
        cache = b.op("Concat", *earlier, b.op("MatMul", x, keys), axis=0)
        return [b.op("MatMul", b.op("Tanh", cache), out), cache]

    m.output(branches(m, is_large(m, past), lambda b: step(b, past), step, outputs=["y", "present.0.key"]))
    plan = Case(tmp_path, m, *SIZES, {"a": 0, "b": 2}).check("-n", 2, "--strategy", "tensor")
    assert plan.collectives == {"AllReduce": 2}
    assert plan.largest_share("state") == pytest.approx(0.5)


def test_a_loop_whose_start_has_an_unknown_rank(tmp_path):
    m = Model()
    start = m.op("Squeeze", m.input("a", "b", 6))
    body = m.body()
    _, going, carried = body.input(dtype=np.int64), body.input(dtype=bool), body.input(None, 6)
    body.output(body.op("Identity", going), body.op("MatMul", carried, body.weight(6, 6)))
    m.output(m.op("Loop", np.int64(2), None, start, body=body))
    assert ("MatMul", "columns") in Case(tmp_path, m, {"a": 1, "b": 5}).check_every_strategy("-n", 2)


def test_the_ranks_share_what_a_sequence_map_draws(tmp_path):
    m = Model()
    x, each = m.input(6, 40, name="x"), m.body()
    item, other, scale = each.input(None, 40), each.input(None, 40), each.input()
    noise = each.op("Mul", each.op("RandomUniformLike", item), scale)
    each.output(each.op("Add", item, noise), each.op("Sub", other, noise), dtype=np.float32)
    items = m.op("SplitToSequence", x, [1, 5])
    maps = m.op("SequenceMap", items, items, 2.0, body=each, outputs=2)
    above, below = (m.op("Reshape", m.op("ConcatFromSequence", one, axis=0), [6, 40]) for one in maps)
    m.output(m.op("Sub", above, x), m.op("Sub", x, below, outputs=["joined"]))
    case = Case(tmp_path, m)
    options = ("-n", 3, "--strategy", "propagate", "--pin", "joined=_,x", "--check-ir")
    assert case.plan(*options[:-1]).split_ops["Sub"]
    onnxshard("partition", case.path, "-o", case.ranks, *options)
    onnxshard("run", case.ranks, *case.input_options, "-o", tmp_path / "outputs")
    first, joined = (
        onnx.numpy_helper.to_array(onnx.load_tensor(tmp_path / "outputs" / f"output_{i}.pb")) for i in range(2)
    )
    np.testing.assert_allclose(first, joined, atol=1e-5)
    assert 0.7 < first.mean() < 1.3
    assert first.std() > 0.4
