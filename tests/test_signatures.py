"""A com.microsoft operator is sharded only in the forms that its rule supports."""

import re
from pathlib import Path

import numpy as np
import pytest
from fused_decoder import MICROSOFT, add_sequence_lengths
from harness import Case, Model
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

ROOT = Path(__file__).parent.parent
# Their rules support no value of these.
UNSUPPORTED_ATTRIBUTES = {"QMoE": {f"fc{layer}_expert_weight_bits" for layer in (1, 2, 3)}}


def build_matmul(model, extra_inputs=(), **attributes):
    weights = model.weight(64, 4, 16, dtype=np.uint8, values=(0, 256)), model.weight(64, 4)
    operands = model.input(1, 128), *weights, *extra_inputs
    return model.op("MatMulNBits", *operands, domain=MICROSOFT, K=128, N=64, bits=4, block_size=32, **attributes)


def build_matmul_with_seventh_input(model):
    return build_matmul(model, (None, None, None, model.weight(64)))


def build_attention(model, **attributes):
    past = [model.input(1, 4, "past", 16) for _ in range(2)]
    lengths = add_sequence_lengths(model, model.input(1, "total", dtype=np.int64))
    operands = model.input(1, "seq", 64), model.input(1, "seq", 64), model.input(1, "seq", 64), *past, *lengths
    return model.op(
        "GroupQueryAttention", *operands, outputs=3, domain=MICROSOFT, num_heads=4, kv_num_heads=4, **attributes
    )


def build_experts(model, **attributes):
    layers = []
    for output_size, input_size in (128, 32), (32, 128):
        layers += [model.weight(4, output_size, input_size, dtype=np.uint8, values=(0, 256))]
        layers += [model.weight(4, output_size), None]
    operands = model.input(1, 32), model.input(1, 4), *layers
    return model.op("QMoE", *operands, domain=MICROSOFT, expert_weight_bits=8, k=1, **attributes)


def plan_every_strategy(directory, build, attributes, provider):
    """Returns the plans, and whether any of them shards the model's last node."""
    model = Model()
    case = Case(directory, model.output(build(model, **attributes), dtype=np.float32).proto())
    options = "-n", 2, "--provider", provider, "--strategy", "random", "--seed"
    plans = [case.plan(*options, seed) for seed in range(case.plan(*options, 0)["mesh"][0]["most_strategies"])]
    return plans, any(model.nodes[-1].op_type in plan.split_ops for plan in plans)


@pytest.mark.parametrize(
    ("build", "attributes", "provider"),
    [
        (build_matmul, {"weight_prepacked": 0}, "CPU"),
        (build_attention, {"sliding_window_cache": 0, "k_quant_type": "NONE", "qk_norm_epsilon": 0.1}, "CPU"),
        (build_experts, {}, "CPU"),
        (build_experts, {"weights_prepacked": 0}, "CUDA"),
    ],
)
def test_supported_form_can_be_sharded(tmp_path, build, attributes, provider):
    _, is_sharded = plan_every_strategy(tmp_path, build, attributes, provider)
    assert is_sharded


@pytest.mark.parametrize(
    ("build", "attributes", "provider", "reason"),
    [
        (build_matmul, {"weight_prepacked": 1}, "CPU", "the attribute weight_prepacked=1"),
        (build_matmul, {"future_layout": [1, 2]}, "CPU", "the attribute future_layout"),
        (build_matmul_with_seventh_input, {}, "CPU", "input 6"),
        (build_attention, {"sliding_window_cache": 1}, "CPU", "the attribute sliding_window_cache=1"),
        (build_attention, {"k_quant_type": "PER_TENSOR"}, "CPU", "the attribute k_quant_type=PER_TENSOR"),
        (build_experts, {"quant_type": "fp4"}, "CPU", "the attribute quant_type=fp4"),
        (build_experts, {}, "CUDA", "unless weights_prepacked is 0"),
    ],
)
def test_unsupported_form_is_replicated(tmp_path, build, attributes, provider, reason):
    plans, is_sharded = plan_every_strategy(tmp_path, build, attributes, provider)
    assert not is_sharded
    assert any(node["reason"].endswith(reason) for node in plans[0]["mesh"][0]["whole"])


def test_signatures_cover_installed_schemas():
    source = re.sub(r'"\s+"', "", (ROOT / "ir/ops/signatures.c").read_text())
    signatures = dict(re.findall(r'\{"(\w+)",\s+"[x*-]+",\s+"([^"]*)"\}', source))
    sharded_ops = re.findall(rf"^\| (\w+) \| {MICROSOFT} ", (ROOT / "docs/operators.md").read_text(), re.MULTILINE)
    schemas = {schema.name: schema for schema in get_all_operator_schema() if schema.domain == MICROSOFT}
    assert sharded_ops
    for op in sharded_ops:
        named = {word.partition("=")[0] for word in signatures[op].split()} | UNSUPPORTED_ATTRIBUTES.get(op, set())
        assert schemas[op].attributes.keys() <= named, op
