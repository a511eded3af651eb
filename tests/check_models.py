"""Every model in the folder ONNXSHARD_MODELS: NAME/model.onnx, with its inputs in NAME/test_data_set_*."""

import os
from pathlib import Path

import onnx
import pytest
from harness import Case

MODELS = sorted(Path(os.environ.get("ONNXSHARD_MODELS", "")).glob("*/model.onnx"))
MESHES = ["-n=2", "-n=3", "-n=4", "-n=8", "--mesh=2x3"]
STRATEGIES = {name: ["--strategy", name] for name in ("auto", "data", "tensor")}
STRATEGIES |= {f"seed{seed:02}": ["--strategy", "random", "--seed", seed] for seed in range(20)}
assert MODELS, "give MODELS, a folder of NAME/model.onnx"


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("mesh", MESHES, ids=lambda mesh: f"on{mesh.split('=')[1]}")
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.parent.name)
def test_model(tmp_path, model, mesh, strategy):
    case = Case(tmp_path, model)
    case.input_sets = sorted(model.parent.glob("test_data_set_*"))
    plan = case.check(*mesh.split("="), *STRATEGIES[strategy])
    assert plan.split_ops or strategy == "auto"


@pytest.mark.parametrize("strategy", ["x=data,y=pipeline", "x=pipeline,y=tensor", "x=random,y=pipeline"])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.parent.name)
def test_pipeline(tmp_path, model, strategy):
    case = Case(tmp_path, model)
    case.input_sets = sorted(model.parent.glob("test_data_set_*"))
    plan = case.check("--mesh=2x3", "--strategy", strategy, "--micro-batches=2")
    assert plan.collectives["Recv"] and (plan["micro_batches"] == 2 or plan["why_one_piece"])


@pytest.mark.parametrize("mesh", ["-n=2", "-n=3", "-n=4", "--mesh=2x2"], ids=lambda mesh: f"on{mesh.split('=')[1]}")
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.parent.name)
def test_spatial(tmp_path, model, mesh):
    graph = onnx.load(model, load_external_data=False).graph
    if sum(node.op_type == "Conv" for node in graph.node) < 2:
        pytest.skip("not a convolutional network")
    case = Case(tmp_path, model)
    case.input_sets = sorted(model.parent.glob("test_data_set_*"))
    plan = case.check(*mesh.split("="), "--strategy=spatial")
    assert not [node for axis in plan["mesh"] for node in axis["whole"] if node["op"] == "Conv"]
    assert plan.largest_share("work") < 1.5 / len(plan["ranks"])  # few rows divide unevenly, and bands recompute some
    if len(graph.output[0].type.tensor_type.shape.dim) == 4:  # an image comes out, and only that is gathered
        moves = [each["op"] for each in plan["collectives"] if each["op"] not in ("HaloExchange", "AllReduce")]
        assert [each["op"] for each in plan["collectives"][-len(moves) :]] == moves == ["AllGather"] * len(moves)
        assert len(moves) <= len(plan["mesh"])
