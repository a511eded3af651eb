"""Verifies every model in the directory ONNXSHARD_MODELS: NAME/model.onnx, with inputs in NAME/test_data_set_*."""

import json
import os
from pathlib import Path

import onnx
import pytest
from cuda_harness import PLAN_OPTIONS, RUN_OPTIONS
from harness import Plan, onnxshard

DIRECTORY = os.environ.get("ONNXSHARD_MODELS")
MODELS = sorted(Path(DIRECTORY).glob("*/model.onnx")) if DIRECTORY else []
assert MODELS or not DIRECTORY, f"MODELS={DIRECTORY} contains no NAME/model.onnx"


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.parent.name)
@pytest.mark.parametrize("strategy", ["tensor", "spatial", "pipeline", "random"])
@pytest.mark.parametrize("rank_count", [2, 3, 4])
def test_model_verifies(tmp_path, model, strategy, rank_count):
    options = ["-n", rank_count, "--strategy", strategy, *(["--seed", rank_count] if strategy == "random" else [])]
    ranks = tmp_path / "ranks"
    plan = Plan(json.loads(onnxshard("partition", model, "-o", ranks, "--json", *PLAN_OPTIONS, *options).stdout))
    if strategy == "pipeline":
        assert plan.collectives["Recv"]
    elif strategy == "spatial":  # it shards images, so other models stay replicated
        has_convolution = any(node.op_type == "Conv" for node in onnx.load(model, load_external_data=False).graph.node)
        assert bool(plan.split_ops["Conv"]) == has_convolution
    else:
        assert plan.split_ops
    inputs = [word for path in sorted(model.parent.glob("test_data_set_*")) for word in ("-i", path)]
    assert f"verified: {rank_count} ranks" in onnxshard("verify", model, ranks, *inputs, *RUN_OPTIONS).stdout
