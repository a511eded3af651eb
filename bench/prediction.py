"""Predicted time and memory beside measured, after `calibrate`, and `auto` beside each named strategy.

Time is what `onnxshard run` reports, and is compared with the plan's `run_seconds`. A shared host's memory bandwidth
drifts within seconds, so each round calibrates and then runs, and the median of the rounds' ratios counts. Memory is
the peak resident size of `run` over loading and four calls, less that of a model with one tiny node, and is compared
with the sum of the ranks' `resident`.
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import measure
import numpy as np
import pretrained
from harness import Case, Model, onnxshard, peak_memory

Feeds = dict[str, Any]


@dataclass
class Workload:
    model: Callable[[], Path]
    feeds: Callable[..., Feeds]
    sizes: dict[str, int]
    strategies: list[str]  # the named ones that can split it


def gpt2(batch: int, seq: int, past: int) -> Workload:
    def feeds() -> Feeds:
        return pretrained.gpt2_feeds([range(1000, 1000 + seq)] * batch, past)

    sizes = {"batch": batch, "seq": seq, "past": past, "total": past + seq}
    return Workload(pretrained.gpt2, feeds, sizes, ["tensor"] + ["data"] * (batch > 1))


def bert(batch: int, seq: int) -> Workload:
    named = ["tensor"] + ["data", "pipeline"] * (batch > 1)
    return Workload(pretrained.bert, partial(pretrained.bert_feeds, batch, seq), {"batch": batch, "seq": seq}, named)


def resnet(batch: int, side: int) -> Workload:
    def feeds() -> Feeds:
        return {"image": np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)}

    named = ["tensor", "spatial"] + ["data", "pipeline"] * (batch > 1)
    return Workload(pretrained.resnet50, feeds, {"batch": batch, "height": side, "width": side}, named)


WORKLOADS = {
    "gpt2-small": gpt2(1, 1, 128),
    "gpt2-long-cache": gpt2(8, 1, 400),
    "gpt2-large": gpt2(1, 512, 0),
    "bert-small": bert(1, 16),
    "bert-large": bert(4, 128),
    "resnet-small": resnet(1, 224),
    "resnet-large": resnet(4, 320),
}


def peak_bytes(case: Case) -> float:
    files = ("-i", case.input_sets[0], "-o", case.folder / "outputs")
    return float(peak_memory("run", case.ranks, *files, "--threads=1", "--repeat=3"))


def idle_bytes(folder: Path, ranks: int) -> float:
    model = Model()
    case = Case(folder, model.output(model.op("Neg", model.input(4))))
    onnxshard("partition", case.path, "-o", case.ranks, "-n", ranks)
    return peak_bytes(case)


def calibrate(machine: Path, ranks: int) -> None:
    onnxshard("calibrate", "-n", ranks, "--threads", 1, "-o", machine)


def compare(folder: Path, workload: Workload, ranks: int, rounds: int, idle: float) -> list[float]:
    """Returns each predicted figure over the measured one."""
    machine = folder / "machine.json"
    calibrate(machine, ranks)
    options = ["-n", ranks, "--machine", machine, *(f"--dim={name}={size}" for name, size in workload.sizes.items())]
    cases, plans = {}, {}
    for strategy in ["auto", *workload.strategies]:
        case = cases[strategy] = Case(folder / strategy, workload.model(), feeds=[workload.feeds()])
        plans[strategy] = case.plan("--strategy", strategy, *options, "--save", case.folder / "plan.json")
        onnxshard("partition", case.path, "-o", case.ranks, "--plan", case.folder / "plan.json")
    os.sync()  # writing the ranks back would disturb the first round
    repeats = max(3, round(0.3 / plans["auto"]["run_seconds"]))
    times: dict[str, list[float]] = {name: [] for name in cases}
    predicted: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        calibrate(machine, ranks)
        for name, case in cases.items():
            times[name].append(measure.time_ranks(case.ranks, case.input_sets[0], repeats))
            predicted[name].append(case.plan("--plan", case.folder / "plan.json", "--machine", machine)["run_seconds"])
    ratios = []
    for name, plan in plans.items():
        each = np.divide(predicted[name], times[name])
        memory, used = sum(rank["resident"] for rank in plan["ranks"]), peak_bytes(cases[name]) - idle
        ratios += [float(np.median(each)), memory / used]
        print(
            f"  {name:9} {1e3 * np.median(times[name]):7.1f} ms, predicted {ratios[-2] - 1:+4.0%}"
            f" ({each.min() - 1:+4.0%} to {each.max() - 1:+4.0%});"
            f" {used / 2**20:5.0f} MiB, predicted {ratios[-1] - 1:+4.0%}"
        )
    worst = max(np.median(np.divide(times["auto"], times[name])) for name in workload.strategies)
    measure.judge("auto's time over the best named strategy's", float(worst), most=1.05)
    return ratios


def main() -> None:
    parser = measure.options(__doc__, rounds=5)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        idle = idle_bytes(Path(folder), arguments.ranks)
    for name in arguments.only:
        print(name, WORKLOADS[name].sizes)
        with tempfile.TemporaryDirectory() as folder:
            ratios += compare(Path(folder), WORKLOADS[name], arguments.ranks, arguments.rounds, idle)
    for what, errors in ("time", ratios[::2]), ("memory", ratios[1::2]):
        measure.judge(f"largest error in {what}", 100 * max(abs(ratio - 1) for ratio in errors), "%", most=20)


if __name__ == "__main__":
    main()
