"""The manifest's facts about state: append_axis, constant, in_place, kv_cache and cuda_graph."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from fused_decoder import MICROSOFT, add_rotary_tables, add_sequence_lengths, build_decoder
from harness import Model, onnxshard
from onnx import TensorProto, helper

CACHE_SHAPE = ("batch", 2, "past", 16)
APPENDS = {"append_axis": 2}
IN_PLACE = APPENDS | {"in_place": True}
CONSTANT = {"constant": True}


def partition_model(directory, model, *options):
    """Returns the manifest. The default mesh is 2 ranks with tensor parallelism."""
    onnx.save(model.proto() if isinstance(model, Model) else model, directory / "model.onnx")
    options = options or ("--mesh", "tp=2")
    onnxshard("partition", directory / "model.onnx", "-o", directory / "ranks", "--check-ir", *options)
    return json.loads((directory / "ranks" / "manifest.json").read_text())


def get_state_facts(manifest):
    return [{key: state[key] for key in state.keys() - {"input", "output"}} for state in manifest["state"]]


def declare_output(model, name, shape=None, element_type=TensorProto.FLOAT):
    model.outputs.append(helper.make_tensor_value_info(name, element_type, shape))


def build_state_model(update, shape=CACHE_SHAPE):
    """A model with one state pair. `update(model, past, new)` returns the present."""
    model = Model(opset=23)
    past, new = model.input(*shape, name="past"), model.input("batch", 2, "seq", 16)
    declare_output(model, model.op("Identity", update(model, past, new), outputs=["present"]))
    return model


def concatenate(model, *parts, axis=2):
    return model.op("Concat", *parts, axis=axis)


def cast_through(model, x, *types):
    for element_type in types:
        x = model.op("Cast", x, to=element_type)
    return x


def append_transposed(model, past, new, output_order=(0, 1, 3, 2)):
    parts = (model.op("Transpose", x, perm=(0, 1, 3, 2)) for x in (past, new))
    return model.op("Transpose", concatenate(model, *parts, axis=-1), perm=output_order)


def append_in_half(model, past, new):
    parts = (cast_through(model, x, TensorProto.FLOAT16) for x in (past, new))
    return cast_through(model, concatenate(model, *parts), TensorProto.FLOAT)


def append_stacked(model, parts, new):
    return concatenate(model, *(model.op("Unsqueeze", concatenate(model, x, new), [0]) for x in parts), axis=0)


def gather_parts(model, past, indices=(0, 1)):
    return [model.op("Gather", past, np.int64(index)) for index in indices]


def split_parts(model, past):
    return [model.op("Squeeze", x, [0]) for x in model.op("Split", past, outputs=2, num_outputs=2)]


def slice_parts(model, past):
    return [model.op("Squeeze", model.op("Slice", past, [i], [i + 1], [0]), [0]) for i in range(2)]


def append_with_attention(model, past, new, output_index=1):
    return model.op("Attention", new, new, new, None, past, model.input(*CACHE_SHAPE), outputs=3)[output_index]


def append_with_multi_head(model, past, *extra_inputs):
    x = model.input("batch", "seq", 32)
    inputs = x, x, x, None, None, None, past, model.input(*CACHE_SHAPE), *extra_inputs
    return model.op("MultiHeadAttention", *inputs, outputs=3, domain=MICROSOFT, num_heads=2)[1]


def append_with_projection(model, past, **attributes):
    inputs = model.input("batch", "seq", 32), model.weight(32, 96), model.weight(96), None, past
    return model.op("Attention", *inputs, outputs=2, domain=MICROSOFT, num_heads=2, **attributes)[1]


STACKED_SHAPE = (2, *CACHE_SHAPE)
UPDATES = {
    "concat": (concatenate, CACHE_SHAPE, APPENDS),
    "negative_axis": (lambda m, past, new: concatenate(m, past, new, axis=-2), CACHE_SHAPE, APPENDS),
    "transposes": (append_transposed, CACHE_SHAPE, APPENDS),
    "half_precision": (append_in_half, CACHE_SHAPE, APPENDS),
    "attention": (append_with_attention, CACHE_SHAPE, APPENDS),
    "multi_head": (lambda m, past, _: append_with_multi_head(m, past), CACHE_SHAPE, APPENDS),
    "projection": (lambda m, past, _: append_with_projection(m, past), STACKED_SHAPE, {"append_axis": 3}),
    "gathered": (lambda m, past, new: append_stacked(m, gather_parts(m, past), new), STACKED_SHAPE, {"append_axis": 3}),
    "split": (lambda m, past, new: append_stacked(m, split_parts(m, past), new), STACKED_SHAPE, {"append_axis": 3}),
    "sliced": (lambda m, past, new: append_stacked(m, slice_parts(m, past), new), STACKED_SHAPE, {"append_axis": 3}),
    "passed_through": (lambda m, past, new: past, CACHE_SHAPE, CONSTANT),
    "prepended": (lambda m, past, new: concatenate(m, new, past), CACHE_SHAPE, {}),
    "scaled": (lambda m, past, new: concatenate(m, m.op("Mul", past, 0.5), new), CACHE_SHAPE, {}),
    "recurrent": (lambda m, past, new: m.op("Tanh", past), CACHE_SHAPE, {}),
    "overwritten": (lambda m, past, new: new, CACHE_SHAPE, {}),
    "window": (lambda m, past, new: m.op("Slice", concatenate(m, past, new), [-4], [2**62], [2]), CACHE_SHAPE, {}),
    "fixed_length": (concatenate, ("batch", 2, 8, 16), {}),
    "permuted": (lambda m, past, new: append_transposed(m, past, new, (1, 0, 3, 2)), CACHE_SHAPE, {}),
    "swapped": (lambda m, past, new: append_stacked(m, gather_parts(m, past, (1, 0)), new), STACKED_SHAPE, {}),
    "other_cache": (lambda m, past, new: append_with_attention(m, past, new, 2), CACHE_SHAPE, {}),
    "past_rounded": (lambda m, past, new: concatenate(m, cast_through(m, past, 10, 1), new), CACHE_SHAPE, {}),
    "integer_cast": (lambda m, past, new: cast_through(m, concatenate(m, past, new), 6, 1), CACHE_SHAPE, {}),
    "shared_buffer": (lambda m, past, _: append_with_multi_head(m, past, m.input(1, dtype=np.int32)), CACHE_SHAPE, {}),
    "shared_stack": (
        lambda m, past, _: append_with_projection(m, past, past_present_share_buffer=1),
        STACKED_SHAPE,
        {},
    ),
}


@pytest.mark.parametrize("name", UPDATES)
def test_state_update_is_classified(tmp_path, name):
    update, shape, expected = UPDATES[name]
    manifest = partition_model(tmp_path, build_state_model(update, shape))
    assert get_state_facts(manifest) == [expected]
    assert "kv_cache" not in manifest
    assert manifest["cuda_graph"] == {"allowed": False, "reason": "state 'past' is not updated in place"}


def build_merged_decoder(returns_empty=False, encodes_tokens=False, resets_when_full=False, scales_past=False):
    """A decoder cache and an encoder cache, under an If as Optimum exports them."""
    model = Model()
    tokens, encoded = model.input("batch", 2, "seq", 16), model.input("batch", 2, "encoded", 16)
    past = model.input(*CACHE_SHAPE, name="past.decoder")
    encoder_past = model.input("batch", 2, "encoder_past", 16, name="past.encoder")
    condition = model.input(1, dtype=bool, name="use_cache_branch")
    if resets_when_full:
        condition = model.op("Less", model.op("Shape", past, start=2, end=3), [8])
    later, first = model.body(), model.body()
    unchanged = np.zeros((0, 2, 1, 16), np.float32) if returns_empty else encoder_past
    later.output(concatenate(later, past, tokens), later.op("Identity", unchanged), dtype=np.float32)
    started = first.op("Neg", past if scales_past else tokens)
    first.output(started, first.op("Neg", tokens if encodes_tokens else encoded), dtype=np.float32)
    names = model.op(
        "If", condition, outputs=["present.decoder", "present.encoder"], then_branch=later, else_branch=first
    )
    return model.output(names, dtype=np.float32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [APPENDS, CONSTANT]),
        ({"returns_empty": True}, [APPENDS, CONSTANT]),
        ({"encodes_tokens": True}, [APPENDS, {}]),
        ({"resets_when_full": True}, [{}, {}]),
        ({"scales_past": True}, [{}, {}]),
    ],
)
def test_merged_decoder_is_classified(tmp_path, options, expected):
    assert get_state_facts(partition_model(tmp_path, build_merged_decoder(**options))) == expected


def build_small_decoder(batch_size=None, **options):
    proto = build_decoder(**{"head_count": 4, "kv_head_count": 2, "head_size": 16, "max_length": 64} | options).proto()
    for value in (*proto.graph.input, *proto.graph.output) if batch_size else ():
        value.type.tensor_type.shape.dim[0].dim_value = batch_size
    return proto


DATA = "--mesh", "dp=2", "--strategy", "data"
TENSOR = "--mesh", "tp=2", "--strategy", "tensor"
PIPELINE = "--mesh", "pp=2", "--strategy", "pipeline"
MIXED = "--mesh", "pp=2,dp=2,tp=2", "--strategy", "pp=pipeline,dp=data,tp=tensor"


@pytest.mark.parametrize(
    ("model_options", "options", "allows_capture"),
    [
        ({}, TENSOR, True),
        ({"dtype": np.float16}, TENSOR, True),
        ({"head_count": 6, "kv_head_count": 3}, TENSOR, True),
        ({"kv_head_count": 1}, TENSOR, True),
        ({}, PIPELINE, True),
        ({"batch_size": 2}, DATA, True),
        ({"batch_size": 2}, MIXED, True),
        ({}, DATA, False),  # a shard of a dynamic batch may be empty, which takes an If
        ({}, MIXED, False),
    ],
)
def test_fused_decoder_is_in_place(tmp_path, model_options, options, allows_capture):
    manifest = partition_model(tmp_path, build_small_decoder(**model_options), *options)
    assert get_state_facts(manifest) == [IN_PLACE] * 4
    tokens = {"input": "input_ids", "dim": 1}
    assert manifest["kv_cache"] == {"mask": "attention_mask", "tokens": tokens, "max_length": 64}
    assert manifest["cuda_graph"]["allowed"] == allows_capture, manifest["cuda_graph"]


@pytest.mark.parametrize(
    "options",
    [
        (*TENSOR, "--target", "stages"),
        (*PIPELINE, "--micro-batches", 2, "--dim", "batch=8", "--dim", "seq=64"),
        ("--mesh", "tp=3", "--pin", "past_key_values.*=_,tp,_,_"),  # one rank has no KV head
    ],
)
def test_plan_prevents_in_place_state(tmp_path, options):
    manifest = partition_model(tmp_path, build_small_decoder(), *options)
    assert get_state_facts(manifest) == [APPENDS] * 4
    assert "kv_cache" not in manifest
    assert "cuda_graph" not in manifest if "stages" in options else not manifest["cuda_graph"]["allowed"]


@pytest.mark.parametrize("batch_size", [1, 4])
def test_guarded_rank_decodes_in_one_buffer(tmp_path, batch_size):
    """Rank 0 of a data-parallel plan, whose shard is empty for a `batch_size` of 1, against the original."""
    manifest = partition_model(tmp_path, build_small_decoder(), *DATA, "--split-io")
    rank = onnxruntime.InferenceSession(tmp_path / "ranks" / "rank0.onnx")
    original = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    shard_size, states = batch_size // 2, manifest["state"]
    caches = {state["input"]: np.zeros((batch_size, 2, 0, 16), np.float32) for state in states}
    buffers = [np.zeros((shard_size, 2, 12, 16), np.float32) for _ in states]
    for length in range(1, 4):
        feeds = {"input_ids": np.full((batch_size, 1), length), "attention_mask": np.ones((batch_size, length), int)}
        logits, *presents = original.run(None, feeds | caches)
        caches = dict(zip(caches, presents))
        binding = rank.io_binding()
        for description in manifest["inputs"][:2]:
            feed = feeds[description["name"]]
            binding.bind_cpu_input(description["name"], feed[:shard_size] if description["layout"] else feed)
        for size in manifest["sizes"]:
            binding.bind_cpu_input(size["name"], np.array([feeds[size["input"]].shape[size["dim"]]]))
        binding.bind_output("logits")
        for state, buffer in zip(states, buffers):
            value = onnxruntime.OrtValue.ortvalue_from_numpy(buffer)
            binding.bind_ortvalue_input(state["input"], value)
            binding.bind_ortvalue_output(state["output"], value)
        rank.run_with_iobinding(binding)
        np.testing.assert_allclose(binding.get_outputs()[0].numpy(), logits[:shard_size], atol=1e-4)
        for buffer, present in zip(buffers, presents):
            np.testing.assert_allclose(buffer[:, :, :length], present[:shard_size], atol=1e-4)


class AttentionModel(Model):
    """The inputs of one GroupQueryAttention, which a test may change before `add_attention`."""

    def __init__(self):
        super().__init__()
        self.query = self.input("batch", "seq", 128, name="query")
        self.mask = self.input("batch", "total", dtype=np.int32, name="mask")
        self.last_positions, self.total_length = add_sequence_lengths(self, self.op("Cast", self.mask, to=7))
        self.extra_inputs, self.extra_outputs, self.attributes = {}, [], {}
        self.past_length, self.present_length = "past", "total"

    def add_attention(self, suffix=""):
        names = [f"_key{suffix}", f"_value{suffix}"]
        past = [self.input("batch", 2, self.past_length, 16, name=f"past{name}") for name in names]
        inputs = dict(enumerate((self.query, None, None, *past, self.last_positions, self.total_length)))
        inputs |= self.extra_inputs
        result, *presents = self.op(
            "GroupQueryAttention",
            *(inputs.get(index) for index in range(max(inputs) + 1)),
            outputs=[f"result{suffix}", *(f"present{name}" for name in names), *self.extra_outputs],
            domain=MICROSOFT,
            **{"num_heads": 4, "kv_num_heads": 2} | self.attributes,
        )
        self.output(result, self.extra_outputs, dtype=np.float32)
        for present in presents[:2]:
            declare_output(self, present, ("batch", 2, self.present_length, 16))
        return self


def sum_rows(model, axis=1):
    return model.op("ReduceSum", model.mask, [axis])


# Each returns the members of an AttentionModel to replace.
ATTENTION_VARIANTS = {
    "plain": (lambda m: {}, IN_PLACE),
    "local_window": (lambda m: {"attributes": {"local_window_size": 4, "sliding_window_cache": 0}}, IN_PLACE),
    "head_sink": (lambda m: {"extra_inputs": {11: m.weight(4)}}, IN_PLACE),
    "query_key_norm": (lambda m: {"extra_inputs": {14: m.weight(16), 15: m.weight(16)}}, IN_PLACE),
    "reshaped_sums": (
        lambda m: {"last_positions": m.op("Reshape", m.op("Add", np.int32(-1), sum_rows(m, -1)), [-1])},
        IN_PLACE,
    ),
    "position_ids": (lambda m: {"extra_inputs": {9: m.input("batch", "seq", dtype=np.int64)}}, APPENDS),
    "attention_bias": (lambda m: {"extra_inputs": {10: m.input("batch", 4, "seq", "total")}}, APPENDS),
    "qk_output": (lambda m: {"extra_outputs": ["scores"], "attributes": {"qk_output": 1}}, APPENDS),
    "dynamic_tables": (lambda m: {"extra_inputs": {7: m.input("rows", 8), 8: m.input("rows", 8)}}, APPENDS),
    "other_key_length": (
        lambda m: {"extra_inputs": {0: m.input("batch", "seq", 64)} | dict.fromkeys((1, 2), m.input("batch", "n", 32))},
        APPENDS,
    ),
    "fed_positions": (lambda m: {"last_positions": m.input("batch", dtype=np.int32)}, APPENDS),
    "fed_total": (lambda m: {"total_length": m.input(dtype=np.int32)}, APPENDS),
    "sums_minus_two": (lambda m: {"last_positions": m.op("Sub", sum_rows(m), np.int32(2))}, APPENDS),
    "column_sums": (lambda m: {"last_positions": m.op("Sub", sum_rows(m, 0), np.int32(1))}, APPENDS),
    "total_plus_one": (lambda m: {"total_length": m.op("Add", m.total_length, np.int32(1))}, APPENDS),
    "repeated_query": (lambda m: {"query": concatenate(m, m.query, m.query, axis=1)}, APPENDS),
    "fixed_present": (lambda m: {"present_length": 32}, APPENDS),
    "fixed_past": (lambda m: {"past_length": 32}, {}),
    "shared_buffer": (lambda m: {"present_length": "past"}, {}),
    "sliding_cache": (lambda m: {"attributes": {"local_window_size": 4, "sliding_window_cache": 1}}, {}),
    "bidirectional": (lambda m: {"attributes": {"causal": 0}}, {}),
    "quantized": (lambda m: {"attributes": {"k_quant_type": "PER_TENSOR"}}, {}),
    "unknown_attribute": (lambda m: {"attributes": {"evicts": 1}}, {}),
}


@pytest.mark.parametrize("name", ATTENTION_VARIANTS)
def test_attention_operands_are_allowlisted(tmp_path, name):
    get_members, expected = ATTENTION_VARIANTS[name]
    model = AttentionModel()
    vars(model).update(get_members(model))
    manifest = partition_model(tmp_path, model.add_attention())
    assert get_state_facts(manifest) == [expected] * 2
    kv_cache = {"mask": "mask", "tokens": {"input": "query", "dim": 1}}
    assert manifest.get("kv_cache") == (kv_cache if expected == IN_PLACE else None)
    assert manifest["cuda_graph"]["allowed"] == (expected == IN_PLACE)


def read_size(model, name, dim):
    return model.op("Cast", model.op("Shape", name, start=dim, end=dim + 1), to=TensorProto.FLOAT)


# Each returns another output, and whether the caches stay in place and a substring of cuda_graph's reason.
EXTRA_OUTPUTS = {
    "past_values": (lambda m: m.op("Neg", "past_value"), False, "past_key"),
    "present_values": (lambda m: m.op("Neg", "present_key"), False, "past_key"),
    "past_length": (lambda m: read_size(m, "past_value", 2), False, "past_key"),
    "present_length": (lambda m: read_size(m, "present_key", 2), False, "past_key"),
    "shared_past_length": (lambda m: m.op("Neg", m.input("past")), False, "past_key"),
    "batch_size": (lambda m: read_size(m, "past_key", 0), True, None),
    "row_sums": (lambda m: m.op("Cast", sum_rows(m), to=1), True, None),
    "mask_values": (lambda m: m.op("Cast", m.mask, to=1), True, "if 'mask' were padded"),
    "column_sums": (lambda m: m.op("Cast", sum_rows(m, 0), to=1), True, "if 'mask' were padded"),
    "mask_length": (lambda m: read_size(m, m.mask, 1), True, "if 'mask' were padded"),
    "shared_mask_length": (lambda m: m.op("Neg", m.input("total")), True, "if 'mask' were padded"),
}


@pytest.mark.parametrize("name", EXTRA_OUTPUTS)
def test_other_uses_of_cache_and_mask_are_detected(tmp_path, name):
    add_output, is_in_place, reason = EXTRA_OUTPUTS[name]
    model = AttentionModel().add_attention()
    manifest = partition_model(tmp_path, model.output(add_output(model), dtype=np.float32))
    assert get_state_facts(manifest) == [IN_PLACE if is_in_place else APPENDS] * 2
    assert reason in manifest["cuda_graph"]["reason"] if reason else manifest["cuda_graph"] == {"allowed": True}


def test_mask_length_as_output_prevents_capture(tmp_path):
    model = AttentionModel().add_attention()
    declare_output(model, model.op("Shape", model.mask, outputs=["size"]), element_type=TensorProto.INT64)
    assert partition_model(tmp_path, model)["cuda_graph"]["reason"] == "output 'size' depends on dimension 1 of 'mask'"


@pytest.mark.parametrize(("past_length", "expected"), [("past", APPENDS), ("other_past", IN_PLACE)])
def test_length_shared_with_copied_cache_prevents_in_place_state(tmp_path, past_length, expected):
    model = AttentionModel().add_attention()
    model.past_length, model.extra_inputs = past_length, {10: model.input("batch", 4, "seq", "total")}
    manifest = partition_model(tmp_path, model.add_attention("_biased"))
    assert get_state_facts(manifest) == [expected] * 2 + [APPENDS] * 2


def test_max_length_is_smallest_table(tmp_path):
    model = AttentionModel()
    for row_count in 48, 24, 32:
        model.extra_inputs = dict(zip((7, 8), add_rotary_tables(model, row_count, 16)))
        model.add_attention(str(row_count))
    assert partition_model(tmp_path, model)["kv_cache"]["max_length"] == 24


def add_branch(model, x):
    branches = {name: model.body() for name in ("then_branch", "else_branch")}
    for branch in branches.values():
        branch.output(branch.op("Neg", x), dtype=np.float32)
    return model.op("If", model.input(dtype=bool), **branches)


CAPTURE_CASES = {
    "pointwise": (lambda m, x: m.op("Relu", x), None),
    "dynamic_reshape": (lambda m, x: m.op("Reshape", x, m.op("Shape", m.op("Transpose", x))), None),
    "contrib_operator": (lambda m, x: m.op("FastGelu", x, domain=MICROSOFT), None),
    "inference_dropout": (lambda m, x: m.op("Dropout", x, 0.5, np.bool_(False)), None),
    "training_dropout": (lambda m, x: m.op("Dropout", x, 0.5, np.bool_(True)), "generates random numbers"),
    "random": (lambda m, x: m.op("RandomNormalLike", x), "generates random numbers"),
    "branch": (add_branch, "has a subgraph"),
    "custom_domain": (lambda m, x: m.op("Custom", x, domain="example"), "custom domain"),
    "sequence": (lambda m, x: m.op("ConcatFromSequence", m.op("SplitToSequence", x), axis=0), "numeric tensor"),
    "string": (lambda m, x: cast_through(m, x, TensorProto.STRING, TensorProto.FLOAT), "numeric tensor"),
    "nonzero": (lambda m, x: m.op("Cast", m.op("NonZero", x), to=1), "shape is not determined"),
    "fed_shape": (lambda m, x: m.op("Reshape", x, m.input("n", dtype=np.int64)), "shape is not determined"),
}


@pytest.mark.parametrize("name", CAPTURE_CASES)
def test_capture_obstacle_is_reported(tmp_path, name):
    add_output, reason = CAPTURE_CASES[name]
    model = Model()
    manifest = partition_model(tmp_path, model.output(add_output(model, model.input("batch", 8)), dtype=np.float32))
    assert reason in manifest["cuda_graph"]["reason"] if reason else manifest["cuda_graph"] == {"allowed": True}


def test_training_state_has_no_facts(tmp_path):
    model = Model()
    model.output(model.op("ReduceMean", model.op("MatMul", model.input(4, 8), model.weight(8, 8)), keepdims=0))
    manifest = partition_model(tmp_path, model, "--mesh", 2, "--train", "--optimizer", "sgd")
    assert manifest["state"]
    assert not any(get_state_facts(manifest))
    assert not manifest["cuda_graph"]["allowed"]
