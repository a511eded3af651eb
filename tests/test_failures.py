"""A rank that fails, stalls or dies ends the job, and the message says which and where."""

import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from failure_cases import (
    add_all_reduce,
    add_infinite_loop,
    assert_failed,
    find_rank_process,
    wait_for_call,
    write_run_arguments,
)
from harness import ONNXSHARD
from rank_folders import command_line, onnxshard, split_layer

FAULTS = {
    "kernel": (lambda g: add_all_reduce(g, g.op("Gather", "x", np.array([9]), name="lookup")), ["rank 2:", "lookup"]),
    "id": (lambda g: add_all_reduce(g, id=8), ["rank 2", "AllReduce", "instead"]),
    "shape": (lambda g: add_all_reduce(g, g.op("Concat", "x", "x", axis=0)), ["rank 2", "AllReduce7", "dimension 0"]),
    "skipped": (lambda g: "x", ["rank 2", "AllReduce", "the end of its graph"]),
    "stalled": (
        lambda g: add_all_reduce(g, add_infinite_loop(g, lambda body, v: body.op("Neg", v))),
        ["rank 2 stalled", "AllReduce7"],
    ),
}


@pytest.mark.parametrize("fault, processes", [*((fault, None) for fault in FAULTS), ("kernel", 3), ("skipped", 3)])
def test_a_fault_in_one_rank_ends_all(tmp_path, fault, processes):
    last_rank, phrases = FAULTS[fault]
    options = ["--timeout", 1] if fault == "stalled" else []
    result = onnxshard(*write_run_arguments(tmp_path, last_rank), *options, processes=processes)
    assert_failed(tmp_path, result.returncode, result.stderr, *phrases)


def test_a_thread_that_never_returns_ends_the_process(tmp_path):
    def stuck(graph):  # one node that pools a million-wide window a million times
        wide = graph.op("Tile", graph.op("Reshape", "x", np.array([1, 1, 4])), np.array([1, 1, 500_000]))
        return graph.op("LpPool", wide, kernel_shape=[1_000_000])

    result = onnxshard(*write_run_arguments(tmp_path, stuck), "--timeout", 0.5)
    assert_failed(tmp_path, result.returncode, result.stderr, "rank 2 stalled", "AllReduce7")


@pytest.mark.parametrize("sent, phrase", [(signal.SIGKILL, "rank 1 was killed"), (signal.SIGSTOP, "rank 1 stalled")])
def test_a_process_killed_or_stopped_in_a_collective(tmp_path, sent, phrase):
    def endless(graph):
        return add_infinite_loop(graph, add_all_reduce)

    line = command_line(*write_run_arguments(tmp_path, endless, endless), "--timeout", 1, processes=3)
    job = subprocess.Popen(line, stderr=subprocess.PIPE, text=True)
    try:
        wait_for_call(job)
        os.kill(find_rank_process(job, 1), sent)
        _, stderr = job.communicate(timeout=30)
    finally:
        job.terminate()
    assert_failed(tmp_path, job.returncode, stderr, phrase, "AllReduce7")


@pytest.mark.parametrize("processes", [1, 3])
def test_the_wrong_number_of_processes(tmp_path, processes):
    result = onnxshard("verify", *split_layer(tmp_path), processes=processes)
    assert_failed(tmp_path, result.returncode, result.stderr, f"has 2 ranks, but the MPI job has {processes} process")
    assert result.returncode == 1


@pytest.mark.parametrize(
    "change, phrase",
    [(None, None), ("manifest.json", "different partitions"), ("rank1.onnx", "another partition"), ("", "manifest")],
)
def test_each_process_needs_only_its_own_files(tmp_path, change, phrase):
    model, folder = split_layer(tmp_path)
    _, other = split_layer(tmp_path, name="other", id="2")
    second = tmp_path / "second"
    second.mkdir()
    shutil.move(folder / "rank1.onnx", second)
    if change != "":
        shutil.copy(folder / "manifest.json", second)
    if change:
        shutil.copy(other / change, second)
    result = onnxshard("verify", model, folder, ":", "-n", 1, ONNXSHARD, "verify", "absent", second, processes=1)
    if phrase:
        assert_failed(tmp_path, result.returncode, result.stderr, "rank 1", phrase)
    else:
        assert result.returncode == 0 and "verified: 2 ranks" in result.stdout, result.stderr
