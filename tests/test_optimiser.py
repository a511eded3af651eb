"""Patterns that ONNX Runtime's optimiser gets wrong on a rank, though it leaves them alone in the original."""

from collections import Counter

import numpy as np
import onnx
import pytest
from harness import Case, Model, onnxshard
from onnx import TensorProto

PATTERNS = []


def pattern(opset=18):
    """A pattern returns pins, of which the first is that of its result."""

    def register(build):
        PATTERNS.append(pytest.param(build, opset, id=build.__name__))
        return build

    return register


def watched(m, x):
    """A second reader, which keeps the optimiser from `x` in the original, and is gone from the ranks."""
    m.output(m.op("Size", x))
    return x


def normalise_batch(m, x, channels):
    statistics = [m.weight(channels) for _ in range(3)] + [m.weight(channels, values=(1, 4))]
    return m.op("BatchNormalization", x, *statistics)


def quantise(m, x, scale, zero_point):
    return m.op("DequantizeLinear", m.op("QuantizeLinear", x, scale, zero_point), scale, zero_point)


def add_positions(m):
    """With one sequence on each rank, it no longer broadcasts."""
    return m.op("Add", m.input(2, 3, 4), m.weight(1, 3, 4))


@pattern()
def channels_as_many_as_columns(m):
    product = m.op("MatMul", m.input(8, 5), m.weight(5, 4))
    return {normalise_batch(m, m.op("Transpose", product), 8): "_,p"}


@pattern()
def rows_that_become_channels(m):
    product = m.op("MatMul", m.input(6, 5), m.weight(5, 6))
    return {normalise_batch(m, m.op("Reshape", product, [2, 3, 6]), 3): "_,_,p"}


@pattern()
def padded_channels_before_a_pool(m):
    padded = m.op("Pad", m.input(1, 4, 3, values=(-9, 0)), [0, 1, 1, 0, 0, 1])
    return {m.op("MaxPool", padded, kernel_shape=[2]): "_,p,_"}


@pattern()
def pads_as_long_as_a_window(m):
    padded = watched(m, m.op("Pad", m.op("Relu", m.input(4, 2, 3)), [0, 0, 2, 0, 0, 0]))
    return {m.op("MaxPool", padded, kernel_shape=[2]): "p,_,_"}


@pattern()
def a_padded_kernel(m):
    kernel = watched(m, m.op("Pad", m.input(4, 2, 2), [0, 0, 1, 0, 0, 0]))
    return {m.op("Conv", m.input(1, 2, 6), kernel): "_,p,_"}


@pattern()
def a_sum_that_is_normalised_over_two_dimensions(m):
    return {m.op("LayerNormalization", add_positions(m), m.weight(4), axis=1): "p,_,_"}


@pattern()
def a_sum_whose_statistics_are_read(m):
    return {m.op("Add", *m.op("LayerNormalization", add_positions(m), m.weight(4), outputs=2)): "p,_,_"}


@pattern()
def a_sum_with_one_scale(m):
    return {m.op("LayerNormalization", add_positions(m), m.weight(1)): "p,_,_"}


@pattern()
def a_norm_of_fourth_powers(m):
    x = m.input(4, 3)
    mean = m.op("ReduceMean", watched(m, m.op("Pow", x, 4.0)), [-1])
    return {m.op("Mul", m.op("Div", x, m.op("Sqrt", m.op("Add", mean, 0.1))), m.weight(3)): "p,_"}


@pattern()
def steps_without_axes(m):
    return {m.op("Slice", m.op("Neg", m.input(6, 4)), [0], [2**63 - 1], None, [2]): "_,p"}


@pattern()
def stretching_to_nothing(m):
    return {m.op("Expand", m.op("Neg", m.input(1, 4)), [0, 4]): "_,p"}


@pattern()
def an_integer_reciprocal(m):
    quotient = m.op("Div", np.int32([1, 7]), m.input(3, 2, dtype=np.int32, values=(2, 4)))
    return {m.op("Mul", quotient, m.input(3, 2, dtype=np.int32, values=(5, 9))): "_,p", quotient: "_,p"}


@pattern()
def a_factor_that_is_nearly_one(m):
    x = m.op("Neg", m.input(3, 2, dtype=np.float64))
    return {m.op("Sub", m.op("Mul", x, np.array([1 + 1e-8, 1])), x): "_,p"}


@pattern()
def fusions_with_no_kernel_for_doubles(m):
    x = watched(m, m.op("Relu", m.input(4, 4, dtype=np.float64)))
    x = m.op("Clip", x, np.array(-1.0), np.array(1.0))
    x = m.op("Transpose", m.op("Mul", x, watched(m, m.op("Sigmoid", x))))
    m.output(x)
    return {m.op("MatMul", x, m.weight(4, 4, dtype=np.float64)): "p,_", x: "p,_"}


@pattern()
def a_transposed_batch_that_is_cast_before_a_product(m):
    x = m.op("Transpose", m.input(2, 4, 3, dtype=np.float16), perm=[1, 0, 2])
    m.output(x)
    return {m.op("MatMul", m.op("Cast", x, to=TensorProto.FLOAT), m.weight(3, 5)): "p,_,_", x: "p,_,_"}


@pattern()
def truncation_before_a_test_for_zero(m):
    whole = watched(m, m.op("Cast", m.op("Tanh", m.input(6, 4)), to=TensorProto.INT32))
    return {m.op("Cast", whole, to=TensorProto.BOOL): "p,_"}


@pattern()
def pads_by_axis_between_transposes(m):
    x = watched(m, m.op("Transpose", m.input(2, 3, 4), perm=[2, 0, 1]))
    return {m.op("Transpose", m.op("Pad", x, [1, 2], None, [0]), perm=[1, 2, 0]): "p,_,_"}


@pattern()
def a_range_that_is_also_an_output(m):
    positions = watched(m, m.op("Range", np.int64(0), m.op("Size", m.input("a")), np.int64(1)))
    m.output(positions)
    return {m.op("Gather", m.input(9, 4), positions): "_,p"}


@pattern()
def images_that_broadcast_in_an_empty_batch(m):
    x = m.input("a", 16, 3, 3)
    return {m.op("Add", *(m.op("Conv", x, m.weight(16, 16, size, size)) for size in (1, 3))): "p,_,_,_"}


@pattern(opset=21)
def an_empty_bias_before_gelu(m):
    return {m.op("Gelu", m.op("Add", m.input(3, "a"), m.input("a"))): "_,p"}


@pattern()
def requantised_channels(m):
    coarse = quantise(m, m.input(9, 2), np.float32([0.5, 0.5]), np.uint8([128, 128]))
    return {quantise(m, coarse, np.float32([0.03, 0.03]), np.uint8([128, 128])): "_,p"}


@pattern()
def one_quantised_column_on_each_rank(m):
    x = m.op("DequantizeLinear", m.input(3, 4, dtype=np.uint8), 0.5, np.uint8(1))
    weight = m.op("DequantizeLinear", m.weight(4, 2, dtype=np.int8), np.float32([3, 1]), np.int8([0, 0]))
    return {m.op("Gemm", x, weight): "_,p", weight: "_,p"}


@pattern()
def a_quantiser_that_undoes_a_dequantiser_before_a_guard(m):
    codes = m.op("QuantizeLinear", quantise(m, m.input("a", 4), 0.5, np.uint8(9)), 0.5, np.uint8(9))
    return {m.op("MatMulInteger", codes, m.weight(4, 3, dtype=np.uint8)): "p,_", codes: "p,_"}


def dequantised(m, codes, scale, **attributes):
    scale = np.float32(scale)
    return m.op("DequantizeLinear", codes, scale, np.zeros(scale.shape, np.uint8), **attributes)


@pattern()
def a_bias_with_a_scale_of_its_own(m):
    x, weight = dequantised(m, m.input(6, 4, dtype=np.uint8), 0.5), dequantised(m, m.weight(4, 3, dtype=np.uint8), 0.5)
    bias = m.op("DequantizeLinear", m.weight(3, dtype=np.int32, values=(1, 9)), 2.0)
    return {m.op("Add", watched(m, m.op("MatMul", x, weight)), bias): "p,_"}


@pattern()
def a_sum_of_tensors_quantised_by_channel(m):
    x = dequantised(m, m.input(6, 3, dtype=np.uint8), 0.5)
    total = watched(m, m.op("Add", x, dequantised(m, m.weight(3, dtype=np.uint8), [1, 2, 3], axis=0)))
    return {m.op("QuantizeLinear", total, 0.5, np.uint8(9)): "p,_"}


@pattern()
def a_kernel_with_a_zero_point_for_each_channel(m):
    kernel = m.op("DequantizeLinear", m.weight(2, 3, 1, dtype=np.uint8), np.float32([1, 2]), np.uint8([0, 1]), axis=0)
    y = watched(m, m.op("Conv", dequantised(m, m.input(4, 3, 5, dtype=np.uint8), 1), kernel))
    return {m.op("QuantizeLinear", y, 1.0, np.uint8(9)): "p,_,_"}


@pattern()
def a_sum_quantised_in_one_channel_on_each_rank(m):
    total = watched(m, m.op("Add", *(dequantised(m, m.input(5, 2, dtype=np.uint8), 1) for _ in range(2))))
    return {m.op("QuantizeLinear", total, np.float32([3, 1]), np.uint8([0, 1])): "_,p"}


def if_surely(m, x, make):
    """An If that keeps the optimiser from the original, and is gone from the ranks."""
    branches = {name: m.body() for name in ("then_branch", "else_branch")}
    for body in branches.values():
        body.output(make(body), dtype=np.float32)
    return m.op("If", m.op("Greater", m.op("Size", x), np.int64(0)), **branches)


@pattern()
def channels_that_are_transposed_by_default(m):
    x = dequantised(m, m.input(6, 4, dtype=np.uint8), [1, 2, 3, 4])
    return {if_surely(m, x, lambda body: body.op("Transpose", x)): "_,p"}


@pattern()
def channels_with_no_zero_point_that_are_transposed(m):
    x = m.op("DequantizeLinear", m.input(6, 4, dtype=np.int8, values=(-9, 0)), np.float32([1, 2, 3, 4]))
    return {if_surely(m, x, lambda body: body.op("Transpose", x, perm=[1, 0])): "_,p"}


@pattern()
def a_slice_of_one_quantised_column(m):
    codes = m.input(6, 1, dtype=np.int8)
    weight = m.op("DequantizeLinear", codes, np.float32([3]), np.int8([1]))
    rows = if_surely(m, weight, lambda body: body.op("Slice", weight, [0], [4], [0]))
    return {m.op("Gemm", dequantised(m, m.input(6, 4, dtype=np.uint8), 1), rows): "p,_"}


@pattern()
def two_roundings(m):
    coarse = watched(m, quantise(m, m.input(8, 2), 0.5, np.uint8(128)))
    return {quantise(m, coarse, 0.03, np.uint8(128)): "p,_"}


@pattern()
def a_transpose_that_is_quantised_for_one_reader(m):
    x = watched(m, m.op("Tanh", m.input(4, 6)))
    turned = watched(m, m.op("Transpose", x, perm=[1, 0]))
    m.output(m.op("Transpose", turned, perm=[1, 0]))
    m.output(quantise(m, turned, 0.5, np.uint8(128)))
    return {m.op("Sin", m.input(4)): "p"}


@pattern(opset=21)
def a_rectifier_before_four_bits(m):
    zero_points = m.fresh("zero")
    m.weights.append(TensorProto(name=zero_points, data_type=TensorProto.INT4, dims=[2], raw_data=b"\0"))
    return {quantise(m, m.op("Relu", m.input(9, 2)), np.float32([0.5, 0.5]), zero_points): "_,p"}


@pattern(opset=21)
def blocks_between_transposes(m):
    x = watched(m, m.op("Transpose", m.input(4, 6), perm=[1, 0]))
    codes = m.op("QuantizeLinear", x, m.weight(6, 2, values=(1, 9)), block_size=2)
    return {m.op("Transpose", codes, perm=[1, 0]): "_,p"}


@pattern()
def a_choice_between_a_dequantised_tensor_and_a_number(m):
    x = m.op("DequantizeLinear", m.input(4, dtype=np.int8), m.input(), np.int8(1))
    number = m.op("Cast", m.op("Size", x), to=TensorProto.FLOAT)
    return {m.op("Where", m.input(4, dtype=bool), x, number): "p"}


@pattern(opset=21)
def a_quantiser_that_names_its_type(m):
    x = m.op("Det", m.input(4, 2, 2))
    return {m.op("QuantizeLinear", x, 0.5, np.int8(1), output_dtype=TensorProto.INT8): "p", x: "_"}


@pattern(opset=23)
def a_dequantiser_that_names_its_type(m):
    x = m.op("DequantizeLinear", m.input(4, 3, dtype=np.uint8), 0.5, np.uint8(1), output_dtype=TensorProto.FLOAT)
    return {m.op("Neg", if_surely(m, x, lambda body: body.op("Slice", x, [1], [3], [1]))): "p,_"}


@pytest.mark.parametrize(("build", "opset"), PATTERNS)
def test_a_split_sets_off_no_wrong_rewrite(tmp_path, build, opset):
    m = Model(opset)
    pins = build(m)
    case = Case(tmp_path, m.output(next(iter(pins))), {"a": 5}, {"a": 1})
    options = [word for pin in pins.items() for word in ("--pin", "=".join(pin))]
    assert case.check("--mesh", "p=2", "--strategy", "propagate", *options).split_ops


def test_shields_are_not_added_twice(tmp_path):
    m = Model(opset=21)
    for build, _ in (each.values for each in PATTERNS if each.values[1] <= 21):
        m.output(next(iter(build(m))))
    m.output(m.op("Gather", m.input(5, 2), m.op("Range", *(m.input(dtype=np.int64) for _ in range(3)))))
    m.output(m.op("Reshape", m.op("DequantizeLinear", m.input(4, dtype=np.int8), 0.5), [2, 2]))
    branches = {name: m.body() for name in ("then_branch", "else_branch")}
    for body in branches.values():
        body.output(body.op("Neg", m.weight(2)), dtype=np.float32)
    m.output(m.op("If", m.op("Greater", 1.0, 0.0), **branches))
    path, counts = Case(tmp_path, m, {"a": 1}).path, []
    for again in ("once.onnx", "twice.onnx"):
        onnxshard("convert", path, "-o", tmp_path / again)
        path = tmp_path / again
        counts.append(Counter(node.op_type for node in onnx.load(path).graph.node))
    assert counts[0]["Flatten"] > 10
    assert all(counts[0][op] == counts[1][op] for op in ("Flatten", "Reshape", "DequantizeLinear", "Where", "And"))


def test_verify_accepts_what_the_model_says_where_the_optimiser_changes_it(tmp_path):
    m = Model(opset=18)
    padded = m.op("Pad", m.input(2, 2, 3, values=(-9, 0)), [0, 0, 1, 0, 0, 1])
    case = Case(tmp_path, m.output(m.op("MaxPool", padded, kernel_shape=[2])))
    assert case.check("-n", 2, "--strategy", "data").split_ops["MaxPool"]
    assert (
        "without ONNX Runtime's graph optimisations"
        in onnxshard("verify", case.path, case.ranks, *case.input_options).stdout
    )


def test_padding_after_a_rectifier_is_left_to_be_fused(tmp_path):
    m = Model(opset=18)
    padded = m.op("Pad", m.op("Relu", m.input(2, 2, 5)), [0, 0, 1, 0, 0, 1])
    case = Case(tmp_path, m.output(m.op("MaxPool", padded, kernel_shape=[3])))
    assert case.check("-n", 2, "--strategy", "data").split_ops["MaxPool"]
    assert "Flatten" not in {node.op_type for node in onnx.load(case.ranks / "rank0.onnx").graph.node}


@pytest.mark.parametrize("is_last", [True, False])
def test_a_dropout_in_training_draws_where_the_original_does(tmp_path, is_last):
    m = Model()
    y = m.op("Dropout", m.op("Exp", m.input(16, 16)), 0.5, np.True_)
    case = Case(tmp_path, m.output(y if is_last else m.op("Neg", y)))
    onnxshard("partition", case.path, "-o", case.ranks, "-n", 2, "--strategy", "data")
    onnxshard("run", case.ranks, *case.input_options, "-o", tmp_path / "outputs")
    dropped = (onnx.numpy_helper.to_array(onnx.load_tensor(tmp_path / "outputs" / "output_0.pb")) == 0).mean()
    assert dropped == pytest.approx(0.5 * is_last, abs=0.25 * is_last)


def test_a_quantised_product_with_a_scalar_is_left_to_be_fused(tmp_path):
    m = Model()
    factor = dequantised(m, np.uint8(3), 1)
    case = Case(
        tmp_path,
        m.output(quantise(m, m.op("Mul", quantise(m, m.input(4, 3), 1.0, np.uint8(9)), factor), 3.0, np.uint8(9))),
    )
    assert case.check("-n", 2, "--strategy", "data").split_ops["Mul"]
    assert "Flatten" not in {node.op_type for node in onnx.load(case.ranks / "rank0.onnx").graph.node}
