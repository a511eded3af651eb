"""Runs a decoder with GroupQueryAttention for one sequence, unpartitioned or on ranks, behind one interface."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import measure
import numpy as np
import onnxruntime
from numpy.typing import NDArray

Array = NDArray[Any]
Decoder = Callable[[Array, int], Array]
"""Takes token IDs of shape [1, length] and the number of cached positions to keep, and returns the logits."""

DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
WARMUP_STEP_COUNT = 4


def allocate_cache(session: Any, capacity: int) -> dict[str, Array]:
    return {
        port.name: np.zeros((1, port.shape[1], capacity, port.shape[3]), DTYPES[port.type])
        for port in session.get_inputs()
        if port.name.startswith("past_key_values")
    }


class PreallocatedDecoder:
    """ONNX Runtime as onnxruntime-genai drives it: one buffer of `capacity` positions is bound as past and present.

    With `graph_id`, a step replays the CUDA graph of that ID, so its mask is padded to `capacity`.
    """

    def __init__(self, session: Any, capacity: int, device: str = "cpu", graph_id: int | None = None) -> None:
        self.session, self.capacity, self.device, self.graph_id = session, capacity, device, graph_id
        self.binding = session.io_binding()
        # IOBinding does not keep these alive, and on the CPU they borrow the memory of their numpy arrays.
        self.cache = {name: self.upload(array) for name, array in allocate_cache(session, capacity).items()}
        self.buffers: dict[int, dict[str, Any]] = {}  # by token count, since a CUDA graph needs fixed addresses
        for name, value in self.cache.items():
            self.binding.bind_ortvalue_input(name, value)
            self.binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)
        self.logits_port = next(port for port in session.get_outputs() if port.name == "logits")

    def upload(self, array: Array) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array, self.device, 0)

    def compute_logits(self, token_ids: Array, past_length: int) -> Any:
        """Returns the logits as an OrtValue on the device."""
        length = token_ids.shape[1]
        is_captured = self.graph_id is not None and length == 1
        if length not in self.buffers:
            logits_shape = 1, length, self.logits_port.shape[2]
            logits = onnxruntime.OrtValue.ortvalue_from_shape_and_type(
                logits_shape, DTYPES[self.logits_port.type], self.device, 0
            )
            self.buffers[length] = {"logits": logits}
        buffers, total_length = self.buffers[length], past_length + length
        mask = np.arange(self.capacity if is_captured else total_length) < total_length
        for name, array in ("input_ids", token_ids.copy()), ("attention_mask", mask.astype(np.int64)[None]):
            if is_captured and name in buffers:
                buffers[name].update_inplace(array)
            else:
                buffers[name] = self.upload(array)
            self.binding.bind_ortvalue_input(name, buffers[name])
        self.binding.bind_ortvalue_output("logits", buffers["logits"])
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(self.graph_id if is_captured else -1))
        self.session.run_with_iobinding(self.binding, options)
        return buffers["logits"]

    def __call__(self, token_ids: Array, past_length: int) -> Array:
        """On the CPU the result is a view, which the next call overwrites."""
        return self.compute_logits(token_ids, past_length).numpy()


class PartitionedDecoder:
    """An `onnxshard.Session` whose cache stays in its ranks."""

    def __init__(self, session: Any) -> None:
        self.session, self.length = session, 0

    def __call__(self, token_ids: Array, past_length: int) -> Array:
        total_length = past_length + token_ids.shape[1]
        feeds = {"input_ids": token_ids, "attention_mask": np.ones((1, total_length), np.int64)}
        if not self.length:
            feeds |= allocate_cache(self.session, 0)
        elif past_length != self.length:
            self.session.rewind(past_length)
        (logits,) = self.session.run(["logits"], feeds)
        self.length = total_length
        return logits


def draw_tokens(length: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).integers(1000, size=(1, length))


def time_steps(decoder: Decoder, context_length: int, step_count: int) -> float:
    """Returns the median seconds of `step_count` steps after the first `context_length` cached positions."""
    token_ids = draw_tokens(WARMUP_STEP_COUNT + step_count, seed=1)
    calls = [partial(decoder, token_ids[:, [index]], context_length + index) for index in range(token_ids.shape[1])]
    return statistics.median([measure.seconds(call) for call in calls][WARMUP_STEP_COUNT:])


def compute_relative_error(actual: Array, expected: Array) -> float:
    """Returns the largest difference, as a fraction of the largest magnitude in `expected`."""
    return float(np.abs(actual.astype(np.float32) - expected).max() / np.abs(expected).max())
