"""Sharding does not change how ONNX Runtime rounds or saturates a quantized product."""

import numpy as np
import onnxruntime
import pytest
from harness import Case, Model
from onnxshard import Session

LARGE_UINT8 = {"dtype": np.uint8, "values": (200, 256)}
ANY_INT8 = {"dtype": np.int8, "values": (-128, 128)}


def quantize_and_dequantize(model, x, scale):
    parameters = np.float32(scale), np.uint8(128)
    return model.op("DequantizeLinear", model.op("QuantizeLinear", x, *parameters), *parameters)


@pytest.mark.in_python
@pytest.mark.parametrize("op", ["Gemm", "MatMul", "Conv", "ConvTranspose"])
def test_float_weights_between_quantizers_are_not_requantized(tmp_path, op):
    """Integers make the float result exact. One large weight makes its 8-bit approximation coarse."""
    model = Model()
    spatial_shape = (1, 1) if op.startswith("Conv") else ()
    x = quantize_and_dequantize(model, model.input(4, 16, *spatial_shape), 1)
    weights = model.rng.integers(-7, 8, (16, 16, *spatial_shape)).astype(np.float32)
    weights[0, 0] = 4000
    weight = model.constant(weights, "w")
    bias = model.weight(16, values=lambda rng, shape: rng.integers(-3, 4, shape))
    y = model.op("Add", model.op(op, x, weight), bias) if op == "MatMul" else model.op(op, x, weight, bias)
    model.output(quantize_and_dequantize(model, y, 1))
    layout = ["_"] * (2 + len(spatial_shape))
    layout[op != "Conv"] = "tp"
    case, feeds = Case(tmp_path, model), model.feeds({})
    assert op in case.check("--mesh", "tp=2", "--pin", f"w={','.join(layout)}").split_ops
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(case.path, options).run(None, feeds)
    with Session(case.ranks) as session:
        np.testing.assert_array_equal(session.run(None, feeds), expected)


@pytest.mark.parametrize("op", ["MatMulInteger", "MatMul"])
def test_int8_inner_dimension_is_sharded_by_pairs(tmp_path, op):
    model = Model()
    operands = [model.input(4, 14, **LARGE_UINT8), model.weight(14, 8, **ANY_INT8)]
    if op == "MatMul":
        operands = [
            model.op("DequantizeLinear", operand, np.float32(1), zero_point)
            for operand, zero_point in zip(operands, (np.uint8(0), np.int8(0)))
        ]
    model.output(model.op(op, *operands))
    assert (op, "inner dimension") in Case(tmp_path, model).check_every_strategy("-n", 2)


def test_int8_image_channels_are_sharded_by_pairs(tmp_path):
    model = Model()
    model.output(
        model.op("ConvInteger", model.input(1, 14, 5, 5, **ANY_INT8), model.weight(4, 14, 3, 3, **LARGE_UINT8))
    )
    assert ("ConvInteger", "input channels") in Case(tmp_path, model).check_every_strategy("-n", 2)
