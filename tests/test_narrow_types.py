"""A layer whose weights are stored in a narrow type gets the plan that it has in float32."""

import ml_dtypes
import numpy as np
import pytest
from harness import Case, Model, element_type

WIDTH, HIDDEN = 32, 192


def half(m, rows, columns):
    return m.constant((m.random((rows, columns)) * rows**-0.5).astype(np.float16))


def widened(dtype):
    return lambda m, rows, columns: m.op("Cast", m.weight(rows, columns, dtype=dtype), to=element_type(np.float32))


def dequantised(dtype, scales_of, **attributes):
    def matrix(m, rows, columns):
        scales = m.weight(*scales_of(rows, columns), values=lambda rng, shape: rng.uniform(0.01, 0.03, shape))
        return m.op("DequantizeLinear", m.weight(rows, columns, dtype=dtype, values=(-7, 8)), scales, **attributes)

    return matrix


MATRICES = {
    "float16": half,
    "bfloat16": widened(ml_dtypes.bfloat16),
    "float8": widened(ml_dtypes.float8_e4m3fn),
    "int8 per tensor": dequantised(np.int8, lambda rows, columns: ()),
    "int8 per channel": dequantised(np.int8, lambda rows, columns: (columns,), axis=1),
    "int4 per block": dequantised(ml_dtypes.int4, lambda rows, columns: (rows // 16, columns), axis=0, block_size=16),
}


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("kind", MATRICES)
def test_two_products_take_one_all_reduce(tmp_path, kind, ranks):
    m, matrix = Model(), MATRICES[kind]
    x = m.input("a", WIDTH, dtype=np.float16 if kind == "float16" else np.float32)
    hidden = m.op("Relu", m.op("MatMul", x, matrix(m, WIDTH, HIDDEN)))
    m.output(m.op("MatMul", hidden, matrix(m, HIDDEN, WIDTH)))
    case, options = Case(tmp_path, m, {"a": 5}, {"a": 1}), ("-n", ranks, "--strategy", "tensor")
    assert case.check(*options).collectives == {"AllReduce": 1}
    plan = case.check(*options, "--half-sums")  # else a plan counts the float32 copy that the runtime makes
    assert plan.collectives == {"AllReduce": 1}
    assert plan.largest_share("weights") < 1.05 / ranks
