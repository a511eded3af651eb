"""`onnxshard check` and its snapshots."""

import json

import architectures
import numpy as np
import onnx
import pytest
from harness import Case, Model, onnxshard
from onnx import helper, numpy_helper

OPTIONS = "-n", 2, "--strategy", "tensor", "--dim", "batch=8"


@pytest.fixture
def case(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    made = Case(tmp_path, architectures.mlp(16), {"batch": 3}, {"batch": 1})
    made.snapshot = tmp_path / "golden" / "snap shot"
    yield made
    assert not [*tmp_path.glob("temporary/*"), *tmp_path.rglob("*partial*")]


def check(case, *options, status=0):
    done = onnxshard("check", case.path, case.snapshot, *options, status=status)
    return done.stdout + done.stderr


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scale_weight(case, name, factor):
    model = onnx.load(case.path)
    weight = next(each for each in model.graph.initializer if each.name == name)
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(factor), name))
    onnx.save(model, case.path)


def test_a_snapshot_is_reproducible_and_remembers_its_options(case):
    assert "make one with --update" in check(case, *OPTIONS, status=1)
    assert check(case, "--update", *OPTIONS).startswith("saved")
    first = contents(case.snapshot)
    assert first["plan.txt"].decode() == onnxshard("plan", case.path, "--outline", *OPTIONS).stdout
    assert check(case).startswith("matches") and check(case, *OPTIONS).startswith("matches")
    check(case, "--update")
    assert contents(case.snapshot) == first
    for name in "plan.txt", "snapshot.json":  # as Git and editors leave them on Windows
        (case.snapshot / name).write_bytes(b"\xef\xbb\xbf" + first[name].replace(b"\n", b"\r\n"))
    check(case)


def test_a_changed_plan_is_shown_line_by_line(case):
    check(case, "--update", *OPTIONS)
    pinned = *OPTIONS, "--pin", "0.up.weight=x,_"
    text = check(case, *pinned, status=1)
    assert "  - weight 0.up.weight: x split 1 [1, 2, 32]\n  + weight 0.up.weight: x split 0 [1, 2, 8]\n" in text
    assert "1.down.weight" not in text and "the plan differs from" in text
    check(case, "--update", *pinned)
    check(case)


def test_changed_outputs_fail_but_rounding_does_not(case):
    check(case, "--update", *OPTIONS, "-i", case.input_sets[0], "-i", case.input_sets[1])
    saved = contents(case.snapshot)
    assert saved["test_data_set_1/input_0.pb"] == (case.input_sets[1] / "input_0.pb").read_bytes()
    scale_weight(case, "1.down.bias", 1 + 1e-6)
    check(case)
    scale_weight(case, "1.down.bias", 1.01)
    text = check(case, status=1)
    assert "test_data_set_0:\n  'y': at [" in text and "tolerance 0.0001" in text and "the outputs differ from" in text
    assert contents(case.snapshot) == saved
    check(case, "--update")
    changed = {name for name, now in contents(case.snapshot).items() if now != saved[name]}
    assert changed == {"test_data_set_0/output_0.pb", "test_data_set_1/output_0.pb"}
    (case.snapshot / "test_data_set_1" / "output_0.pb").unlink()
    assert "'y': it is not in the snapshot" in check(case, status=1)


def test_an_update_loses_nothing(case):
    case.snapshot.mkdir(parents=True)
    (case.snapshot / "plan.txt").write_text("mine")
    assert "will not replace" in check(case, "--update", *OPTIONS, status=1)
    (case.snapshot / "plan.txt").unlink()
    check(case, "--update", *OPTIONS, "-i", case.input_sets[0])
    saved = contents(case.snapshot)
    for notes in case.snapshot / "notes", case.snapshot / "test_data_set_0" / "notes":
        notes.touch()
        assert "'notes'" in check(case, "--update", status=1)
        notes.unlink()
    onnx.save(architectures.mlp(8).proto(), case.path)  # which cannot take the inputs that were given
    assert "input 'x'" in check(case, "--update", status=1)
    assert contents(case.snapshot) == saved


def test_malformed_snapshots_and_calls(case):
    check(case, "--update", *OPTIONS)
    assert "needs --update" in check(case, "-i", case.input_sets[0], status=2)
    assert "--mesh" in check(case, "--mesh", "2xx", status=2)
    index = json.loads((case.snapshot / "snapshot.json").read_text())
    for change, message in [
        ({"version": 2}, "format version 2"),
        ({"sets": 0}, '"sets"'),
        ({"sets": 50}, "cannot read the folder"),
        ({"options": ["output /tmp"]}, "not a planning option"),
        ({"options": ["mesh 2xx"]}, "snapshot.json: --mesh"),
        ({"options": ["mesh 2", "whole-io", "split-io"]}, "snapshot.json: --whole-io"),
        ({"options": []}, "snapshot.json: give the number of ranks"),
    ]:
        (case.snapshot / "snapshot.json").write_text(json.dumps(index | change))
        assert message in check(case, status=1)


def test_maps_and_inputs_with_defaults(case):
    model = Model()
    x, weight = model.input("batch", 4), model.weight(4, 2, name="w")
    model.inputs.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [4, 2]))
    scores = model.op("MatMul", x, weight)
    for labels in {"classlabels_strings": ["a", "b"]}, {"classlabels_int64s": [3, 5]}:
        model.output(model.op("ZipMap", scores, domain="ai.onnx.ml", **labels))
    onnx.save(model.proto(), case.path)
    check(case, "--update", "-n", 2)
    check(case)
    scale_weight(case, "w", 2)
    assert "in item 0" in check(case, status=1)
