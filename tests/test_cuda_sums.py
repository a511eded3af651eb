"""Half-precision partial sums in a CUDA plan. The ranks run on the CPU, through WideMatMul's function body."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
from fused_decoder import build_decoder
from harness import Case, Model, onnxshard, pairs
from test_half_sums import HALF, OVERFLOWS, TERMS, layer, ones, terms
from trainer import merged, run, weights_of

CUDA = "--provider", "CUDA"
SHARD_INNER = "--pin", "w=x,_", "--strategy", "tensor"


def load_rank(case, rank=0):
    return onnx.load(case.ranks / f"rank{rank}.onnx")


def count_operators(case):
    return Counter(node.op_type for node in load_rank(case).graph.node)


def get_checked_collectives(graph):
    checked = []
    for node in graph.node:
        for attribute in node.attribute:
            checked += [node.op_type] if attribute.name == "check_finite" else get_checked_collectives(attribute.g)
    return checked


def get_manifest_version(case):
    return json.loads((case.ranks / "manifest.json").read_text())["version"]


def add_products(model):
    """Adds every form of product that becomes a WideMatMul. Each rank's part of each sum overflows float16."""

    def add_terms(*shape, axis=-1):
        return terms(model, OVERFLOWS, *shape, axis=axis)

    bias = model.weight(1, dtype=HALF)
    scaled = {"alpha": 0.5, "beta": 3.0}
    model.output(
        model.op("MatMul", add_terms(2, 1, TERMS), ones(model, TERMS, 1)),
        model.op("MatMul", add_terms(2, 1, TERMS), ones(model, 2, TERMS, 1)),
        model.op("MatMul", add_terms(TERMS), ones(model, TERMS, 1)),
        model.op("MatMul", add_terms(1, TERMS), ones(model, TERMS)),
        model.op("MatMul", add_terms(TERMS), ones(model, TERMS)),
        model.op("MatMul", add_terms(1, TERMS), model.op("Transpose", ones(model, 1, TERMS))),
        model.op("Gemm", add_terms(1, TERMS), ones(model, 1, TERMS), bias, transB=1, **scaled),
        model.op("Gemm", add_terms(TERMS, 1, axis=0), ones(model, TERMS, 1), transA=1),
    )
    fused = model.op(
        "FusedMatMul", add_terms(2, 1, TERMS), ones(model, 2, 1, TERMS), transB=1, alpha=0.5, domain="com.microsoft"
    )
    return model.output(fused, dtype=HALF)


@pytest.mark.parametrize("rank_count", [2, 3])
def test_every_strategy_of_products_keeps_float32_sums(tmp_path, rank_count):
    case = Case(tmp_path, add_products(Model()))
    assert case.check_every_strategy("-n", rank_count, *CUDA) >= pairs("MatMul Gemm FusedMatMul", "inner dimension")


@pytest.mark.parametrize("mesh", ["3", "2x2", "2x3"])
def test_products_of_random_matrices(tmp_path, mesh):
    model = Model()
    x = model.input("batch", 5, "inner", dtype=HALF)
    swapped = model.op("Transpose", model.input(5, "batch", 6, dtype=HALF), perm=[1, 0, 2])
    keys = model.op("Transpose", model.input("batch", 4, "inner", dtype=HALF), perm=[0, 2, 1])
    weight = model.weight(4, 6, dtype=HALF)
    model.output(
        model.op("MatMul", x, keys),
        model.op("MatMul", swapped, model.op("Transpose", weight)),
        model.op("MatMul", model.input(5, 6, dtype=HALF), model.input(2, 6, 3, dtype=HALF)),
        model.op(
            "Gemm", model.input(6, 3, dtype=HALF), weight, model.weight(4, dtype=HALF), transA=1, transB=1, beta=0.5
        ),
    )
    case = Case(tmp_path, model, {"batch": 3, "inner": 7}, {"batch": 1, "inner": 1})
    assert case.check_every_strategy("--mesh", mesh, *CUDA) >= pairs("MatMul Gemm", "inner dimension")


@pytest.mark.parametrize("dtype", [onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16])
def test_rank_file_defines_wide_matmul(tmp_path, dtype):
    model, numpy_type = Model(), onnx.helper.tensor_dtype_to_np_dtype(dtype)
    weight = model.op("Transpose", model.weight(3, 8, dtype=numpy_type, name="w"))
    model.output(model.op("MatMul", model.input(2, 8, dtype=numpy_type), weight))
    proto = model.proto()
    proto.ir_version = 7
    case = Case(tmp_path, proto)
    onnxshard("partition", case.path, "-o", case.ranks, "-n", 2, "--pin", "w=_,x", "--strategy", "tensor", *CUDA)
    rank = load_rank(case)
    onnx.checker.check_model(rank, full_check=True)
    (product,) = [node for node in rank.graph.node if node.op_type == "WideMatMul"]
    assert product.input[1] == "w" and onnx.helper.get_node_attr_value(product, "transpose_b") == 1
    assert [function.name for function in rank.functions] == ["WideMatMul"]
    assert rank.ir_version == 8 and get_manifest_version(case) == 1
    assert merged(case)["w"].tobytes() == weights_of(case.path)["w"].tobytes()


@pytest.mark.parametrize(("rank_count", "max_fraction"), [(2, 0.51), (4, 0.27)])
def test_decoder_ranks_hold_their_fraction_of_the_weights(tmp_path, rank_count, max_fraction):
    case = Case(tmp_path, build_decoder(HALF, max_length=64).proto())
    plan = case.check("-n", rank_count, "--strategy", "tensor", *CUDA)
    assert plan.largest_share("weights") < max_fraction
    assert count_operators(case)["WideMatMul"] >= 4 and not get_checked_collectives(load_rank(case).graph)


def test_two_axes_share_one_all_reduce(tmp_path):
    plan = layer(tmp_path, 4096).check("--mesh", "2x2", "--pin", "w=x+y,_", "--strategy", "tensor", *CUDA)
    assert plan.collectives == {"AllReduce": 1} and plan.largest_share("weights") == 0.25


@pytest.mark.parametrize("target", ["stages", "ort-nccl", "tensorrt"])
def test_other_targets_sum_in_float32(tmp_path, target):
    case = layer(tmp_path)
    assert case.check("-n", 2, *SHARD_INNER, "--target", target, *CUDA).collectives == {"AllReduce": 1}
    assert not any(onnx.load(path).functions for path in case.ranks.glob("*.onnx"))


def test_half_sums_need_neither_operator_nor_check(tmp_path):
    case = layer(tmp_path)
    onnxshard("partition", case.path, "-o", case.ranks, "-n", 2, *SHARD_INNER, "--half-sums", *CUDA)
    assert count_operators(case) == {"Slice": 1, "MatMul": 1, "AllReduce": 1} and get_manifest_version(case) == 1


def add_convolution(model, image):
    return model.op("Conv", image, model.weight(64, 8, 1, 1, dtype=HALF, name="w"), model.weight(64, dtype=HALF))


@pytest.mark.parametrize(("mesh", "axes"), [("2", "x"), ("2x2", "x+y")])
def test_operators_without_a_wide_kernel_are_checked(tmp_path, mesh, axes):
    model = Model()
    model.output(model.op("Neg", add_convolution(model, model.input(1, 8, 3, 3, dtype=HALF))))
    case = Case(tmp_path, model)
    plan = case.check("--mesh", mesh, "--pin", f"w=_,{axes},_,_", "--strategy", "tensor", *CUDA)
    assert get_checked_collectives(load_rank(case).graph) == ["AllReduce"] and get_manifest_version(case) == 2
    assert plan.largest_share("weights") < 1 / len(plan["ranks"]) + 0.25  # the bias is replicated
    np.testing.assert_array_equal(merged(case)["w"], weights_of(case.path)["w"])


def test_every_sum_of_a_half_precision_part_is_checked(tmp_path):
    model = Model()
    image, body = model.input(2, 8, 3, 3, dtype=HALF), model.body()
    body.input(dtype=np.int64)
    condition, total = body.input(dtype=bool), body.input(2, 64, 3, 3, dtype=HALF)
    body.output(body.op("Identity", condition), body.op("Add", total, add_convolution(model, image)))
    model.output(
        model.op("Loop", np.int64(2), np.array(True), model.input(2, 64, 3, 3, dtype=HALF), body=body), dtype=HALF
    )
    case, checked = Case(tmp_path, model), set()
    for seed in range(12):
        plan = case.check("-n", 2, "--strategy", "random", "--seed", seed, *CUDA)
        if any(node["by"] == "input channels" for node in plan["mesh"][0]["split"]):
            collectives = get_checked_collectives(load_rank(case).graph)
            assert collectives
            checked.update(collectives)
    assert "AllReduce" in checked


def test_reductions_without_weights_run_in_float32(tmp_path):
    model = Model()
    case = Case(tmp_path, model.output(model.op("ReduceSum", terms(model, OVERFLOWS, TERMS))))
    assert case.check("-n", 2, "--strategy", "data", *CUDA).collectives == {"AllReduce": 1}
    assert get_manifest_version(case) == 1


def build_trained_mlp():
    model = Model()
    hidden = model.op(
        "Tanh", model.op("MatMul", model.input(4, 3, 8, dtype=HALF), model.weight(8, 12, dtype=HALF, name="up"))
    )
    output = model.op("MatMul", hidden, model.op("Transpose", model.weight(6, 12, dtype=HALF, name="down")))
    output = model.op("Cast", output, to=onnx.TensorProto.FLOAT)
    return model.output(model.op("ReduceMean", model.op("Mul", output, output), keepdims=0), dtype=np.float32)


@pytest.mark.parametrize(
    "options",
    [
        "-n 2 --strategy data",
        "-n 2 --strategy tensor --pin up=_,x --pin down=_,x",
        "--mesh dp=2,tp=2 --strategy dp=data,tp=tensor --pin up=_,tp --pin down=_,tp",
    ],
)
def test_training_multiplies_half_precision_operands(tmp_path, options):
    case = Case(tmp_path, build_trained_mlp())
    assert case.check(*options.split(), "--train", *CUDA).collectives["AllReduce"]
    graph = load_rank(case).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    products = [node for node in graph.node if node.op_type in ("MatMul", "Gemm")]
    assert count_operators(case)["WideMatMul"] >= 2
    assert all(types[node.output[0]] == onnx.TensorProto.FLOAT16 for node in products)


def test_training_with_random_strategies(tmp_path):
    Case(tmp_path, build_trained_mlp()).check_every_strategy("--mesh", "2x2", "--train", *CUDA)


def test_gradient_terms_do_not_overflow(tmp_path):
    model = Model()
    x = terms(model, OVERFLOWS, TERMS, 2, axis=0)
    product = model.op("MatMul", x, model.constant(np.full((2, 1), 2**-10, HALF), "w"))
    model.output(
        model.op("ReduceSum", model.op("Cast", product, to=onnx.TensorProto.FLOAT), keepdims=0), dtype=np.float32
    )
    feed = model.feeds({})
    case = Case(tmp_path, model, feeds=[feed])
    onnxshard("partition", case.path, "-o", case.ranks, "-n", 2, "--train", "--strategy", "data", *CUDA)
    assert count_operators(case)["WideMatMul"] == 1
    np.testing.assert_array_equal(run(case)["w.grad"].ravel(), feed[x].sum(0, dtype=float))
