"""Each rank's part of a float16 sum is far larger than the whole, whose terms cancel."""

import numpy as np
import onnx
import pytest
from harness import Case, Model, onnxshard, pairs
from trainer import run

HALF = np.float16
TERMS = 32
OVERFLOWS, ROUNDS = 30000, 1000


def terms(m, size, *shape, axis=-1):
    """The first half along the axis is about `size`, and the second about its negative."""

    def values(rng, shape):
        signs = np.where(np.indices(shape)[axis] < shape[axis] // 2, 1, -1)
        return signs * size + np.spacing(HALF(size)) * rng.integers(0, 8, shape)

    return m.input(*shape, dtype=HALF, values=values)


def ones(m, *shape):
    return m.constant(np.ones(shape, HALF))


def products(m, size):
    x, image, bias = terms(m, size, 1, TERMS), terms(m, size, 1, TERMS, 1, 1, axis=1), m.weight(1, dtype=HALF)
    m.output(m.op("MatMul", x, ones(m, TERMS, 1)), m.op("Gemm", x, ones(m, 1, TERMS), bias, transB=1, alpha=2.0))
    m.output(m.op("Einsum", x, ones(m, TERMS), equation="ak,k->a"))
    m.output(m.op("Conv", image, ones(m, 1, TERMS, 1, 1), bias), m.op("ConvTranspose", image, ones(m, TERMS, 1, 1, 1)))
    codes = np.full((1, 2, 8), 0x99, np.uint8)
    sizes = {"K": TERMS, "N": 1, "bits": 4, "block_size": 16}
    m.output(m.op("MatMulNBits", x, codes, ones(m, 1, 2), None, None, bias, domain="com.microsoft", **sizes))
    found = pairs("MatMul Gemm", "inner dimension") | pairs("Conv ConvTranspose", "input channels")
    return found | {("Einsum", "summed label"), ("MatMulNBits", "blocks")}


def reductions(m, size):
    x = terms(m, size, 1, 1, TERMS)
    m.output(m.op("ReduceSum", x), m.op("ReduceMean", x), m.op("GlobalAveragePool", x))
    loss = m.op("NegativeLogLikelihoodLoss", terms(m, size, TERMS, 1, axis=0), [0] * TERMS, reduction="sum")
    m.output(loss)
    found = pairs("ReduceSum ReduceMean", "reduced dimension")
    return found | {("GlobalAveragePool", "positions"), ("NegativeLogLikelihoodLoss", "samples")}


def passed_on(m, size):
    y = m.op("MatMul", terms(m, size, 1, TERMS), ones(m, TERMS, 1))
    y = m.op("Neg", m.op("Cast", m.op("Add", y, m.weight(1, dtype=HALF)), to=onnx.TensorProto.FLOAT16))
    row = m.op("Gather", m.input(4, 1, dtype=HALF), [2])
    m.output(m.op("Transpose", m.op("Sub", y, row)))
    return {("MatMul", "inner dimension"), ("Gather", "table rows")}


@pytest.mark.parametrize(("size", "ranks"), [(OVERFLOWS, 2), (ROUNDS, 3)])
@pytest.mark.parametrize("family", [products, reductions, passed_on])
def test_every_strategy(tmp_path, family, size, ranks):
    m = Model()
    expected = family(m, size)
    assert Case(tmp_path, m).check_every_strategy("-n", ranks) >= expected


def layer(folder, columns=2):
    m = Model()
    x = terms(m, OVERFLOWS, 2, TERMS)
    m.output(m.op("MatMul", x, m.constant(np.ones((TERMS, columns), HALF), "w")))
    return Case(folder, m)


@pytest.mark.parametrize("target", ["onnxshard", "stages", "ort-nccl", "tensorrt"])
def test_every_target(tmp_path, target):
    assert layer(tmp_path).check("-n", 2, "--pin", "w=x,_", "--strategy", "propagate", "--target", target).split_ops


def test_two_axes_share_one_all_reduce_and_store_no_more(tmp_path):
    case = layer(tmp_path, 4096)
    assert case.check("--mesh", "2x2", "--pin", "w=x+y,_", "--strategy", "tensor").collectives == {"AllReduce": 1}
    assert sum(path.stat().st_size for path in case.ranks.glob("rank*")) < 1.05 * case.path.stat().st_size


def test_half_sums_halve_the_traffic_and_may_overflow(tmp_path):
    case, options = layer(tmp_path), ("-n", 2, "--pin", "w=x,_", "--strategy", "tensor")
    wide, narrow = (case.plan(*options, *more)["collectives"][0]["bytes"] for more in ((), ["--half-sums"]))
    assert wide == 2 * narrow
    onnxshard("partition", case.path, "-o", case.ranks, *options, "--half-sums")
    assert not np.isfinite(*run(case).values()).any()


@pytest.mark.parametrize("master", [HALF, np.float32])
def test_the_terms_of_a_gradient(tmp_path, master):
    m = Model()
    x = terms(m, OVERFLOWS, TERMS, 2, axis=0)
    weights = [m.constant(np.full(shape, 2**-10, master), name) for name, shape in (("w", (1, 2)), ("gain", (2,)))]
    w, gain = weights if master is HALF else (m.op("Cast", each, to=onnx.TensorProto.FLOAT16) for each in weights)
    results = m.op("MatMul", x, m.op("Transpose", w)), m.op("Mul", x, gain)
    totals = (m.op("ReduceSum", m.op("Cast", each, to=onnx.TensorProto.FLOAT), keepdims=0) for each in results)
    m.output(m.op("Add", *totals), dtype=np.float32)
    feed = m.feeds({})
    case, wanted = Case(tmp_path, m, feeds=[feed]), feed[x].sum(0, dtype=float)
    plan = onnxshard("partition", case.path, "-o", case.ranks, "-n", 2, "--train", "--strategy", "data")
    assert "AllReduce" in plan.stdout
    outputs = run(case)
    for name in ("w.grad", "gain.grad"):
        assert outputs[name].dtype == master
        np.testing.assert_array_equal(outputs[name].ravel(), wanted)


def test_parts_pass_from_stage_to_stage(tmp_path):
    m = Model()
    x = m.op("MatMul", m.op("Neg", m.input(5, 8, dtype=HALF)), m.weight(8, 6, dtype=HALF, name="w"))
    case = Case(tmp_path, m.output(m.op("Expand", x, [4, 5, 6])))
    options = "--mesh", "p=3,q=2", "--strategy", "p=pipeline,q=random", "--pin", "w=q,_", "--seed"
    plans = [case.check(*options, seed) for seed in range(8)]
    assert all(plan.collectives["Recv"] for plan in plans) and any(plan.collectives["AllReduce"] for plan in plans)
