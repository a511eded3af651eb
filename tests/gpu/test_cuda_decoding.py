"""Decoding with the KV cache on the device, against one call of the unpartitioned model on the whole sequence."""

import importlib.util
from functools import partial

import numpy as np
import onnx
import onnxshard
import pytest
from architectures import decoder
from cuda_harness import (
    USES_CUDA,
    assert_replayed,
    count_copied_bytes,
    open_session,
    open_unpartitioned,
    run_in_process,
    trace_device_activity,
)
from fused_decoder import build_decoder
from harness import Plan

MAX_LENGTH = 1024
TOLERANCES = {np.float16: 1e-2, np.float32: 1e-4}  # those of `verify`, as fractions of the largest magnitude
DTYPES = {"tensor(float16)": np.float16, "tensor(float)": np.float32}


def draw_tokens(length, seed=0, batch_size=1):
    return np.random.default_rng(seed).integers(256, size=(batch_size, length))


def build_feeds(session, token_ids, past_length):
    """Returns the inputs of a call. The cache is included only if `past_length` is 0."""
    batch_size, length = token_ids.shape
    feeds = {"input_ids": token_ids}
    for port in session.get_inputs():
        if port.name == "attention_mask":
            feeds[port.name] = np.ones((batch_size, past_length + length), np.int64)
        elif port.name.startswith("past_key_values") and not past_length:
            feeds[port.name] = np.zeros((batch_size, port.shape[1], 0, port.shape[3]), DTYPES[port.type])
    return feeds


def assert_close(actual, expected):
    tolerance = TOLERANCES[expected.dtype.type] * float(np.abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False, strict=True)


class Decoder:
    def __init__(self, directory, model):
        self.directory, self.path = directory, directory / "model.onnx"
        onnx.save(model.proto(), self.path)
        self.reference = open_unpartitioned(self.path, use_tf32=0)

    def partition(self, rank_count, strategy="tensor"):
        output_directory = self.directory / f"{strategy}{rank_count}"
        plan = Plan(onnxshard.partition(self.path, output_directory, rank_count, strategy=strategy, provider="CUDA"))
        assert plan.largest_share("state") <= 0.5 and plan.largest_share("weights") < 0.6
        return output_directory

    def compute_logits(self, token_ids):
        return self.reference.run(["logits"], build_feeds(self.reference, token_ids, 0))[0]


class Sequence:
    """Feeds `token_ids` to one state of `session`, and checks the logits of every call."""

    def __init__(self, model, session, token_ids, state=None):
        self.session, self.token_ids, self.state = session, token_ids, state
        self.expected = model.compute_logits(token_ids)

    def check_call(self, begin, end):
        feeds = build_feeds(self.session, self.token_ids[:, begin:end], begin)
        assert_close(self.session.run(["logits"], feeds, state=self.state)[0], self.expected[:, begin:end])

    def check_steps(self, begin, end):
        for position in range(begin, end):
            self.check_call(position, position + 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Decoder(tmp_path_factory.mktemp("fused"), build_decoder(np.float16, max_length=MAX_LENGTH))


@pytest.fixture
def session(model):
    with open_session(model.partition(2), timeout=20) as opened:
        yield opened


@pytest.mark.parametrize(("rank_count", "strategy"), [(2, "tensor"), (3, "tensor"), (4, "tensor"), (2, "pipeline")])
def test_steps_are_replayed_while_cache_grows(model, rank_count, strategy):
    with open_session(model.partition(rank_count, strategy), timeout=20) as session:
        sequence = Sequence(model, session, draw_tokens(530))
        sequence.check_call(0, 5)
        for prompt_begin, prompt_end, end in (None, 5, 12), (12, 250, 270), (270, 505, 530):
            if prompt_begin:
                sequence.check_call(prompt_begin, prompt_end)
            sequence.check_steps(prompt_end, end)
            assert_replayed(session)


def test_steps_reach_end_of_rotary_table(model, session):
    sequence = Sequence(model, session, draw_tokens(MAX_LENGTH))
    sequence.check_call(0, MAX_LENGTH - 8)
    sequence.check_steps(MAX_LENGTH - 8, MAX_LENGTH)
    assert_replayed(session)


def test_rewind_discards_later_positions(model, session):
    token_ids = draw_tokens(12)
    first = Sequence(model, session, token_ids)
    first.check_call(0, 3)
    first.check_steps(3, 12)
    session.rewind(4)
    Sequence(model, session, np.hstack([token_ids[:, :4], draw_tokens(8, seed=1)])).check_steps(4, 12)
    assert_replayed(session)


def test_interleaved_states_are_independent(model, session):
    sequences = [Sequence(model, session, draw_tokens(20, seed), session.new_state()) for seed in range(3)]
    for index, sequence in enumerate(sequences):
        sequence.check_call(0, 2 + index)
    for step in range(6):
        for index, sequence in enumerate(sequences):
            sequence.check_steps(2 + index + step, 3 + index + step)
    assert_replayed(session)
    assert [sequence.state.length for sequence in sequences] == [8, 9, 10]
    sequences[0].state.close()
    sequences[1].state.rewind(5)
    sequences[1].check_steps(5, 20)
    sequences[2].check_steps(10, 20)


def test_batch_rows_have_different_lengths(model, session):
    """The prompts are padded on the right, and each row appends after its own last token."""
    token_ids, lengths, rows = draw_tokens(12, batch_size=3), np.array([6, 2, 4]), np.arange(3)
    expected = model.compute_logits(token_ids)
    mask = (np.arange(6) < lengths[:, None]).astype(np.int64)
    (logits,) = session.run(["logits"], build_feeds(session, token_ids[:, :6] * mask, 0) | {"attention_mask": mask})
    assert_close(logits[mask == 1], expected[:, :6][mask == 1])
    for step in range(6):
        mask = np.hstack([mask, np.ones((3, 1), np.int64)])
        feeds = {"input_ids": token_ids[rows, lengths + step][:, None], "attention_mask": mask}
        assert_close(session.run(["logits"], feeds)[0][:, 0], expected[rows, lengths + step])
    assert_replayed(session)


def test_failed_call_leaves_state_unchanged(model, session):
    sequence = Sequence(model, session, draw_tokens(14), session.new_state())
    sequence.check_call(0, 3)
    sequence.check_steps(3, 8)
    with pytest.raises(onnxshard.Error, match=f"cos_cache|{MAX_LENGTH}"):
        session.run(["logits"], build_feeds(session, draw_tokens(MAX_LENGTH, seed=1), 8), state=sequence.state)
    assert sequence.state.length == 8
    sequence.check_steps(8, 14)
    assert_replayed(session)


def test_saved_cache_is_restored_on_other_ranks(model, session, tmp_path):
    sequence = Sequence(model, session, draw_tokens(14))
    sequence.check_call(0, 3)
    sequence.check_steps(3, 8)
    session.save(tmp_path / "cache.safetensors")
    sequence.check_steps(8, 14)
    with open_session(model.partition(4), timeout=20) as other_session:
        for target in (session, other_session):
            restored = Sequence(model, target, sequence.token_ids, target.new_state())
            target.restore(tmp_path / "cache.safetensors", state=restored.state)
            assert restored.state.length == 8
            restored.check_steps(8, 14)
            assert_replayed(target)


def test_requested_cache_has_no_spare_capacity(model, session):
    token_ids = draw_tokens(9)
    sequence = Sequence(model, session, token_ids)
    sequence.check_call(0, 3)
    sequence.check_steps(3, 8)
    expected = model.reference.run(None, build_feeds(model.reference, token_ids, 0))
    for actual, present in zip(
        session.run(None, build_feeds(session, token_ids[:, 8:], 8))[1:], expected[1:], strict=True
    ):
        assert_close(actual, present)


def decode_with_concat_cache(directory):
    model = Decoder(directory, decoder())
    with open_session(model.partition(2), timeout=20) as session:
        sequence = Sequence(model, session, draw_tokens(12, batch_size=2))
        sequence.check_call(0, 4)
        sequence.check_steps(4, 12)
        return session.cuda_graph_status


def test_concat_cache_decodes_without_cuda_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # read when cuBLAS loads, hence the new process
    status = run_in_process(decode_with_concat_cache, tmp_path)
    assert status.startswith("not used: ") and status.removeprefix("not used: ").strip()


def measure_step_transfers(directory):
    """Returns, for a GroupQueryAttention and a Concat cache, the bytes that one step uploads, downloads and returns."""
    trace_device_activity(lambda: None)
    results = []
    for name, model in ("fused", build_decoder(np.float16)), ("concat", decoder()):
        onnxshard.partition(model.proto(), directory / name, 2, strategy="tensor", provider="CUDA")
        with open_session(directory / name, timeout=20) as session:
            session.run(["logits"], build_feeds(session, draw_tokens(200), 0))
            for position in range(200, 204):
                (logits,) = session.run(["logits"], build_feeds(session, draw_tokens(1), position))
            events = trace_device_activity(partial(session.run, ["logits"], build_feeds(session, draw_tokens(1), 204)))
        assert not USES_CUDA or events, "the profiler recorded nothing"
        results.append((count_copied_bytes(events, "HtoD"), count_copied_bytes(events, "DtoH"), logits.nbytes))
    return results


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch's profiler")
def test_step_does_not_copy_cache_to_or_from_host(tmp_path):
    """Either cache has 400 KiB per layer, and one rank's shard of one of its tensors 100 KiB."""
    for uploaded_bytes, downloaded_bytes, logits_bytes in run_in_process(measure_step_transfers, tmp_path):
        assert uploaded_bytes <= 16 << 10 and downloaded_bytes <= logits_bytes + 1024
