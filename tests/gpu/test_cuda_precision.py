"""Half-precision partial sums: WideMatMul keeps them in float32, and check_finite reports those that overflow."""

import ml_dtypes
import numpy as np
import onnx
import onnxshard
import pytest
from cuda_harness import ALLOW_CUDA_GRAPH, assert_replayed, open_session
from harness import Model, Plan
from rank_folders import Graph, declare, on, port, split, write_folder


@pytest.mark.parametrize(
    ("dtype", "rank_count", "inner_size", "column_count"),
    [(np.float16, 2, 256, 512), (np.float16, 3, 202, 37), (ml_dtypes.bfloat16, 2, 256, 40)],
)
def test_wide_matmul_is_exact_when_partial_sums_overflow(tmp_path, dtype, rank_count, inner_size, column_count):
    """Each half of the inner dimension sums to over 800,000 in magnitude, exactly in float32, and the halves cancel."""
    rng, model = np.random.default_rng(0), Model()
    weight = np.tile(rng.integers(1, 3, (inner_size // 2, column_count)), (2, 1))
    x = model.input("batch", "seq", inner_size, dtype=dtype, name="x")
    model.output(model.op("MatMul", x, model.constant(weight.astype(dtype), "w")), dtype=dtype)
    options = {"provider": "CUDA", "strategy": "tensor", "pin": {"w": "x,_"}}
    plan = Plan(onnxshard.partition(model.proto(), tmp_path / "ranks", rank_count, **options))
    assert plan.largest_share("weights") < 1.05 / rank_count
    assert "WideMatMul" in [node.op_type for node in onnx.load(tmp_path / "ranks" / "rank0.onnx").graph.node]
    offsets = np.repeat([8192, -8192], inner_size // 2)
    with open_session(tmp_path / "ranks", timeout=20) as session:
        for shape in [(2, 33), (0, 3), *[(1, 1)] * 4]:
            values = offsets + 64 * rng.integers(-3, 4, (*shape, inner_size))
            (y,) = session.run(None, {"x": values.astype(dtype)})
            expected = (values @ weight).astype(np.float32).astype(dtype)
            assert y.dtype == dtype and np.isfinite(y.astype(float)).all()
            np.testing.assert_array_equal(y.astype(float), expected.astype(float), strict=True)
        assert_replayed(session)


@pytest.mark.parametrize("cuda_graph", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize(
    ("kind", "element_count"), [("AllReduce", 101), ("AllReduce", 600_001), ("ReduceScatter", 101)]
)
def test_check_finite_fails_one_call(tmp_path, kind, element_count, cuda_graph):
    graphs = [Graph([declare("x", np.float16)], [declare(f"y{rank}", np.float16)]) for rank in range(2)]
    operands, attributes = ([np.array([0, element_count])], {"axis": 1}) if kind == "ReduceScatter" else ([], {})
    for rank, graph in enumerate(graphs):
        graph.collective(
            kind, "x", *operands, id=0, group=range(2), op="sum", check_finite=1, out=f"y{rank}", **attributes
        )
    inputs = [port("x", np.float16, layout=[split(0)])]
    outputs = [port(f"y{rank}", np.float16, layout=[on(rank)]) for rank in range(2)]
    directory = write_folder(tmp_path / "ranks", graphs, inputs, outputs, version=2, **ALLOW_CUDA_GRAPH)
    rng = np.random.default_rng(0)
    with open_session(directory, cuda_graph=cuda_graph, timeout=20) as session:
        for invalid_value in (np.inf, np.nan, None):
            for _ in range(4):
                x = rng.integers(-500, 500, (2, element_count)).astype(np.float16)
                for y in session.run(None, {"x": x}):
                    np.testing.assert_array_equal(y[0], x[0] + x[1])
            if cuda_graph:
                assert_replayed(session)
            if invalid_value is not None:
                x[1, -1] = invalid_value
                with pytest.raises(onnxshard.Error, match="not finite"):
                    session.run(None, {"x": x})
