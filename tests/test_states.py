"""A `Session`'s states, against ONNX Runtime on the unpartitioned model with an explicit past."""

import ctypes
import gc
import json
import shutil
import signal
import threading
from dataclasses import dataclass, field
from unittest import mock

import architectures
import numpy as np
import onnx
import onnxruntime
import onnxshard
import pytest
from fused_decoder import build_decoder
from harness import Model, Plan
from test_python import under_mpirun

pytestmark = pytest.mark.in_python
MAX_LENGTH, VOCABULARY_SIZE, KV_HEAD_COUNT, HEAD_SIZE = 600, 96, 4, 16


class Decoder:
    """A model, its reference session and its partitions. The cache is GroupQueryAttention's if `is_fused`."""

    def __init__(self, directory, is_fused):
        if is_fused:
            model = build_decoder(head_size=HEAD_SIZE, vocabulary_size=VOCABULARY_SIZE, max_length=MAX_LENGTH)
        else:
            model = architectures.decoder(head=HEAD_SIZE, hidden=128, vocabulary=VOCABULARY_SIZE)
        self.path, self.is_fused = directory / "model.onnx", is_fused
        onnx.save(model.proto(), self.path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.reference = onnxruntime.InferenceSession(self.path, options)
        self.past_names = [port.name for port in self.reference.get_inputs() if port.name.startswith("past")]

    def partition(self, strategy="tensor", rank_count=2):
        directory = self.path.with_name(f"{strategy}{rank_count}")
        if not directory.exists():
            plan = Plan(onnxshard.partition(self.path, directory, rank_count, strategy=strategy, dim={"batch": 4}))
            assert plan.largest_share("state") <= 0.5 and plan.largest_share("work") < 0.65
            entries = json.loads((directory / "manifest.json").read_text())["state"]
            assert [entry.get("in_place", False) for entry in entries] == [self.is_fused] * len(self.past_names)
        return directory

    def open_session(self, *plan):
        return onnxshard.Session(self.partition(*plan), threads=1, timeout=60)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return Decoder(tmp_path_factory.mktemp("fused"), is_fused=True)


@pytest.fixture(scope="module")
def concat(tmp_path_factory):
    return Decoder(tmp_path_factory.mktemp("concat"), is_fused=False)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-4, equal_nan=False, strict=True)


def read_checkpoint(path):
    """Returns the float32 tensors of a safetensors file."""
    data = path.read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(data[header_end:][slice(*entry["data_offsets"])], np.float32).reshape(entry["shape"])
        for name, entry in json.loads(data[8:header_end]).items()
        if name != "__metadata__"
    }


def interrupt_after(owner, name):
    """Patches the function `name` of `owner` to raise KeyboardInterrupt once it has run."""
    function = getattr(owner, name)

    def call_and_interrupt(*arguments):
        function(*arguments)
        raise KeyboardInterrupt

    return mock.patch.object(owner, name, call_and_interrupt)


@dataclass
class Call:
    token_ids: np.ndarray
    mask: np.ndarray
    past: list | None = None  # None continues from the state


@dataclass
class Sequence:
    """One state of `session`, and the explicit past that it must be equivalent to."""

    decoder: Decoder
    session: onnxshard.Session
    state: onnxshard.State | None = None
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    past: list = field(default_factory=list)
    row_lengths: np.ndarray | None = None  # the positions of each row that are not padding
    is_resident: bool = False
    is_restored: bool = False  # and not run since

    @property
    def length(self):
        return self.past[0].shape[2]

    def draw_tokens(self, batch_size, token_count):
        return self.rng.integers(VOCABULARY_SIZE, size=(batch_size, token_count))

    def draw_past(self, batch_size, length):
        shape = batch_size, KV_HEAD_COUNT, length, HEAD_SIZE
        return [self.rng.standard_normal(shape, np.float32) for _ in self.decoder.past_names]

    def build_prompt(self, token_count, batch_size=1, is_ragged=False):
        lengths = np.full(batch_size, token_count)
        if is_ragged:
            lengths[1:] = self.rng.integers(1, token_count + 1, batch_size - 1)
        mask = np.arange(token_count) < self.rng.permutation(lengths)[:, None]
        return Call(self.draw_tokens(batch_size, token_count), mask, self.draw_past(batch_size, 0))

    def build_continuation(self, token_count=1):
        mask = np.arange(self.length) < self.row_lengths[:, None]
        mask = np.pad(mask, [(0, 0), (0, token_count)], constant_values=True)
        return Call(self.draw_tokens(len(mask), token_count), mask)

    def build_step_on_past(self, batch_size, length, spare_length=0):
        mask = np.ones((batch_size, length + 1), bool)
        return Call(self.draw_tokens(batch_size, 1), mask, self.draw_past(batch_size, length + spare_length))

    def build_feeds(self, call, default_past=()):
        feeds = {"input_ids": call.token_ids} | dict(zip(self.decoder.past_names, call.past or default_past))
        return feeds | {"attention_mask": call.mask.astype(np.int64)} if self.decoder.is_fused else feeds

    def run(self, call, output_names=("logits",)):
        return self.session.run(output_names, self.build_feeds(call), state=self.state)

    def check_call(self, call, present_count=0):
        """Compares the logits and the first `present_count` presents."""
        expected_logits, *presents = self.decoder.reference.run(None, self.build_feeds(call, self.past))
        logits, *actual = self.run(call, [port.name for port in self.session.get_outputs()[: 1 + present_count]])
        self.past, self.row_lengths, self.is_resident = presents, call.mask.sum(1), not present_count
        self.is_restored = False
        is_token = np.arange(logits.shape[1]) < self.row_lengths[:, None]  # false in the padding of a prompt
        assert_close(logits[is_token], expected_logits[is_token])
        self.check_presents(actual)

    def check_presents(self, presents):
        """GroupQueryAttention's output is unspecified in a prompt's padding, and so is the next layer's cache."""
        is_token = (np.arange(self.length) < self.row_lengths[:, None])[:, None, :, None]
        for actual, expected in zip(presents, self.past):
            assert actual.shape == expected.shape
            is_specified = is_token | (expected == 0)
            assert_close(actual[is_specified], expected[is_specified])

    def check_length(self):
        expected = (self.length if self.is_resident else None) if self.past else 0
        assert (self.state or self.session).length == expected

    def check_saved_cache(self, path):
        self.session.save(path, state=self.state)
        tensors = read_checkpoint(path)
        self.check_presents([tensors[name] for name in self.decoder.past_names])

    def rewind(self, length):
        self.session.rewind(length, state=self.state)
        self.past = [np.ascontiguousarray(tensor[:, :, :length]) for tensor in self.past]
        self.row_lengths = np.minimum(self.row_lengths, length)


def draw_call(sequence):
    """Returns the kind of a random call that is valid on `sequence`, and the call."""
    rng = sequence.rng
    # The long inputs end just below the first capacity of 256.
    batch_size, count = rng.choice([1, 1, 2, 3]), rng.choice([2, 3, 5, 7, 7, 9, 253, 255])
    kinds = ["prompt", "explicit past"] + ["ragged prompt", "preallocated past"] * sequence.decoder.is_fused
    if sequence.past and sequence.length + count < MAX_LENGTH - 8:
        kinds += ["step"] * 12 + ["holes", "short mask", "long mask"] * sequence.decoder.is_fused
        if len(sequence.row_lengths) == 1 or not sequence.decoder.is_fused:  # a limit of GroupQueryAttention
            kinds += ["continuation"] * 5
    kind = str(rng.choice(kinds))
    if kind.endswith("prompt"):
        return kind, sequence.build_prompt(count, batch_size, is_ragged=kind == "ragged prompt")
    if kind.endswith("past"):
        return kind, sequence.build_step_on_past(batch_size, count, 6 * (kind == "preallocated past"))
    call = sequence.build_continuation(count if kind == "continuation" else 1)
    if kind == "holes":
        call.mask[:, :-1] &= rng.random(call.mask[:, :-1].shape) < 0.7
    elif kind == "short mask":
        call.mask = call.mask[:, min(2, sequence.length) :]
    elif kind == "long mask":
        call.mask = np.pad(call.mask, [(0, 0), (0, 3)])
    return kind, call


def apply_random_operation(sequence, sequences, checkpoint_path):
    """Returns the name of the operation."""
    rng, session = sequence.rng, sequence.session
    operations = ["call"] * 10 + ["fetch presents", "failure", "interrupt run", "interrupt decoding"]
    operations += ["rewind", "rewind"] * sequence.is_resident
    operations += ["save and restore"] * (sequence.is_resident and not sequence.is_restored)
    operations += ["close"] * (sequence.state is not None and rng.random() < 0.5)
    operation, (kind, call) = str(rng.choice(operations)), draw_call(sequence)
    if operation == "call":
        sequence.check_call(call)
        return kind
    if operation == "fetch presents":
        sequence.check_call(call, present_count=rng.choice([1, len(session.state)]))
    elif operation == "failure":
        call.token_ids[-1, -1] = VOCABULARY_SIZE
        with pytest.raises(onnxshard.Error, match="Gather"):
            sequence.run(call)
    elif operation.startswith("interrupt"):
        target = (session._library, "osh_session_run") if operation == "interrupt run" else (session, "_decode")
        with interrupt_after(*target), pytest.raises(KeyboardInterrupt):
            sequence.run(call, ["logits"] if rng.random() < 0.7 else None)
    elif operation == "rewind":
        sequence.rewind(rng.choice([rng.integers(sequence.length + 1), max(sequence.length - 1, 0)]))
    elif operation == "save and restore":
        sequence.check_saved_cache(checkpoint_path)
        target = sequences[rng.integers(len(sequences))]
        session.restore(checkpoint_path, state=target.state)
        target.past, target.row_lengths = sequence.past, sequence.row_lengths
        target.is_resident = target.is_restored = True
    else:
        sequence.state.close()
        sequence.state, sequence.past, sequence.is_resident = session.new_state(), [], False
    return operation


@pytest.mark.parametrize(
    ("cache", "strategy", "rank_count", "seed"),
    [
        ("fused", "tensor", 2, 0),
        ("fused", "tensor", 3, 1),
        ("fused", "data", 2, 2),
        ("fused", "pipeline", 2, 3),
        ("concat", "tensor", 2, 4),
        ("concat", "data", 2, 5),
        ("concat", "pipeline", 2, 6),
    ],
)
def test_random_operations_match_explicit_past(request, tmp_path, cache, strategy, rank_count, seed):
    decoder, rng, path = request.getfixturevalue(cache), np.random.default_rng(seed), tmp_path / "cache.safetensors"
    with decoder.open_session(strategy, rank_count) as session:
        sequences = [Sequence(decoder, session, state, rng) for state in (None, *(session.new_state() for _ in "ab"))]
        for _ in range(150 if decoder.is_fused else 40):
            index = rng.integers(len(sequences))
            print(index, apply_random_operation(sequences[index], sequences, path))  # shown after a failure
            for sequence in sequences:
                sequence.check_length()
            if sequences[index].is_resident and not sequences[index].is_restored and rng.random() < 0.15:
                sequences[index].check_saved_cache(path)


@pytest.mark.parametrize("plan", [("tensor", 3), ("data", 2), ("pipeline", 2)], ids=lambda plan: plan[0])
def test_cache_grows_to_max_length(fused, tmp_path, plan):
    with fused.open_session(*plan) as session:
        sequence = Sequence(fused, session)
        sequence.check_call(sequence.build_prompt(3))
        for boundary in 256, 512, MAX_LENGTH - 2:
            sequence.check_call(sequence.build_continuation(boundary - 2 - sequence.length))
            for _ in range(4):
                with interrupt_after(session, "_decode"), pytest.raises(KeyboardInterrupt):
                    sequence.run(sequence.build_continuation())
                sequence.check_call(sequence.build_continuation())
        with pytest.raises(onnxshard.Error, match="GroupQueryAttention"):
            sequence.run(sequence.build_continuation())
        assert session.length == MAX_LENGTH
        sequence.check_saved_cache(tmp_path / "cache.safetensors")
        sequence.rewind(MAX_LENGTH - 1)
        sequence.check_call(sequence.build_continuation(), present_count=4)


def test_rewound_nan_does_not_reach_later_steps(fused):
    with fused.open_session() as session:
        sequence = Sequence(fused, session)
        call = sequence.build_step_on_past(2, 9)
        for tensor in call.past:
            tensor[:, :, 5:] = np.nan
        sequence.run(call)
        sequence.past, sequence.row_lengths = call.past, np.array([9, 9])
        sequence.rewind(5)
        for present_count in 0, 0, 4:
            sequence.check_call(sequence.build_continuation(), present_count)


def test_interrupted_step_leaves_padding_unchanged(fused, tmp_path):
    """The shorter row appends at a position below the cache's length."""
    with fused.open_session() as session:
        sequence = Sequence(fused, session)
        prompt = sequence.build_prompt(5, batch_size=2)
        prompt.mask[1, 2:] = False
        sequence.check_call(prompt)
        for _ in range(2):  # the first step after a padded prompt is not in place
            sequence.check_call(sequence.build_continuation())
        with interrupt_after(session, "_decode"), pytest.raises(KeyboardInterrupt):
            sequence.run(sequence.build_continuation())
        sequence.check_saved_cache(tmp_path / "cache.safetensors")


def restore_own_checkpoint(sequence, path):
    sequence.check_call(sequence.build_prompt(4))
    sequence.session.save(path)
    sequence.session.restore(path)


def test_restored_state_is_saved(fused, tmp_path):
    with fused.open_session() as session:
        sequence = Sequence(fused, session)
        restore_own_checkpoint(sequence, tmp_path / "full.safetensors")
        sequence.rewind(3)
        sequence.check_saved_cache(tmp_path / "truncated.safetensors")


def test_checkpoint_is_superseded_by_a_call_that_fetches_presents(fused, tmp_path):
    with fused.open_session() as session:
        sequence = Sequence(fused, session)
        restore_own_checkpoint(sequence, tmp_path / "cache.safetensors")
        sequence.check_call(sequence.build_prompt(7), present_count=4)
        sequence.check_length()
        with pytest.raises(onnxshard.Error, match="kept no state"):
            session.rewind(3)


def copy_without_state_keys(directory, output_directory, *keys):
    shutil.copytree(directory, output_directory)
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["state"] = [{key: entry[key] for key in entry.keys() - keys} for entry in manifest["state"]]
    (output_directory / "manifest.json").write_text(json.dumps(manifest))
    return output_directory


class MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    )


def measure_used_bytes():
    """Returns the bytes allocated with malloc, which unlike the resident size exclude the allocator's free lists."""
    gc.collect()
    library = ctypes.CDLL(None)
    library.mallinfo2.restype = MallocInfo
    info = library.mallinfo2()
    return info.uordblks + info.hblkhd


def test_steps_allocate_no_second_cache(fused, tmp_path):
    """The control is the same partition without `in_place`, whose steps hold both a past and a present."""
    growth = []
    for directory in fused.partition(), copy_without_state_keys(fused.partition(), tmp_path / "copied", "in_place"):
        with onnxshard.Session(directory, threads=1) as session:
            sequence = Sequence(fused, session)
            call = sequence.build_step_on_past(32, 500)
            sequence.run(call)
            baseline = measure_used_bytes()
            for length in range(502, 508):
                sequence.run(Call(call.token_ids, np.ones((32, length))))
            growth.append((measure_used_bytes() - baseline) / sum(tensor.nbytes for tensor in call.past))
    assert growth[0] < 0.25 and growth[1] > 0.75


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "collected"])
def test_freed_states_return_their_memory(fused, is_closed):
    with fused.open_session() as session:
        sequence = Sequence(fused, session)
        call = sequence.build_step_on_past(16, 500)
        cache_bytes, feeds = sum(tensor.nbytes for tensor in call.past), sequence.build_feeds(call)
        sequence.run(call)
        baseline, states = measure_used_bytes(), [session.new_state() for _ in range(4)]
        for index in range(4):
            session.run(["logits"], feeds, state=states[index])
        assert measure_used_bytes() - baseline > 3.5 * cache_bytes
        for index in range(4 * is_closed):
            states[index].close()
        if not is_closed:
            states.clear()
            assert session.length == 501  # the next call frees them
        assert measure_used_bytes() - baseline < 0.5 * cache_bytes


def test_invalid_rewind_leaves_state_unchanged(fused):
    with fused.open_session() as session:
        sequence = Sequence(fused, session, session.new_state())
        with pytest.raises(onnxshard.Error, match="kept no state"):
            sequence.state.rewind(0)
        sequence.check_call(sequence.build_prompt(4))
        for length, error_type, message in [
            (5, onnxshard.Error, "length 5: it must be from 0 to 4"),
            (-1, onnxshard.Error, "length -1: it must be from 0 to 4"),
            (2**32 + 1, onnxshard.Error, "from 0 to 4"),
            (2**64 + 1, ValueError, "64 bits"),
            (1.0, TypeError, "integer"),
        ]:
            with pytest.raises(error_type, match=message):
                sequence.state.rewind(length)
        sequence.check_call(sequence.build_continuation(), present_count=4)
        with pytest.raises(onnxshard.Error, match="kept no state"):
            sequence.state.rewind(2)
        sequence.check_call(sequence.build_continuation())


def test_rewind_needs_append_axis(concat, tmp_path):
    with onnxshard.Session(copy_without_state_keys(concat.partition(), tmp_path / "ranks", "append_axis")) as session:
        sequence = Sequence(concat, session)
        sequence.check_call(sequence.build_prompt(4))
        assert session.length is None
        with pytest.raises(onnxshard.Error, match="does not say that state 'past_key_values.0.key' grows"):
            session.rewind(2)
        sequence.check_call(sequence.build_continuation())


def test_recurrent_state_is_undone_but_not_rewound(tmp_path):
    model = Model()
    model.output(model.op("Add", model.input(4, 3, name="x"), model.input(4, 3, name="past"), outputs=["present"]))
    model.output(model.op("Neg", "present", outputs=["y"]))
    assert Plan(onnxshard.partition(model.proto(), tmp_path / "ranks", 2, strategy="data")).split_ops["Add"]
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    with onnxshard.Session(tmp_path / "ranks") as session:
        session.run(["y"], {"x": x, "past": x})
        assert session.length is None
        with pytest.raises(onnxshard.Error, match="cannot rewind.*'past'"):
            session.rewind(0)
        with interrupt_after(session, "_decode"), pytest.raises(KeyboardInterrupt):
            session.run(["y"], {"x": x})
        assert_close(session.run(["y"], {"x": x})[0], -3 * x)


def test_closed_and_foreign_states_are_rejected(fused, tmp_path):
    with fused.open_session() as session, fused.open_session() as other_session:
        sequence, foreign = Sequence(fused, session), other_session.new_state()
        call = sequence.build_prompt(3)
        sequence.check_call(call)
        with session.new_state() as closed:
            session.run(["logits"], sequence.build_feeds(call), state=closed)
        closed.close()
        for state, error_type, message in (closed, onnxshard.Error, "closed"), (foreign, ValueError, "another session"):
            for method, *arguments in [
                (session.run, ["logits"], sequence.build_feeds(call)),
                (session.rewind, 0),
                (session.save, tmp_path / "cache"),
                (session.restore, tmp_path / "cache"),
            ]:
                with pytest.raises(error_type, match=message):
                    method(*arguments, state=state)
        sequence.check_call(sequence.build_continuation())
    with pytest.raises(onnxshard.Error, match="session is closed"):
        foreign.rewind(0)
    foreign.close()


def test_sigint_during_run_leaves_state_unchanged(fused):
    """The sender can run once ctypes releases the GIL. It is joined inside `run`, so the signal never comes later."""
    with fused.open_session() as session:
        sequence, started = Sequence(fused, session), threading.Event()
        sequence.check_call(sequence.build_prompt(3))
        run = session._library.osh_session_run

        def send_sigint():
            started.wait()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        def run_with_sigint(*arguments):
            started.set()
            error = run(*arguments)
            sender.join()
            return error

        sender = threading.Thread(target=send_sigint, daemon=True)
        sender.start()
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            patch = mock.patch.object(session._library, "osh_session_run", run_with_sigint)
            with patch, pytest.raises(KeyboardInterrupt):
                sequence.run(sequence.build_continuation(500))
        finally:
            signal.signal(signal.SIGINT, previous_handler)
        sequence.check_length()
        sequence.check_call(sequence.build_continuation(), present_count=4)


def check_states_in_lockstep(directory):
    """Runs in each process of an MPI job, with the same seed."""
    decoder = mock.Mock(is_fused=True, reference=onnxruntime.InferenceSession(directory / "model.onnx"))
    with onnxshard.Session(directory / "ranks", threads=1, timeout=20) as session:
        decoder.past_names, rng = list(session.state), np.random.default_rng(7)
        sequences = [Sequence(decoder, session, state, rng) for state in (None, session.new_state())]
        for _ in range(80):
            apply_random_operation(sequences[rng.integers(2)], sequences, directory / "cache.safetensors")
            for sequence in sequences:
                sequence.check_length()
        sequences[1].check_call(sequences[1].build_prompt(4))
        with pytest.raises(onnxshard.Error, match="from 0 to 4"):
            sequences[1].rewind(5)
        sequences[1].check_call(sequences[1].build_continuation())


def test_states_under_mpirun(fused, tmp_path):
    shutil.copytree(fused.partition(), tmp_path / "ranks")
    shutil.copy(fused.path, tmp_path)
    body = """
        import pathlib, test_states
        test_states.check_states_in_lockstep(pathlib.Path.cwd())
    """
    result = under_mpirun(tmp_path / "ranks", body)
    assert not result.returncode and not result.stderr, result.stderr
