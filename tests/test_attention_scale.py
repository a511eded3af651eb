"""A CPU plan moves the scale of GroupQueryAttention into its query."""

import numpy as np
import onnx
import pytest
from fused_decoder import MICROSOFT, add_rotary_tables, add_sequence_lengths
from harness import Case, Model, onnxshard, pairs

# 96 ** -0.5 is not a power of 2, and each rank's factors are larger than the 4 KiB from which weights are streamed.
HEAD_COUNT, KV_HEAD_COUNT, HEAD_SIZE = 36, 3, 96
PROMPT, STEP = {"batch": 2, "seq": 5, "past": 0, "total": 5}, {"batch": 2, "seq": 1, "past": 6, "total": 7}


def build_attention(is_packed, dtype=np.float32, **attributes):
    model = Model()
    head_counts = [HEAD_COUNT + 2 * KV_HEAD_COUNT] if is_packed else [HEAD_COUNT, KV_HEAD_COUNT, KV_HEAD_COUNT]
    operands = [model.input("batch", "seq", count * HEAD_SIZE, dtype=dtype) for count in head_counts]
    past = [model.input("batch", KV_HEAD_COUNT, "past", HEAD_SIZE, dtype=dtype) for _ in range(2)]
    lengths = add_sequence_lengths(model, model.input("batch", "total", dtype=np.int64, values=(1, 2)))
    inputs = *operands, *[None] * (3 - len(operands)), *past, *lengths, *add_rotary_tables(model, 8, HEAD_SIZE, dtype)
    attributes |= {"num_heads": HEAD_COUNT, "kv_num_heads": KV_HEAD_COUNT, "do_rotary": 1}
    model.output(model.op("GroupQueryAttention", *inputs, outputs=3, domain=MICROSOFT, **attributes))
    return model


def get_rank_scales(model, directory, *options):
    """Returns the attribute `scale` of each rank's GroupQueryAttention, or None where it is absent."""
    onnx.save(model.proto(), directory / "attention.onnx")
    onnxshard("partition", directory / "attention.onnx", "-o", directory / "scaled", "--mesh", "tp=2", *options)
    return [
        next((attribute.f for attribute in node.attribute if attribute.name == "scale"), None)
        for rank in range(2)
        for node in onnx.load(directory / "scaled" / f"rank{rank}.onnx").graph.node
        if node.op_type == "GroupQueryAttention"
    ]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("attributes", [{}, {"scale": 0.0}, {"scale": 0.3, "softcap": 3.0}])
def test_prescaled_query_matches_original(tmp_path, is_packed, attributes):
    model = build_attention(is_packed, **attributes)
    splits = Case(tmp_path, model, PROMPT, STEP).check_every_strategy("-n", 2)
    assert splits >= pairs("GroupQueryAttention", "batch", "KV heads", "heads of a group")
    assert get_rank_scales(model, tmp_path) == [1, 1]


@pytest.mark.parametrize(
    ("dtype", "scale", "provider"), [(np.float32, 2, "CPU"), (np.float16, 0.25, "CPU"), (np.float32, 0.25, "CUDA")]
)
def test_scale_is_unchanged(tmp_path, dtype, scale, provider):
    model = build_attention(True, dtype, scale=float(scale))
    assert get_rank_scales(model, tmp_path, "--provider", provider) == [scale, scale]
