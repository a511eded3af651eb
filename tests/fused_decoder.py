"""A Llama-shaped decoder with random weights, in the fused form that ONNX Runtime's model builder emits."""

import numpy as np
from harness import Model, element_type
from onnx import TensorProto, helper

MICROSOFT = "com.microsoft"


def add_sequence_lengths(model, mask):
    """Returns GroupQueryAttention's seqlens_k and total_sequence_length, computed from `mask`."""
    row_sums = model.op("ReduceSum", mask, [1], keepdims=0)
    last_positions = model.op("Cast", model.op("Sub", row_sums, [1]), to=TensorProto.INT32)
    total_length = model.op("Gather", model.op("Shape", mask), np.int64(1))
    return last_positions, model.op("Cast", total_length, to=TensorProto.INT32)


def add_rotary_tables(model, max_length, head_size, dtype=np.float32):
    """Returns the cos and sin tables, each [max_length, head_size / 2]."""
    angles = np.arange(max_length)[:, None] * 5e5 ** -np.linspace(0, 1, head_size // 2, endpoint=False)
    return model.constant(np.cos(angles).astype(dtype)), model.constant(np.sin(angles).astype(dtype))


def build_decoder(
    dtype=np.float32, layer_count=2, head_count=8, kv_head_count=4, head_size=64, vocabulary_size=256, max_length=1024
):
    """Returns a `harness.Model` whose dynamic dimensions are "batch", "seq", "past" and "total" (past + seq).

    Inputs: input_ids, attention_mask, past_key_values.N.key and .value. Outputs: logits, present.N.key and .value.
    """
    model = Model()
    hidden_size = head_count * head_size

    def add_weight(name, shape, scale, mean=0):
        return model.constant((mean + scale * model.rng.standard_normal(shape)).astype(dtype), f"{name}.weight")

    def add_linear(name, x, input_size, output_size):
        return model.op("MatMul", x, add_weight(name, (input_size, output_size), input_size**-0.5), outputs=[name])

    def add_skip_norm(name, x, residual):
        operands, outputs = (x, residual, add_weight(name, hidden_size, 0.1, 1)), [name, "", "", f"{name}.sum"]
        model.op("SkipSimplifiedLayerNormalization", *operands, outputs=outputs, domain=MICROSOFT, epsilon=1e-5)
        return name, f"{name}.sum"

    def declare_output(name, *shape):
        model.outputs.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    token_ids = model.input("batch", "seq", dtype=np.int64, name="input_ids", values=(0, vocabulary_size))
    mask = model.input("batch", "total", dtype=np.int64, name="attention_mask", values=(1, 2))
    declare_output("logits", "batch", "seq", vocabulary_size)
    lengths = add_sequence_lengths(model, mask)
    tables = add_rotary_tables(model, max_length, head_size, dtype)

    residual = model.op("Gather", add_weight("embed", (vocabulary_size, hidden_size), 1), token_ids)
    gain = add_weight("norm", hidden_size, 0.1, 1)
    x = model.op("SimplifiedLayerNormalization", residual, gain, epsilon=1e-5, axis=-1, stash_type=1)
    for layer in range(layer_count):
        past, present = [], []
        for name in (f"{layer}.key", f"{layer}.value"):
            shape = "batch", kv_head_count, "past", head_size
            past.append(model.input(*shape, dtype=dtype, name=f"past_key_values.{name}"))
            present.append(declare_output(f"present.{name}", "batch", kv_head_count, "total", head_size))
        qkv = add_linear(f"{layer}.qkv", x, hidden_size, (head_count + 2 * kv_head_count) * head_size)
        x, _, _ = model.op(
            "GroupQueryAttention",
            *(qkv, None, None, *past, *lengths, *tables),
            outputs=[f"{layer}.attention", *present],
            domain=MICROSOFT,
            num_heads=head_count,
            kv_num_heads=kv_head_count,
            do_rotary=1,
        )
        x = add_linear(f"{layer}.out", x, hidden_size, hidden_size)
        x, residual = add_skip_norm(f"{layer}.attention_norm", x, residual)
        gate, up = (add_linear(f"{layer}.{name}", x, hidden_size, 2 * hidden_size) for name in ("gate", "up"))
        x = model.op("Mul", model.op("Mul", gate, model.op("Sigmoid", gate)), up)
        x = add_linear(f"{layer}.down", x, 2 * hidden_size, hidden_size)
        x, residual = add_skip_norm(f"{layer}.mlp_norm", x, residual)
    add_linear("logits", x, hidden_size, vocabulary_size)
    return model
