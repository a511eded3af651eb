"""`run`, `verify`, `train` and `calibrate` with --provider CUDA."""

import json
import subprocess

import architectures
import numpy as np
import pytest
from cuda_harness import PLAN_OPTIONS, RUN_OPTIONS, USES_CUDA, get_nccl_launcher
from fused_decoder import build_decoder
from harness import ONNXSHARD, Case, Model, Plan, onnxshard
from trainer import train, with_cross_entropy

ADAMW = ("--train", "--optimizer", "adamw", "--learning-rate", 0.01, "--epsilon", 1e-4)


def partition_case(case, *options):
    plan = Plan(
        json.loads(onnxshard("partition", case.path, "-o", case.ranks, "--json", *PLAN_OPTIONS, *options).stdout)
    )
    assert plan.largest_share("work") < 0.95
    return plan


@pytest.mark.parametrize("process_count", [None, 2], ids=["threads", "nccl"])
def test_verify_fused_decoder(tmp_path, process_count):
    sizes = {"batch": 2, "seq": 5, "past": 0, "total": 5}, {"batch": 2, "seq": 1, "past": 7, "total": 8}
    case = Case(tmp_path, build_decoder(np.float16), *sizes)
    partition_case(case, "-n", 2, "--strategy", "tensor")
    command = [ONNXSHARD, "verify", case.path, case.ranks, *case.input_options, *RUN_OPTIONS, "--timeout", "40"]
    prefix = get_nccl_launcher(process_count) if process_count else []
    result = subprocess.run(prefix + command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "verified: 2 ranks" in result.stdout, result.stdout + result.stderr


def test_sharded_pool_indices_in_windows_of_lowest_values(tmp_path):
    model = Model()
    x = model.input(2, 3, 12, 8, values=lambda rng, shape: np.where(rng.random(shape) < 0.9, -np.inf, 1))
    model.output(model.op("MaxPool", x, kernel_shape=[3, 2], pads=[1, 0, 1, 0], outputs=2))
    case = Case(tmp_path, model)
    assert case.check("-n", 3, "--strategy", "spatial", *PLAN_OPTIONS).split_ops["MaxPool"]
    assert "verified" in onnxshard("verify", case.path, case.ranks, *case.input_options, *RUN_OPTIONS).stdout


@pytest.mark.parametrize("strategy", ["data --shard-optimizer", "tensor", "pipeline"])
def test_training_follows_cpu_loss_curve_and_resumes(tmp_path, monkeypatch, strategy):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # the CPU multiplies in full float32
    model = with_cross_entropy(architectures.gpt(layers=1, heads=4, head=4, vocabulary=31), 31, "batch", "seq")
    case = Case(tmp_path, model, *[{"batch": 5, "seq": 6}] * 2)
    onnxshard("partition", case.path, "-o", case.ranks, "-n", 1, *ADAMW)
    expected = train(case, "--calls", 100, "--threads", 1)
    assert expected[-1] < 0.1 * expected[0]
    case.ranks = tmp_path / "cuda"
    partition_case(case, "-n", 2, "--strategy", *strategy.split(), *ADAMW)
    losses = [train(case, "--calls", 40, *RUN_OPTIONS), train(case, "--calls", 40, *RUN_OPTIONS)]
    losses.append(train(case, "--calls", 20, "--threads", 1))  # the CPU resumes from the GPU's checkpoint
    np.testing.assert_allclose(np.concatenate(losses), expected, rtol=1e-3)


@pytest.mark.parametrize(("options", "status"), [([], "replayed"), (["--no-cuda-graph"], "not used: ")])
def test_run_reports_cuda_graph_status(tmp_path, options, status):
    case = Case(tmp_path, architectures.mlp(), {"batch": 3})
    partition_case(case, "-n", 2, "--strategy", "tensor")
    result = onnxshard(
        "run", case.ranks, *case.input_options, "-o", tmp_path / "out", "--repeat", 4, *RUN_OPTIONS, *options
    )
    assert (f"CUDA graph: {status}" in result.stdout) == USES_CUDA, result.stdout


def test_calibrate_writes_usable_machine_file(tmp_path):
    path = tmp_path / "machine.json"
    onnxshard("calibrate", "-n", 2, "-o", path, "--seconds", 0.1, *RUN_OPTIONS)
    machine = json.loads(path.read_text())
    assert min(machine["flops"], machine["memory_bandwidth"], machine["links"][0]["bandwidth"]) > 0
    plan = Case(tmp_path, architectures.mlp().proto()).plan("-n", 2, "--machine", path, "--strategy", "tensor")
    assert all(rank["seconds"] > 0 for rank in plan["ranks"])
