"""Rank graphs that fail or stall, and the lookup of an MPI job's processes."""

import contextlib
import time
from pathlib import Path

import numpy as np
from onnx import helper
from rank_folders import Graph, declare, port, write_folder, write_inputs

ALL_RANKS = range(3)
INFINITE_TRIP_COUNT = np.int64(2**62)


def add_infinite_loop(graph, make_body):
    state = [declare("i", np.int64, []), declare("go", bool, []), declare("v"), declare("token", bool, [0])]
    body = Graph(state, prefix="body_")
    body.token = "token"
    result = make_body(body, "v")
    body.outputs = [
        declare(body.op("Identity", "go"), bool, []),
        declare(result),
        declare(body.op("Identity", body.token), bool, [0]),
    ]
    operands = [graph.constant(INFINITE_TRIP_COUNT), "", "x", graph.token]
    graph.nodes.append(helper.make_node("Loop", operands, ["looped", "last"], body=body.proto()))
    graph.token = "last"
    return "looped"


def add_all_reduce(graph, x="x", **changes):
    return graph.collective("AllReduce", x, **({"id": 7, "group": ALL_RANKS, "op": "max"} | changes))


def write_run_arguments(tmp_path, last_rank, other_ranks=add_all_reduce):
    graphs = [Graph([declare("x")], [declare("y")]) for _ in ALL_RANKS]
    for graph in graphs:
        graph.op("Identity", (last_rank if graph is graphs[-1] else other_ranks)(graph), out="y")
    directory = write_folder(tmp_path / "ranks", graphs, [port("x")], [port("y")])
    return ["run", directory, "-i", write_inputs(tmp_path / "in", np.ones(4, np.float32)), "-o", tmp_path / "out"]


def assert_failed(tmp_path, status, stderr, *phrases):
    lines = [line for line in stderr.splitlines() if line.startswith("onnxshard: ")]
    assert status != 0 and lines and all(phrase in lines[0] for phrase in phrases), stderr
    assert not list(tmp_path.glob("out*"))


def list_descendants(pid):
    found = []
    with contextlib.suppress(OSError):  # a process may end during the scan
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, path.read_text().split()):
                found += [child, *list_descendants(child)]
    return found


def find_rank_process(job, rank):
    for pid in list_descendants(job.pid):
        with contextlib.suppress(OSError):
            named = Path(f"/proc/{pid}/comm").read_text() == "onnxshard\n"
            if named and f"_RANK={rank}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                return pid
    return None


def wait_for_call(job):
    """Rank 0 maps its input once all ranks have loaded."""
    while not (leader := find_rank_process(job, 0)) or "input_0.pb" not in Path(f"/proc/{leader}/maps").read_text():
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.05)
    time.sleep(0.5)
