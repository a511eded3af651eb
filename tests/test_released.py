"""What a release stored still opens. released/VERSION holds files that it wrote, which are never written again:

partition wide.onnx -o ranks -n 2 --pin w=_,x
partition model.onnx -o stages -n 2 --strategy tensor --target stages
plan model.onnx --mesh dp=2,tp=2 --strategy dp=data,tp=tensor --pin up=tp,_ --dim batch=8 --save plan.json
check model.onnx snapshot --update -n 2 --strategy data -i inputs
partition model.onnx -o training -n 2 --strategy tensor --train --optimizer adamw --learning-rate 0.05
train training -i inputs --calls 3
calibrate -n 2 -o machine.json
"""

import json
import shutil

import numpy as np
import onnx
import pytest
from harness import ROOT, Case, onnxshard
from trainer import merged, train, weights_of

TRAINING = ("--strategy", "tensor", "--train", "--optimizer", "adamw", "--learning-rate", 0.05)


@pytest.fixture(params=sorted((ROOT / "tests" / "released").iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def case_of(stored, folder="new"):
    case = Case(stored, stored / "model.onnx")
    case.ranks, case.input_sets = stored / folder, [stored / "inputs"]
    return case


@pytest.mark.parametrize(("model", "folder"), [("wide.onnx", "ranks"), ("model.onnx", "stages")])
def test_ranks_run_merge_and_are_replaced(stored, model, folder):
    assert "2 ranks match" in onnxshard("verify", stored / model, stored / folder).stdout
    onnxshard("merge", stored / folder, "-o", stored / "merged.onnx")
    assert onnx.load(stored / "merged.onnx") == onnx.load(stored / model)
    onnxshard("partition", stored / model, "-o", stored / folder, "-n", 1)


def test_a_saved_plan_keeps_its_layouts(stored):
    plan = case_of(stored).check("--plan", stored / "plan.json")
    assert plan["dims"] == {"batch": 8} and plan.layout("up") == ["split 0 [1, 2, 2]"]
    case_of(stored).plan("--plan", stored / "plan.json", "--save", stored / "again.json")
    before, after = (json.loads((stored / name).read_text())["axes"] for name in ("plan.json", "again.json"))
    assert after == before


def test_a_snapshot_matches(stored):
    assert "matches" in onnxshard("check", stored / "model.onnx", stored / "snapshot").stdout


def test_every_figure_of_a_machine_is_read(stored):
    case_of(stored).plan("-n", 2, "--machine", stored / "machine.json", "--save", stored / "new.json")
    read = json.loads((stored / "new.json").read_text())["machine"]
    given = json.loads((stored / "machine.json").read_text())
    assert given.pop("links")[0].items() <= read["links"][0].items()
    assert given.items() <= read.items()


@pytest.mark.parametrize("ranks", [None, 3])
def test_training_goes_on_where_it_stopped(stored, ranks):
    fresh, resumed = case_of(stored), case_of(stored, "again" if ranks else "training")
    fresh.check("-n", 1, *TRAINING)
    if ranks:
        resumed.check("-n", ranks, *TRAINING)
        shutil.copy(stored / "training" / "checkpoint.safetensors", resumed.ranks)
    np.testing.assert_allclose(train(resumed, "--calls", 2), train(fresh, "--calls", 5)[3:], rtol=1e-4)
    expected, found, first = merged(fresh), merged(resumed), weights_of(fresh.path)
    for name, weight in expected.items():
        np.testing.assert_allclose(found[name], weight, atol=1e-5)
        assert abs(weight - first[name]).max() > 0.1
