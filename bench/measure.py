"""What the benchmarks share. `make bench-NAME` runs NAME.py, unless the Makefile lists it in BENCH_MODULES."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import onnxruntime
from harness import onnxshard


def options(description: str | None, rounds: int = 5) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleave(rounds: int, contenders: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Takes each contender's measurement in turn, so that all meet the same noise. Prints and returns the medians."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    medians = {name: statistics.median(times) for name, times in samples.items()}
    for name, times in samples.items():
        print(f"  {name:36} {1e3 * medians[name]:9.2f} ms  ({1e3 * min(times):.2f} to {1e3 * max(times):.2f})")
    return medians


def judge(what: str, value: float, unit: str = "x", least: float | None = None, most: float | None = None) -> None:
    """Prints a figure beside its target. A miss is reported and is no error, since times depend on the machine."""
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least}" if least is not None else f"at most {most}"
    print(f"  {what}: {value:.2f}{unit} (target: {target}{unit}, {'met' if met else 'MISSED'})")


def median_call(call: Callable[[], object], repeats: int) -> float:
    """The median time of a call, after one to warm up."""
    call()
    return statistics.median(seconds(call) for _ in range(repeats))


def onnxruntime_session(model: Path, threads: int = 1) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def time_ranks(ranks: Path, inputs: Path, repeats: int, threads: int = 1) -> float:
    """The median time of a call, as `onnxshard run` reports it."""
    done = onnxshard("run", ranks, "-i", inputs, "-o", inputs / "outputs", "--threads", threads, "--repeat", repeats)
    return float(done.stdout.split()[-2]) / 1e3
