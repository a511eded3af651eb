"""Every strategy of the fused and quantised operators against the unsplit operator."""

import ml_dtypes
import numpy as np
from families import family_tests
from harness import pairs

SIZES = ({"a": 4, "b": 5, "c": 3, "t": 8}, {"a": 1, "b": 2, "c": 0, "t": 2}, {"a": 2, "b": 1, "c": 6, "t": 7})
BYTES = {"dtype": np.uint8, "values": (0, 256)}
SIGNED_BYTES = {"dtype": np.int8, "values": (-128, 128)}  # sums of pairs saturate on processors without VNNI


def ms(m, op, *operands, **attributes):
    return m.op(op, *operands, domain="com.microsoft", **attributes)


def scales(m, *shape, dtype=np.float32, size=0.02):
    return m.weight(*shape, dtype=dtype, values=lambda rng, dims: size * rng.uniform(0.5, 1.5, dims))


def attention(m):
    q, k, v = m.input("a", 12, "b", 4), m.input("a", 4, "b", 4), m.input("a", 4, "b", 6)
    past = m.input("a", 4, "c", 4), m.input("a", 4, "c", 6)
    m.output(m.op("Attention", q, k, v, m.input("a", 1, "b", "t"), *past, outputs=4, qk_matmul_output_mode=2))
    m.output(m.op("Attention", q, k, v, m.input("b", "t"), *past, outputs=3, is_causal=1, softcap=2.0))
    m.output(m.op("Attention", k, k, v, m.input(4, "b", "b"), q_num_heads=4, kv_num_heads=4))
    m.output(m.op("Attention", k, k, v, m.input("a", 4, "b", "b")))
    m.output(m.op("Attention", q, k, v, m.op("Not", m.op("IsNaN", m.input("a", 1, "b", "b"))), scale=0.3))
    q, k, v = m.input("a", 5, 32), m.input("a", "b", 8), m.input("a", "b", 12)
    past = m.input("a", 2, "c", 4), m.input("a", 2, "c", 6)
    m.output(m.op("Attention", q, k, v, m.input(5, "t"), *past, outputs=3, q_num_heads=8, kv_num_heads=2))
    m.output(m.op("Attention", q, m.input("a", "b", 4), m.input("a", "b", 2), q_num_heads=8, kv_num_heads=1))
    return pairs("Attention", "batch", "queries", "KV heads", "heads of a group")


def rotary(m):
    ids, tables = m.input("a", "b", dtype=np.int64), (m.weight(9, 4), m.weight(9, 4))
    by_head, flat, part = m.input("a", 5, "b", 8), m.input("a", "b", 16), (m.weight(9, 2), m.weight(9, 2))
    m.output(m.op("RotaryEmbedding", by_head, m.input("a", "b", 4), m.input("a", "b", 4), num_heads=5))
    m.output(m.op("RotaryEmbedding", by_head, *tables, ids, interleaved=1))
    m.output(m.op("RotaryEmbedding", flat, *part, ids, num_heads=2, rotary_embedding_dim=4))
    m.output(ms(m, "RotaryEmbedding", by_head, ids, *tables), ms(m, "RotaryEmbedding", flat, [3], *tables))
    m.output(ms(m, "RotaryEmbedding", flat, ids, *part, num_heads=2, rotary_embedding_dim=4, interleaved=1))
    return pairs("RotaryEmbedding", "batch", "positions", "heads")


def group_query(m):
    # A prompt, then one token for several sequences; ONNX Runtime continues with more only for one sequence.
    m.sizes = ({"a": 4, "b": 5, "c": 0, "t": 5}, {"a": 2, "b": 1, "c": 6, "t": 7}, {"a": 1, "b": 2, "c": 3, "t": 5})
    mask = m.input("a", "t", dtype=np.int32, values=(1, 2))
    lengths = m.op("Sub", m.op("ReduceSum", mask, [1], keepdims=0), np.int32(1))
    total = m.op("Cast", m.op("Gather", m.op("Shape", mask), np.int64(1)), to=6)
    tables = m.weight(9, 8), m.weight(9, 8)

    def attend(operands, kv_heads, *rest, total=total, outputs=3, **attributes):
        past = (m.input("a", kv_heads, "c", 16) for _ in range(2))
        inputs = (*operands, *past, lengths, total, *rest)
        m.output(ms(m, "GroupQueryAttention", *inputs, outputs=outputs, kv_num_heads=kv_heads, **attributes))

    apart = m.input("a", "b", 192), m.input("a", "b", 64), m.input("a", "b", 64)
    attend(apart, 4, num_heads=12, local_window_size=2, softcap=3.0)
    attend((m.input("a", "b", 192), None, None), 2, *tables, num_heads=8, do_rotary=1)
    extras = m.input("a", "b", dtype=np.int64, values=(0, 4)), m.input("a", 12, "b", "t"), m.weight(12)
    attend(apart, 4, *tables, *extras, num_heads=12, do_rotary=1, rotary_interleaved=1)
    attend(apart, 4, num_heads=12, total=m.op("Add", m.op("ReduceMax", lengths, keepdims=0), np.int32(1)))
    return pairs("GroupQueryAttention", "batch", "KV heads", "heads of a group")


def multi_head(m):
    q, k, v = m.input("a", 4, 20), m.input("a", "b", 20), m.input("a", "b", 20)
    past, mask = (m.input("a", 5, "c", 4), m.input("a", 5, "c", 4)), m.input("a", "t", dtype=np.int32, values=(0, 9))
    bias, lengths = m.input(1, 5, 4, "t"), m.input("a", dtype=np.int32, values=(1, 2))
    m.output(ms(m, "MultiHeadAttention", q, k, v, m.weight(60), mask, bias, *past, outputs=3, num_heads=5))
    m.output(ms(m, "MultiHeadAttention", k, k, v, None, lengths, num_heads=2, unidirectional=1))
    m.output(ms(m, "MultiHeadAttention", q, k, m.input("a", "b", 30), m.weight(70), num_heads=5))
    m.output(ms(m, "MultiHeadAttention", q, m.input("a", 5, "b", 4), m.input("a", 5, "b", 4), num_heads=5))
    weights = scales(m, 20, 48, size=0.1), m.weight(48)
    cache = m.input(2, "a", 4, "c", 4)
    m.output(ms(m, "Attention", k, *weights, mask, cache, outputs=2, num_heads=4, unidirectional=1))
    m.output(ms(m, "Attention", k, *weights, lengths, None, m.input("a", 4, "b", "b"), num_heads=4))
    m.output(ms(m, "Attention", k, *weights, num_heads=4, qkv_hidden_sizes=[16, 16, 16]))
    m.output(ms(m, "Attention", k, *weights, num_heads=6, qkv_hidden_sizes=[12, 12, 24]))
    codes = m.input("a", "b", 20, **BYTES), m.weight(20, 48, **SIGNED_BYTES), weights[1]
    zero_points = np.uint8(120), m.weight(48, dtype=np.int8)
    m.output(ms(m, "QAttention", *codes, 0.01, scales(m, 48), lengths, *zero_points, num_heads=4))
    by_head = {(op, factor) for op in ("Attention", "QAttention") for factor in ("batch", "KV heads")}
    return by_head | pairs("MultiHeadAttention", "batch", "queries", "KV heads")


def fused(m):
    x, vectors = m.input("a", "b", 8), [m.weight(8) for _ in range(3)]
    m.output(*(ms(m, op, x) for op in ("Gelu", "FastGelu", "QuickGelu")))
    m.output(*(ms(m, op, x, vectors[0]) for op in ("FastGelu", "BiasGelu")))
    for skip in (m.input("a", "b", 8), m.input(1, "b", 8), m.input("b", 8)):
        m.output(ms(m, "SkipLayerNormalization", x, skip, *vectors, outputs=[m.fresh("y"), "", "", m.fresh("sum")]))
    m.output(ms(m, "SkipSimplifiedLayerNormalization", m.input("b", 8), m.input("b", 8), vectors[0]))
    ids, flags = m.input("a", "b", dtype=np.int32, values=(0, 11)), m.input("a", "b", dtype=np.int32, values=(0, 2))
    tables = m.weight(11, 8), m.weight(12, 8), m.weight(2, 8), *vectors[:2]
    m.output(ms(m, "EmbedLayerNormalization", ids, flags, *tables, flags, outputs=2))
    m.output(ms(m, "EmbedLayerNormalization", ids, flags, *tables, None, m.input(1, "b", dtype=np.int32), outputs=3))
    m.output(ms(m, "FusedMatMul", m.input("a", 8, "b"), m.weight(5, 8), transA=1, transB=1, alpha=0.5))
    m.output(ms(m, "FusedMatMul", x, m.input(4, "b", 8), transBatchA=1, transBatchB=1, transB=1))
    m.output(ms(m, "FusedGemm", m.input("a", 8), m.weight(5, 8), m.weight(5), transB=1, activation="Relu"))
    rowwise = "Gelu FastGelu QuickGelu BiasGelu SkipLayerNormalization SkipSimplifiedLayerNormalization".split()
    products = pairs("FusedMatMul", "batch", "rows", "columns", "inner dimension") | pairs("FusedGemm", "columns")
    return {(op, "dimension") for op in rowwise} | products | pairs("EmbedLayerNormalization", "batch", "table rows")


def experts(m):
    x, router = m.input("a", "b", 32), m.op("Reshape", m.input("a", "b", 4), [-1, 4])
    swiglu = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
    down = m.weight(4, 32, 10), m.weight(4, 32)
    m.output(ms(m, "MoE", x, router, m.weight(4, 20, 32), m.weight(4, 20), *down, **swiglu))
    m.output(ms(m, "MoE", x, router, m.weight(4, 10, 32), m.weight(4, 10), *down, k=1, activation_type="relu"))
    for bits, block_size, zero_points in [(4, 0, False), (8, 0, True), (4, 16, False), (4, 16, True), (8, 16, True)]:
        layers, offsets = [], []
        for outputs, inputs in ((256, 32), (32, 128)):
            shape = (4, outputs, inputs // block_size) if block_size else (4, outputs)
            layers += [m.weight(4, outputs, inputs * bits // 8, **BYTES), scales(m, *shape), m.weight(4, outputs)]
            offsets += [m.weight(*shape[:-1], shape[-1] * bits // 8, **BYTES)] * zero_points
        rest = [None] * 3 + offsets if offsets else []
        m.output(ms(m, "QMoE", x, router, *layers, *rest, expert_weight_bits=bits, block_size=block_size, **swiglu))
    return pairs("MoE", "tokens", "expert width") | pairs("QMoE", "tokens", "expert width")


def quantisers(m):
    x = m.input("a", 6, "b")
    for parameters, attributes in [
        ((0.05, np.uint8(100)), {}),
        ((scales(m, 6), m.weight(6, dtype=np.int8)), {"axis": -2}),
        ((m.input("a", 3, "b", values=(1, 3)), m.input("a", 3, "b", dtype=np.int16)), {"block_size": 2}),
        ((m.input("a", 2, "b", values=(1, 3)), m.input("a", 2, "b", dtype=np.uint8)), {"block_size": 4}),
        ((0.05, np.array(0, ml_dtypes.float8_e4m3fn)), {}),
        ((0.5, np.array(1, ml_dtypes.int4)), {}),
    ]:
        m.output(
            m.op("DequantizeLinear", m.op("QuantizeLinear", x, *parameters, **attributes), *parameters, **attributes)
        )
    for dtype in (ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e5m2, np.int8):
        codes, zero_points = m.weight(15, 7, dtype=dtype, values=(0, 8)), m.weight(5, 7, dtype=dtype, values=(0, 1))
        m.output(m.op("DequantizeLinear", codes, scales(m, 5, 7), zero_points, axis=0, block_size=3))
        m.output(m.op("DequantizeLinear", codes, scales(m, 7)))
    m.output(ms(m, "DequantizeLinear", ms(m, "QuantizeLinear", x, 0.05, np.uint8(9)), 0.05, np.uint8(9)))
    for source in (x, m.input("a", "b", values=(1, 9)), m.input("b", values=(-9, 0)), m.input("a", values=(0, 1))):
        m.output(m.op("DynamicQuantizeLinear", source, outputs=3))
    linear = {(op, by) for op in ("QuantizeLinear", "DequantizeLinear") for by in ("dimension", "channels", "blocks")}
    return linear | pairs("DynamicQuantizeLinear", "dimension")


def integer_products(m):
    left, right, zero = m.input("a", "b", 8, **BYTES), m.weight(8, 5, **SIGNED_BYTES), np.uint8(120)
    by_column, bias = (scales(m, 5), m.weight(5, dtype=np.int8)), m.weight(5)
    m.output(m.op("MatMulInteger", left, right, zero, by_column[1]))
    batched = m.input("a", 8, 2, **SIGNED_BYTES), zero, m.input("a", 1, 2, dtype=np.int8)
    m.output(m.op("MatMulInteger", left, *batched))
    m.output(m.op("QLinearMatMul", left, 0.02, zero, right, *by_column, 0.1, zero))
    m.output(ms(m, "MatMulIntegerToFloat", left, right, 0.02, by_column[0], zero, by_column[1], bias))
    m.output(ms(m, "DynamicQuantizeMatMul", m.input("a", "b", 8), right, *by_column, bias))
    m.output(ms(m, "DynamicQuantizeMatMul", m.input("a", 8), right, 0.02))
    gemm = m.input("a", 8, **BYTES), 0.02, zero, m.weight(5, 8, **SIGNED_BYTES), *by_column
    for result in ((), (0.1, zero)):
        m.output(ms(m, "QGemm", *gemm, m.weight(5, dtype=np.int32, values=(0, 999)), *result, transB=1))
    ops = "MatMulInteger QLinearMatMul MatMulIntegerToFloat DynamicQuantizeMatMul QGemm".split()
    return {(op, factor) for op in ops for factor in ("rows", "columns", "inner dimension")}


def qlinear(m):
    def tensor(*shape):
        return m.input(*shape, **BYTES), 1 / 32, np.uint8(128)

    x, result = tensor("a", "b", 5), (1 / 16, np.uint8(100))
    m.output(ms(m, "QLinearAdd", *x, *tensor("b", 1), *result), ms(m, "QLinearMul", *tensor(5), *x, *result))
    m.output(ms(m, "QLinearSigmoid", *x, *result), ms(m, "QLinearLeakyRelu", *x, *result, alpha=0.25))
    m.output(*(ms(m, "QLinearSoftmax", *x, 1 / 256, np.uint8(0), axis=1, opset=opset) for opset in (11, 13)))
    m.output(*(ms(m, "QLinearSoftmax", *each, 1 / 256, np.uint8(0), opset=11) for each in (x, tensor(5))))
    m.output(ms(m, "QLinearWhere", m.input("b", 5, dtype=bool), *x, *tensor("a", 1, 5), *result))
    m.output(ms(m, "QLinearConcat", *result, *x, *tensor("a", 3, 5), axis=1))
    return {(f"QLinear{op}", "dimension") for op in "Add Mul Sigmoid LeakyRelu Softmax Where Concat".split()}


def blocks(m):
    for bits, block_size, count, zero_points, flat, attributes in [
        (4, 32, 5, np.uint8, False, {}),
        (4, 64, 3, np.uint8, True, {}),
        (4, 16, 2, np.float32, True, {}),
        (4, 32, 4, None, False, {}),
        (8, 32, 3, np.uint8, False, {}),
        (2, 32, 7, np.uint8, False, {}),
        (4, 32, 3, np.uint8, False, {"K": 80}),
    ]:
        attributes = {"K": count * block_size, "N": 7, "bits": bits, "block_size": block_size} | attributes
        stored = -(-count * bits // 8) if zero_points is np.uint8 else count
        shapes = [(7 * width,) if flat else (7, width) for width in (count, stored)]
        offsets = zero_points and m.weight(*shapes[1], dtype=zero_points, values=(0, 256))
        weights = m.weight(7, count, block_size * bits // 8, **BYTES), scales(m, *shapes[0]), offsets, None, m.weight(7)
        m.output(ms(m, "MatMulNBits", m.input("a", "b", attributes["K"]), *weights, **attributes))
    ids = m.input("a", "b", dtype=np.int64, values=(-11, 11))
    for table, zero_points, count, bits in [
        (
            m.weight(11, 80, dtype=ml_dtypes.int4, values=(-8, 8)),
            m.weight(11, 5, dtype=ml_dtypes.int4, values=(-8, 8)),
            5,
            4,
        ),
        (m.weight(11, 32, **BYTES), m.weight(11, 2, **BYTES), 4, 4),
        (m.weight(11, 24, **BYTES), None, 3, 4),
        (m.weight(11, 48, **BYTES), m.weight(11, 3, **BYTES), 3, 8),
    ]:
        m.output(ms(m, "GatherBlockQuantized", table, ids, scales(m, 11, count), zero_points, block_size=16, bits=bits))
    lookups = pairs("GatherBlockQuantized", "indices", "table rows", "blocks")
    return lookups | pairs("MatMulNBits", "rows", "columns", "blocks")


FAMILIES = [attention, rotary, group_query, multi_head, fused, experts, quantisers, integer_products, qlinear, blocks]
test_every_strategy, test_axes_compose = family_tests(FAMILIES, SIZES, 23, ("2x3", "2x2x2"))
