"""A missing device, exhausted device memory, and a rank that fails or stalls each give one error and no hang."""

import contextlib
import os
import signal
import subprocess
import time

import numpy as np
import onnxshard
import pytest
from cuda_harness import ALLOW_CUDA_GRAPH, RUN_OPTIONS, USES_CUDA, get_nccl_launcher, open_session
from failure_cases import (
    add_all_reduce,
    add_infinite_loop,
    assert_failed,
    find_rank_process,
    wait_for_call,
    write_run_arguments,
)
from harness import ONNXSHARD
from rank_folders import Graph, complaint, declare, port, write_folder

needs_cuda = pytest.mark.skipif(not USES_CUDA, reason="the CPU provider has no devices")


def build_command(arguments, *options, process_count=None):
    prefix = get_nccl_launcher(process_count) if process_count else []
    return [*prefix, ONNXSHARD, *map(str, (*arguments, *RUN_OPTIONS, *options))]


def run_command(arguments, *options, process_count=None):
    command = build_command(arguments, *options, process_count=process_count)
    return subprocess.run(command, capture_output=True, text=True, timeout=90)


def add_infinite_all_reduces(graph):
    return add_infinite_loop(graph, add_all_reduce)


@pytest.mark.parametrize(
    ("sent", "phrase"), [(signal.SIGKILL, "rank 1 was killed"), (signal.SIGSTOP, "rank 1 stalled")]
)
def test_killed_or_stopped_process_ends_job(tmp_path, sent, phrase):
    arguments = write_run_arguments(tmp_path, add_infinite_all_reduces, add_infinite_all_reduces)
    job = subprocess.Popen(build_command(arguments, "--timeout", 8, process_count=3), stderr=subprocess.PIPE, text=True)
    pid = None
    try:
        wait_for_call(job)
        time.sleep(2)  # NCCL connects during the first collective
        assert job.poll() is None, job.stderr.read()
        os.kill(pid := find_rank_process(job, 1), sent)
        _, stderr = job.communicate(timeout=60)
    finally:
        if pid and job.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        job.terminate()
    assert_failed(tmp_path, job.returncode, stderr, phrase)


@pytest.mark.parametrize("process_count", [None, 3], ids=["threads", "nccl"])
def test_failing_rank_ends_job(tmp_path, process_count):
    def add_invalid_reshape(graph):
        return add_all_reduce(graph, graph.op("Reshape", add_all_reduce(graph, id=6), np.array([3]), name="invalid"))

    arguments = write_run_arguments(
        tmp_path, add_invalid_reshape, lambda graph: add_all_reduce(graph, add_all_reduce(graph, id=6))
    )
    result = run_command(arguments, process_count=process_count)
    assert_failed(tmp_path, result.returncode, result.stderr, "rank 2:", "invalid")


def test_stalled_thread_ends_job(tmp_path):
    def add_stall(graph):
        return add_all_reduce(graph, add_infinite_loop(graph, lambda body, x: body.op("Neg", x)))

    result = run_command(write_run_arguments(tmp_path, add_stall), "--timeout", 3)
    assert_failed(tmp_path, result.returncode, result.stderr, "rank 2 stalled", "AllReduce7")


@needs_cuda
def test_missing_device_is_reported(tmp_path):
    assert "CUDA device" in complaint(run_command(write_run_arguments(tmp_path, add_all_reduce), "--devices", 99))


@needs_cuda
def test_no_visible_device_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA device" in complaint(run_command(write_run_arguments(tmp_path, add_all_reduce)))


def test_session_recovers_from_out_of_memory(tmp_path):
    """Rank 1 alone builds an n x n matrix from an input of n elements, which takes 4 TiB for n = 2**20."""
    graphs = [Graph([declare("x", shape=["n"])], [declare("y")]) for _ in range(2)]
    sums = graphs[1].op("Add", "x", graphs[1].op("Unsqueeze", "x", np.array([1])))
    terms = ["x", graphs[1].op("ReduceMax", sums, np.array([0]), keepdims=0)]
    for graph, term in zip(graphs, terms):
        graph.collective("AllReduce", term, id=0, group=range(2), op="sum", out="y")
    directory = write_folder(tmp_path / "ranks", graphs, [port("x", shape=["n"])], [port("y")], **ALLOW_CUDA_GRAPH)
    with open_session(directory, timeout=20) as session:
        for _ in range(2):
            with pytest.raises(onnxshard.Error, match="out of device memory" if USES_CUDA else "rank 1") as error:
                session.run(None, {"x": np.zeros(1 << 20, np.float32)})
            assert "\n" not in str(error.value).strip()
            for offset in range(4):
                x = np.arange(offset, offset + 8, dtype=np.float32)
                np.testing.assert_array_equal(session.run(None, {"x": x})[0], 2 * x + x.max())
