"""A float16 Llama and small collectives on one GPU. Every measurement runs in a process of its own.

sections:
  shared     2 ranks that share the GPU, against the unpartitioned model with a preallocated cache and a CUDA graph
  allreduce  the latency of a captured AllReduce
  transfers  the bytes that one step copies between host and device, and its longest kernels (needs PyTorch)
  isolated   one rank of several, timed alone, against the preset's prediction; and the projected speed-up
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import cuda_harness
import harness
import measure
import numpy as np
import onnxshard
from cuda_harness import USES_CUDA, open_session, run_in_process
from decoders import (
    WARMUP_STEP_COUNT,
    Array,
    Decoder,
    PartitionedDecoder,
    PreallocatedDecoder,
    compute_relative_error,
    draw_tokens,
    time_steps,
)
from isolated_rank import isolate_first_rank
from llama import CONFIGS, write_llama
from rank_folders import Graph, declare, on, port, write_folder

STEP_COUNT = 40
PROMPT_COUNT = 3
CHAIN_LENGTHS = 200, 1200
ALL_REDUCE_BYTES = 8 << 10, 16 << 10, 256 << 10, 2 << 20
SHARED_MEMORY, MIN_FREE_BYTES = "/dev/shm", 50e9  # the 8B model and two partitions of it


class Call(NamedTuple):
    token_count: int
    past_length: int

    def __str__(self) -> str:
        return f"a step after {self.past_length} tokens" if self.past_length else f"a prompt of {self.token_count}"


class Timing(NamedTuple):
    seconds: float
    last_logits: Array
    graph_status: str


def time_decoder(
    decoder: Decoder, context_length: int, is_prompt_timed: bool, get_status: Callable[[], str]
) -> dict[Call, Timing]:
    """Times steps after a prompt of `context_length` tokens, and with `is_prompt_timed` the prompt too."""
    prompt, token, prompt_seconds = draw_tokens(context_length), draw_tokens(1), []
    for _ in range(1 + PROMPT_COUNT * is_prompt_timed):
        start = time.perf_counter()
        logits = decoder(prompt, 0)
        prompt_seconds.append(time.perf_counter() - start)
        prompt_logits, prompt_status = logits[0, -1].copy(), get_status()
        del logits
        decoder(token, context_length)  # a prompt that directly followed an equal one would be captured
    step_seconds = time_steps(decoder, context_length, STEP_COUNT)
    step_logits = decoder(token, context_length + WARMUP_STEP_COUNT + STEP_COUNT)[0, -1].copy()
    timings = {Call(1, context_length): Timing(step_seconds, step_logits, get_status())}
    if is_prompt_timed:
        timings[Call(context_length, 0)] = Timing(statistics.median(prompt_seconds[1:]), prompt_logits, prompt_status)
    return timings


def time_unpartitioned(model_path: Path, contexts: list[int]) -> dict[Call, Timing]:
    session = cuda_harness.open_unpartitioned(model_path, enable_cuda_graph=1)
    device, spare_length = "cuda" if USES_CUDA else "cpu", WARMUP_STEP_COUNT + STEP_COUNT + 1
    decoders = [
        PreallocatedDecoder(session, length + spare_length, device, graph_id if USES_CUDA else None)
        for graph_id, length in enumerate(contexts, 1)
    ]
    timings: dict[Call, Timing] = {}
    for decoder, length in zip(decoders, contexts):
        timings |= time_decoder(decoder, length, length == contexts[-1], str)
    seconds = measure.median_call(partial(decoders[-1].compute_logits, draw_tokens(contexts[-1]), 0), PROMPT_COUNT)
    print(
        f" unpartitioned, {Call(contexts[-1], 0)} with its logits left on the device: {1e3 * seconds:.2f} ms",
        flush=True,
    )
    return timings


def time_partitioned(directory: Path, contexts: list[int]) -> dict[Call, Timing]:
    timings: dict[Call, Timing] = {}
    with open_session(directory, devices=1, timeout=60) as session:
        decoder = PartitionedDecoder(session)
        for length in contexts:
            timings |= time_decoder(decoder, length, length == contexts[-1], lambda: session.cuda_graph_status)
    return timings


def write_all_reduce_chain(directory: Path, rank_count: int, chain_length: int) -> Path:
    graphs = [Graph([declare("x", shape=["n"])]) for _ in range(rank_count)]
    for graph in graphs:
        x = "x"
        for index in range(chain_length):
            name = "y" if index == chain_length - 1 else None
            x = graph.collective("AllReduce", x, id=index, group=range(rank_count), op="sum", out=name)
    graphs[0].outputs.append(declare("y"))
    ports = [port("x", shape=["n"])], [port("y", layout=[on(0)])]
    return write_folder(directory, graphs, *ports, **cuda_harness.ALLOW_CUDA_GRAPH)


def report_all_reduces(parent_directory: Path, rank_count: int) -> None:
    """The difference between a long and a short chain excludes the launch, the upload and the download."""
    call_seconds: dict[int, list[float]] = {byte_count: [] for byte_count in ALL_REDUCE_BYTES}
    statuses = set()
    for length in CHAIN_LENGTHS:
        directory = write_all_reduce_chain(parent_directory / f"chain{rank_count}x{length}", rank_count, length)
        with open_session(directory, devices=1, timeout=20) as session:
            for byte_count, seconds in call_seconds.items():
                call = partial(session.run, None, {"x": np.zeros(byte_count // 4, np.float32)})
                for _ in range(3):
                    call()
                seconds.append(measure.median_call(call, 15 if USES_CUDA else 1))
                statuses.add(session.cuda_graph_status)
    print(f" {rank_count} ranks (CUDA graph: {'; '.join(sorted(statuses))})", flush=True)
    for byte_count, (short_seconds, long_seconds) in call_seconds.items():
        microseconds = 1e6 * (long_seconds - short_seconds) / (CHAIN_LENGTHS[1] - CHAIN_LENGTHS[0])
        if (rank_count, byte_count) == (2, 8 << 10):
            measure.judge("8 KiB", microseconds, " us", most=4)
        else:
            print(f"  {byte_count >> 10} KiB: {microseconds:.2f} us")
    sys.stdout.flush()


def report_step_transfers(directory: Path, context_length: int) -> None:
    cuda_harness.trace_device_activity(lambda: None)
    token, past_length = draw_tokens(1), context_length + WARMUP_STEP_COUNT
    with open_session(directory, devices=1, timeout=60) as session:
        decoder = PartitionedDecoder(session)
        decoder(draw_tokens(context_length), 0)
        for position in range(context_length, past_length):
            logits = decoder(token, position)
        events = cuda_harness.trace_device_activity(partial(decoder, token, past_length))
        print(f" {Call(1, past_length)} on 2 ranks (CUDA graph: {session.cuda_graph_status})")
    if USES_CUDA and not events:
        raise RuntimeError("the profiler recorded no kernel and no copy")
    input_bytes = token.nbytes + 8 * (past_length + 1)
    print(
        f"  host to device: {cuda_harness.count_copied_bytes(events, 'HtoD')} B; each rank's inputs are {input_bytes} B"
    )
    print(f"  device to host: {cuda_harness.count_copied_bytes(events, 'DtoH')} B; the logits are {logits.nbytes} B")
    counts, microseconds = Counter(event["name"] for event in events), Counter[str]()
    for event in events:
        microseconds[event["name"]] += event["dur"]
    print(f"  {len(events)} kernels and copies on both ranks; the longest in total:")
    for name, total in microseconds.most_common(10):
        print(f"  {total:8.0f} us {counts[name]:4}x {name[:90]}")
    sys.stdout.flush()


class Benchmark:
    """Writes the model and its partitions under `directory` when a section first needs them."""

    def __init__(self, arguments: argparse.Namespace, directory: Path) -> None:
        self.arguments, self.directory = arguments, directory
        self.contexts: list[int] = sorted(arguments.contexts)

    @cached_property
    def model_path(self) -> Path:
        return write_llama(self.arguments.size, "fp16", self.directory / "model")

    def get_plan_path(self, rank_count: int) -> Path:
        return self.directory / f"plan{rank_count}.json"

    def write_ranks(self, rank_count: int) -> Path:
        """Returns the directory of a tensor-parallel plan for a decode step, and writes it if it does not exist."""
        output_directory, plan_path = self.directory / f"ranks{rank_count}", self.get_plan_path(rank_count)
        if not output_directory.exists():
            options = "-n", rank_count, "--strategy", "tensor", "--machine", self.arguments.machine
            harness.onnxshard("plan", self.model_path, *options, "--save", plan_path)
            onnxshard.partition(self.model_path, output_directory, plan=plan_path)
        return output_directory

    def predict_seconds(self, rank_count: int, call: Call) -> tuple[float, float]:
        """Returns rank 0's predicted compute and communication times."""
        dims = {"seq": call.token_count, "past": call.past_length, "total": call.token_count + call.past_length}
        rank = onnxshard.plan(self.model_path, plan=self.get_plan_path(rank_count), dim=dims)["ranks"][0]
        return rank["compute_seconds"], rank["communication_seconds"]

    def run_shared(self) -> None:
        rank_directory = self.write_ranks(2)
        baseline = run_in_process(time_unpartitioned, self.model_path, self.contexts)
        for call, timing in baseline.items():
            print(f" unpartitioned, {call}: {1e3 * timing.seconds:.2f} ms")
        for call, timing in run_in_process(time_partitioned, rank_directory, self.contexts).items():
            error = compute_relative_error(timing.last_logits, baseline[call].last_logits)
            print(f" 2 ranks, {call}: {1e3 * timing.seconds:.2f} ms (CUDA graph: {timing.graph_status})")
            print(f"  error of the last position's logits: {error:.1e}")
            measure.judge("speed relative to unpartitioned", baseline[call].seconds / timing.seconds, least=0.85)

    def run_allreduce(self) -> None:
        for rank_count in (2, 4):
            run_in_process(report_all_reduces, self.directory, rank_count)

    def run_transfers(self) -> None:
        run_in_process(report_step_transfers, self.write_ranks(2), self.contexts[-1])

    def run_isolated(self) -> None:
        # 2 comes first, since the other sections have written that directory.
        rank_counts = sorted(set(self.arguments.ranks), key=lambda count: (count != 2, count))
        projected_seconds: dict[int, dict[Call, float]] = {}
        with ThreadPoolExecutor(1) as pool:  # writes the next partition during a measurement
            future = pool.submit(self.write_ranks, rank_counts[0])
            for index, rank_count in enumerate(rank_counts):
                directory = future.result()
                isolate_first_rank(directory)
                if index + 1 < len(rank_counts):
                    future = pool.submit(self.write_ranks, rank_counts[index + 1])
                timings = run_in_process(time_partitioned, directory, self.contexts)
                shutil.rmtree(directory)
                projected_seconds[rank_count] = {
                    call: self.report_isolated_call(rank_count, call, timing) for call, timing in timings.items()
                }
        if single_gpu_seconds := projected_seconds.pop(1, None):
            print(" projected speed-up over one GPU, from the measured compute and the predicted communication")
            for call, seconds in single_gpu_seconds.items():
                cells = [
                    f"{seconds / times[call]:.2f}x on {count}" for count, times in sorted(projected_seconds.items())
                ]
                print(f"  {call}: {', '.join(cells)}")

    def report_isolated_call(self, rank_count: int, call: Call, timing: Timing) -> float:
        """Returns the projected seconds of `call` on `rank_count` GPUs."""
        compute_seconds, communication_seconds = self.predict_seconds(rank_count, call)
        print(
            f" 1 rank of {rank_count}, {call}: {1e3 * timing.seconds:.3f} ms; predicted {1e3 * compute_seconds:.3f} ms"
            f", plus {1e3 * communication_seconds:.3f} ms of communication (CUDA graph: {timing.graph_status})"
        )
        measure.judge("deviation from the prediction", 100 * abs(timing.seconds / compute_seconds - 1), "%", most=20)
        return timing.seconds + communication_seconds


SECTIONS = {
    "shared": Benchmark.run_shared,
    "allreduce": Benchmark.run_allreduce,
    "transfers": Benchmark.run_transfers,
    "isolated": Benchmark.run_isolated,  # last, since it modifies the partitions
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--size", choices=CONFIGS, default="8b")
    parser.add_argument("--machine", default="h100", help="the preset or machine file that predicts times")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048], help="the largest is also the prompt")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8], help="rank counts of `isolated`")
    parser.add_argument("--directory", help=f"for 50 GB of temporary files (default: {SHARED_MEMORY} if they fit)")
    arguments = parser.parse_args()
    if (
        not arguments.directory
        and os.path.isdir(SHARED_MEMORY)
        and shutil.disk_usage(SHARED_MEMORY).free > MIN_FREE_BYTES
    ):
        arguments.directory = SHARED_MEMORY
    return arguments


def main() -> None:
    arguments, failed_sections = parse_arguments(), []
    cuda_harness.configure_environment()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        benchmark = Benchmark(arguments, Path(directory))
        print(f"Llama {arguments.size} on {harness.PROVIDER}, preset {arguments.machine}, files in {directory}")
        for name, run_section in SECTIONS.items():
            if name not in arguments.sections:
                continue
            print(name, flush=True)
            start = time.perf_counter()
            try:
                run_section(benchmark)
            except Exception:
                traceback.print_exc()
                failed_sections.append(name)
            print(f" ({name} took {time.perf_counter() - start:.0f} s)", flush=True)
    if failed_sections:
        sys.exit(f"failed sections: {', '.join(failed_sections)}")


if __name__ == "__main__":
    main()
