"""The inserted nodes of a CUDA plan run on the GPU, and no CUDA kernel gets a shard that it rejects."""

import numpy as np
import onnx
import pytest
from fused_decoder import build_decoder
from harness import Case, Model, onnxshard

CUDA = "--provider", "CUDA"

# The element types of input 0 (of Where, input 1) that ONNX Runtime 1.32's CUDA provider has a kernel for.
FLOATS = "FLOAT16 FLOAT DOUBLE"
NUMBERS = f"{FLOATS} INT32 INT64"
KERNEL_TYPES = {
    **dict.fromkeys(["Less", "Greater", "GreaterOrEqual", "LessOrEqual", "Min", "Max", "Mod"], NUMBERS),
    **dict.fromkeys(["ReduceMax", "ReduceMin", "TopK"], f"{NUMBERS} INT8 UINT8"),
    **dict.fromkeys(["ReduceSum", "Add", "Sub", "Mul", "Div", "Neg"], f"{NUMBERS} BFLOAT16"),
    **dict.fromkeys(["ArgMax", "Log", "Pad"], FLOATS),
    **dict.fromkeys(
        ["Exp", "IsNaN", "Sign", "Gemm", "MatMul", "Relu", "Softmax", "Sqrt", "ReduceMean"], f"{FLOATS} BFLOAT16"
    ),
    **dict.fromkeys(["And", "Not", "If"], "BOOL"),
    "Equal": f"{NUMBERS} BOOL",
    "Where": f"{NUMBERS} UINT8",
    "Range": "INT64",
}
ANY_TYPE = """Cast Concat ConstantOfShape Expand Flatten Gather GatherElements Identity Reshape ScatterElements Shape
Slice Split Squeeze Transpose Unsqueeze"""
# The inputs that a kernel reads from host memory.
HOST_INPUTS = {"Reshape": [1], "Slice": [1, 2, 3, 4], "ConstantOfShape": [0], "GroupQueryAttention": [6]}


def load_graphs(case):
    return [onnx.load(path).graph for path in sorted(case.ranks.glob("rank*.onnx"))]


def find_nodes_without_kernel(graph, outer_types=()):
    """Yields each standard operator and element type that is missing from the tables above."""
    types = dict(outer_types) | {weight.name: weight.data_type for weight in graph.initializer}
    types |= {
        value.name: value.type.tensor_type.elem_type for value in [*graph.input, *graph.output, *graph.value_info]
    }
    for node in graph.node:
        if not node.domain and node.op_type not in ANY_TYPE.split():
            type_name = onnx.TensorProto.DataType.Name(types[node.input[node.op_type == "Where"]])
            if type_name not in KERNEL_TYPES.get(node.op_type, "").split():
                yield node.op_type, type_name
        for attribute in node.attribute:
            yield from find_nodes_without_kernel(attribute.g, types)


def find_copies(graph):
    """Yields each node that needs a Memcpy. ONNX Runtime keeps arithmetic on shapes and constants on the host."""
    constants, on_host = {weight.name for weight in graph.initializer} | {""}, set()
    for node in graph.node:
        if constants.issuperset(node.input):
            constants.update(node.output)
        elif (
            node.op_type == "Shape" or (constants | on_host).issuperset(node.input) and node.op_type not in HOST_INPUTS
        ):
            on_host.update(node.output)
        else:
            for index, name in enumerate(node.input):
                if name not in constants and (name in on_host) != (index in HOST_INPUTS.get(node.op_type, [])):
                    yield node.op_type, name


@pytest.mark.parametrize("rank_count", [2, 3, 4, 8])
def test_decoder_can_be_captured_in_a_cuda_graph(tmp_path, rank_count):
    case = Case(tmp_path, build_decoder(np.float16, layer_count=1, max_length=64).proto())
    assert case.check("-n", rank_count, "--strategy", "tensor", *CUDA).largest_share("work") < 0.6
    for graph in load_graphs(case):
        assert not {node.op_type for node in graph.node} & {"If", "Loop", "Scan"}
        assert not list(find_copies(graph))
        assert {op_type for op_type, _ in find_nodes_without_kernel(graph)} <= {
            "Sigmoid",
            "SimplifiedLayerNormalization",
        }


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.int32])
def test_inserted_nodes_have_kernels(tmp_path, dtype):
    model = Model()
    x = model.input("rows", 6, dtype=dtype)
    model.output(model.op("Gather", model.weight(7, 4, dtype=dtype), model.input(3, dtype=np.int64)))
    model.output(model.op("ReduceMax", x, [1]), model.op("Slice", x, [1], [5], [1]))
    if dtype != np.int8:
        model.output(model.op("TopK", x, [2], outputs=2))
    case, sharded = Case(tmp_path, model, {"rows": 5}, {"rows": 1}), set()
    for seed in range(6):
        sharded |= case.check("-n", 3, "--strategy", "random", "--seed", seed, *CUDA).split_ops.keys()
        assert not [node for graph in load_graphs(case) for node in find_nodes_without_kernel(graph)]
    assert sharded >= {"Gather", "ReduceMax", "Slice"}


def test_bfloat16_backward_pass_has_kernels(tmp_path):
    model, bfloat16 = Model(), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    hidden = model.op("Relu", model.op("MatMul", model.input(4, 8, dtype=bfloat16), model.weight(8, 6, dtype=bfloat16)))
    hidden = model.op(
        "Slice", model.op("Softmax", model.op("Max", hidden, model.input(4, 6, dtype=bfloat16))), [1], [4], [1]
    )
    case = Case(tmp_path, model.output(model.op("ReduceSum", hidden, keepdims=0)).proto())
    missing = {}
    for provider in "CPU", "CUDA":
        onnxshard(
            "partition",
            case.path,
            "-o",
            case.ranks,
            "-n",
            2,
            "--strategy",
            "tensor",
            "--train",
            "--check-ir",
            "--provider",
            provider,
        )
        missing[provider] = {node for graph in load_graphs(case) for node in find_nodes_without_kernel(graph)} - {
            ("Max", "BFLOAT16")
        }
    assert missing["CPU"] and not missing["CUDA"]


def test_kernels_that_reject_empty_shards_are_guarded(tmp_path):
    model = Model()
    image = model.op("Conv", model.input("batch", 2, "height", 4), model.weight(2, 2, 1, 1))
    vectors = [model.constant(np.array([1, 2], np.float32)) for _ in range(4)]
    image = model.op("BatchNormalization", image, *vectors)
    model.output(model.op("Softmax", model.op("Add", model.op("Sum", image, image, image), image)))
    case = Case(tmp_path, model, {"batch": 1, "height": 1}, {"batch": 4, "height": 5})
    for strategy in "data", "spatial":
        assert case.check("-n", 3, "--strategy", strategy, *CUDA).split_ops["BatchNormalization"]
        nodes = load_graphs(case)[0].node
        assert not {node.op_type for node in nodes} & {"BatchNormalization", "Sum"}
        producers = {name: node.op_type for node in nodes for name in node.output}
        assert all(producers[node.input[0]] != "Add" for node in nodes if node.op_type == "Softmax")


def test_reduction_keeps_an_axis_that_may_be_empty(tmp_path):
    model = Model()
    model.output(model.op("ReduceSum", model.input("n", 4, name="x"), np.array([0]), keepdims=0))
    case = Case(tmp_path, model, {"n": 1}, {"n": 5})
    assert case.check("-n", 3, "--strategy", "data", *CUDA).split_ops["ReduceSum"]
    reductions = [node for node in load_graphs(case)[0].node if node.op_type == "ReduceSum"]
    assert [onnx.helper.get_node_attr_value(node, "keepdims") for node in reductions] == [1]
