"""Every operator against numpy, on both transports."""

import numpy as np
import pytest
from collective_cases import FLOATS, INTEGERS, CollectiveCases
from onnx import helper
from rank_folders import Graph, declare, port, run, split, write_folder

TRANSPORTS = pytest.mark.parametrize("mpi", [False, True], ids=["threads", "mpi"])


@TRANSPORTS
def test_operators_match_numpy(tmp_path, mpi):
    """The operands are constants, which ONNX Runtime must not fold through a collective."""
    rank_count = 4 if mpi else 5
    cases = CollectiveCases(rank_count)
    cases.add_small_cases(FLOATS * 2 + INTEGERS + [np.float32] * 4)
    for dtype in (np.float32, np.float16):
        cases.add_reductions(range(rank_count), [7, 5003], 1, dtype)  # large enough for the members to divide the work
    directory = cases.write_directory(tmp_path / "ranks")
    cases.check_outputs(run(directory, options=["--threads", 2, "--repeat", 1], processes=rank_count if mpi else None))


@TRANSPORTS
def test_collectives_recur_in_a_loop(tmp_path, mpi):
    graphs = []
    for rank in range(2):
        state = [declare("go", bool, []), declare("v"), declare("token", bool, [0])]
        body = Graph([declare("i", np.int64, []), *state], prefix="body_")
        body.token = "token"
        body.collective("AllGather", body.op("Add", "v", np.float32(rank)), id=0, group=range(2), axis=0, out="grown")
        body.outputs = [declare(body.op("Identity", "go"), bool, []), declare("grown"), declare(body.token, bool, [0])]
        graph = Graph([declare("x")], [declare("y")])
        operands = [graph.constant(np.int64(3)), "", graph.op("Mirror", "x", domain="ai.onnxshard"), graph.token]
        graph.nodes.append(helper.make_node("Loop", operands, ["y", "last"], body=body.proto()))
        graph.token = "last"
        graphs.append(graph)
    folder = write_folder(tmp_path / "ranks", graphs, [port("x")], [port("y")])
    (y,) = run(folder, np.zeros(1, np.float32), processes=2 if mpi else None)
    assert y.tolist() == [0, 1, 1, 2, 1, 2, 2, 3]


@pytest.mark.parametrize("shape", [None, [None, 3], ["n", 3]])
def test_shape_functions_promise_only_what_is_known(tmp_path, shape):
    graphs = [Graph([declare("x", shape=shape)], [declare("size", np.int64)]) for _ in range(2)]
    for graph in graphs:
        total = graph.collective(
            "AllReduce", graph.op("Mirror", "x", domain="ai.onnxshard"), id=0, group=range(2), op="sum"
        )
        graph.op("Shape", graph.collective("AllGather", total, id=1, group=range(2), axis=1), out="size")
    folder = write_folder(tmp_path / "ranks", graphs, [port("x")], [port("size", np.int64)])
    assert run(folder, np.ones((2, 3), np.float32))[0].tolist() == [2, 6]


def test_a_large_gather_to_an_unaligned_place(tmp_path):
    graphs = [Graph([declare("x", np.uint8)], [declare("y", np.uint8)]) for _ in range(2)]
    for graph in graphs:
        graph.collective("AllGather", "x", id=0, group=range(2), axis=0, out="y")
    folder = write_folder(tmp_path / "ranks", graphs, [port("x", np.uint8, layout=[split(0)])], [port("y", np.uint8)])
    x = np.random.default_rng(0).integers(0, 256, (16 << 20) + 203, np.uint8)
    assert np.array_equal(run(folder, x)[0], x)
