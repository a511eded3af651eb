"""Every collective on device memory against numpy: eagerly and replayed, on threads and through NCCL.

Under mpirun this file is also the program of each process.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from collective_cases import FLOATS, INTEGERS, CollectiveCases
from cuda_harness import ALLOW_CUDA_GRAPH, RUN_OPTIONS, USES_CUDA, assert_replayed, get_nccl_launcher, open_session
from harness import ONNXSHARD
from rank_folders import Graph, declare, on, port, read_outputs, split, write_folder, write_inputs

CALL_COUNT = 4  # one eager call, the capture, and two replays


def build_cases(size, rank_count, value_seed=0):
    cases = CollectiveCases(rank_count, value_seed, use_inputs=True, exact_sums=True)
    all_ranks = range(rank_count)
    if size == "small":
        cases.add_small_cases(FLOATS * 2 + INTEGERS if rank_count == 5 else FLOATS + INTEGERS)
    elif size == "medium":  # odd sizes, so that rows and shards start at unaligned addresses
        for axis, dtype in enumerate([np.float16, ml_dtypes.bfloat16, np.uint8]):
            cases.add_every_operator(all_ranks, [13, 37, 41], axis, dtype)
        cases.add_reductions(all_ranks, [2, 1024], 1, np.float32)
    else:  # 2 to 6 MiB per operand
        cases.add_reductions(all_ranks, [3, 500_009], 1, np.float32, ops=["sum"])
        cases.add_reductions(all_ranks, [1024, 1024], 0, np.float16, ops=["sum"])
        cases.add_transfers(all_ranks, [1009, 1, 1013], 1, np.uint16)
        cases.add_halo_exchange(all_ranks, [503, 1, 521], 1, np.float32, accumulate=1)
    return cases


def write_cases(directory, size, rank_count):
    return build_cases(size, rank_count).write_directory(directory / size, **ALLOW_CUDA_GRAPH)


def check_calls(session, size, rank_count, call_count=CALL_COUNT):
    """Every call has new values, so a replay that returns stale results fails."""
    for value_seed in range(call_count):
        cases = build_cases(size, rank_count, value_seed)
        cases.check_outputs(session.run(None, cases.feeds))


def write_replica_directory(directory, rank_count):
    """Rank K contributes row K of `x` to an AllReduce, and returns its replica of the sum as `yK`."""
    graphs = [Graph([declare("x")], [declare(f"y{rank}")]) for rank in range(rank_count)]
    for rank, graph in enumerate(graphs):
        graph.collective("AllReduce", "x", id=0, group=range(rank_count), op="sum", out=f"y{rank}")
    outputs = [port(f"y{rank}", layout=[on(rank)]) for rank in range(rank_count)]
    return write_folder(directory / "replicas", graphs, [port("x", layout=[split(0)])], outputs, **ALLOW_CUDA_GRAPH)


def check_replicas(session, rank_count):
    """These sums are inexact, so members that add in different orders disagree."""
    rng = np.random.default_rng(0)
    for element_count in (2049, 1_000_003):
        for _ in range(CALL_COUNT):
            x = rng.standard_normal((rank_count, element_count), np.float32)
            replicas = session.run(None, {"x": x})
            assert len({replica.tobytes() for replica in replicas}) == 1
            error_bound = rank_count * np.finfo(np.float32).eps * np.abs(x).sum(0)
            assert (np.abs(replicas[0][0] - x.sum(0, float)) <= error_bound).all()
        assert_replayed(session)


@pytest.mark.parametrize("process_count", [2, 3])
def test_processes_match_numpy(tmp_path, process_count):
    for size in ("small", "medium", "large"):
        write_cases(tmp_path, size, process_count)
    write_replica_directory(tmp_path, process_count)
    command = [*get_nccl_launcher(process_count), sys.executable, __file__, tmp_path, str(process_count)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    assert result.stdout.count("checked replicas") == process_count


def check_process(directory, rank_count):
    for size in ("small", "medium", "large"):
        with open_session(directory / size, timeout=40) as session:
            check_calls(session, size, rank_count)
            assert_replayed(session)
        print("checked", size, flush=True)
    with open_session(directory / "replicas", timeout=40) as session:
        check_replicas(session, rank_count)
    print("checked replicas", flush=True)


@pytest.mark.skipif(USES_CUDA and not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on PATH")
@pytest.mark.parametrize("size", ["small", "medium", "large"])
def test_memcheck_reports_no_error(tmp_path, size):
    """The second call is captured. Its kernels run even if the sanitizer serializes them: their waits time out."""
    cases = build_cases(size, 3)
    directory = cases.write_directory(tmp_path / "ranks", **ALLOW_CUDA_GRAPH)
    inputs = write_inputs(tmp_path / "in", *cases.feeds.values())
    sanitizer = "compute-sanitizer --tool memcheck --kernel-name kns=osh_ --report-api-errors no --error-exitcode 9"
    command = [ONNXSHARD, "run", directory, "-i", inputs, "-o", tmp_path / "out", "--repeat", "1", *RUN_OPTIONS]
    result = subprocess.run(sanitizer.split() * USES_CUDA + command, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stdout[:6000] + result.stderr[-2000:]
    assert not USES_CUDA or "ERROR SUMMARY: 0 errors" in result.stdout
    assert not USES_CUDA or "CUDA graph: replayed" in result.stdout or "did not run concurrently" in result.stdout
    cases.check_outputs(read_outputs(tmp_path / "out"))


@pytest.mark.parametrize(
    ("size", "rank_count"), [("small", 2), ("small", 5), ("medium", 2), ("medium", 8), ("large", 2), ("large", 3)]
)
def test_threads_match_numpy(tmp_path, size, rank_count):
    with open_session(write_cases(tmp_path, size, rank_count), timeout=20) as session:
        check_calls(session, size, rank_count)
        assert_replayed(session)


def test_disabled_cuda_graph_is_not_replayed(tmp_path):
    with open_session(write_cases(tmp_path, "medium", 3), cuda_graph=False, timeout=20) as session:
        check_calls(session, "medium", 3)
        assert session.cuda_graph_status.startswith("not used: ")


def test_eleven_ranks_share_one_device(tmp_path):
    """A device has 8 hardware queues by default, so some of these ranks' streams share one."""
    with open_session(write_cases(tmp_path, "medium", 11), devices=1, timeout=20) as session:
        check_calls(session, "medium", 11)


@pytest.mark.parametrize("rank_count", [3, 4])
def test_replicas_are_bit_identical(tmp_path, rank_count):
    with open_session(write_replica_directory(tmp_path, rank_count), timeout=20) as session:
        check_replicas(session, rank_count)


if __name__ == "__main__":
    check_process(Path(sys.argv[1]), int(sys.argv[2]))
