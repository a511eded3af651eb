"""A plan is saved, edited and applied again."""

import json

import pytest
from architectures import ARCHITECTURES, mlp
from harness import Case, Model, onnxshard

SIZES = {"batch": 4, "seq": 7, "past": 2, "bag": 4}
REQUESTS = [
    "-n 2",
    "-n 8 --strategy tensor",
    "--mesh 2x3 --strategy random --seed 5",
    "--mesh pp=2,dp=2 --strategy pp=pipeline,dp=data --dim batch=8",
    "-n 3 --split-io --align 16 --dim batch=1",
    "--mesh 2x2x2 --strategy random --seed 1",
    "--mesh tp=2,pp=3 --strategy tp=tensor,pp=pipeline",
    "--mesh dp=2,pp=2 --strategy pp=pipeline,dp=data --dim batch=256",
]


def save(case, *options):
    path = case.folder / "plan.json"
    onnxshard("plan", case.path, "--save", path, *options)
    return path


def edited(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


def written(case, *options):
    """The plan, and the bytes of each file."""
    done = onnxshard("partition", case.path, "-o", case.ranks, "--json", *options)
    return done.stdout, {path.name: path.read_bytes() for path in case.ranks.iterdir()}


@pytest.mark.parametrize("request_", REQUESTS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_saved_plan_gives_the_same_files(tmp_path, name, request_):
    case = Case(tmp_path, ARCHITECTURES[name](), SIZES)
    assert written(case, "--plan", save(case, *request_.split())) == written(case, *request_.split())


@pytest.mark.parametrize("is_annotated", [False, True])
def test_pins_and_annotations_give_the_same_files_when_saved_twice(tmp_path, is_annotated):
    case, options = Case(tmp_path, mlp(32), SIZES), ("-n", 2, "--pin", "x=_,x", "--pin", "relu4=x,_")
    if is_annotated:
        onnxshard("plan", case.path, *options, "--annotate", tmp_path / "annotated.onnx")
        case, options = Case(tmp_path, tmp_path / "annotated.onnx"), ()
    path = edited(save(case, "--plan", save(case, *options)), lambda plan: None)
    assert written(case, "--plan", path) == written(case, *options)


def test_the_choices_hold_whatever_is_cheapest_now(tmp_path):
    case = Case(tmp_path, ARCHITECTURES["decoder"](), SIZES)
    path = save(case, "--mesh", "2x2", "--strategy", "random")
    kept = case.plan("--plan", path)["mesh"]
    assert case.plan("--plan", path, "--seed", 1)["mesh"] == kept
    assert case.check("--plan", edited(path, lambda plan: plan.pop("choices")), "--seed", 1)["mesh"] != kept


def test_pins_are_kept_as_layouts(tmp_path):
    case = Case(tmp_path, mlp(32), SIZES)
    plan = case.check("--plan", save(case, "-n", 2, "--pin", "0.up.weight=x,_"))
    assert plan.layout("0.up.weight") == ["split 0 [1, 2, 16]"]


def test_options_beside_a_saved_plan(tmp_path):
    case = Case(tmp_path, mlp(32), SIZES)
    path = save(case, "-n", 2, "--strategy", "tensor", "--pin", "0.up.weight=_,x")
    plan = case.check("--plan", path, "--strategy", "tensor", "--pin", "0.up.weight=x,_")
    assert plan.layout("0.up.weight") == ["split 0 [1, 2, 16]"]
    for option, cause in ("--strategy=data", "has made its choices"), ("--dim=batch=x", "expected a whole number"):
        assert cause in onnxshard("plan", case.path, "--plan", path, option, status=2).stderr


def test_an_edit_is_followed_and_the_rest_is_searched(tmp_path):
    case = Case(tmp_path, mlp(32), SIZES)
    layouts = {"0.up.weight": "split 1 [2,8,8]", "1.up.weight": "split 0", "1.down.weight": "whole"}
    path = edited(save(case, "-n", 3, "--strategy", "tensor"), lambda plan: plan["axes"][0].update(layouts=layouts))
    plan = case.check("--plan", path)
    assert plan.layout("0.up.weight") == plan.layout("relu4") == ["split 1 [2, 8, 8]"]
    assert plan.layout("1.up.weight") == ["split 0 [1, 32, 1]"] and plan.layout("1.down.weight") == []


def staged(case, layouts):
    path = save(case, "-n", 3, "--strategy", "pipeline", "--dim", "batch=512")
    return edited(path, lambda plan: plan["axes"][0].update(layouts=layouts))


def test_the_stages_that_an_edit_leaves_open_are_balanced(tmp_path):
    m = Model()
    x = m.input("batch", 64)
    for layer in range(7):
        x = m.op("MatMul", x, m.weight(64, 64), outputs=[f"layer{layer}"])
    case = Case(tmp_path, m.output(x), SIZES)
    plan = case.check("--plan", staged(case, {"layer0": "on 0", "layer1": "on 1"}))
    assert [7 * rank["weights"] / plan["unsplit"]["weights"] for rank in plan["ranks"]] == [1, 3, 3]


@pytest.mark.parametrize(
    ("layouts", "cause"),
    [
        ({"relu4": "on 7"}, "only the stages 0 to 2"),
        ({"relu4": "split 0"}, "can only be on a stage"),
        ({"relu4": "whole"}, "can only be on a stage"),
        ({"relu4": "on 2", "1.down.weight": "on 0"}, "stages follow the order of the nodes"),
    ],
)
def test_a_bad_stage_is_named(tmp_path, layouts, cause):
    case = Case(tmp_path, mlp(32), SIZES)
    assert cause in onnxshard("plan", case.path, "--plan", staged(case, layouts), status=1).stderr


def test_a_plan_saved_on_windows(tmp_path):
    case = Case(tmp_path, mlp(32), SIZES)
    path = save(case, "-n", 2, "--strategy", "tensor")
    clean = case.plan("--plan", path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert case.plan("--plan", path) == clean


def hold(name, layout):
    return lambda plan: plan["axes"][0]["layouts"].update({name: layout})


BAD_EDITS = {
    "'0.up.wait'": hold("0.up.wait", "whole"),
    "'split 2'": hold("0.up.weight", "split 2"),
    "[1, 3, 5]": hold("0.up.weight", "split 1 [1, 3, 5]"),
    "'partial sum'": hold("0.up.weight", "partial sum"),
    "'sliced'": hold("0.up.weight", "sliced"),
    "must be text": hold("0.up.weight", 1),
    "make up the mesh": lambda plan: plan["axes"][0].update(size=3),
    "must be a pipeline or come before one": lambda plan: plan["axes"][0].update(micro_batches=2),
    "must be a number from 1": lambda plan: plan["axes"][0].update(micro_batches="two"),
    "damaged": lambda plan: plan["choices"]["axes"][0].update(picks="0 9999"),
    "version": lambda plan: plan.update(version=99),
    "no planning option 'colour'": lambda plan: plan["options"].append("colour red"),
}


@pytest.mark.parametrize("cause", BAD_EDITS)
def test_a_bad_edit_is_named(tmp_path, cause):
    case = Case(tmp_path, mlp(32), SIZES)
    path = edited(save(case, "-n", 2), BAD_EDITS[cause])
    assert cause in onnxshard("plan", case.path, "--plan", path, status=1).stderr


def test_saving_never_replaces_the_model(tmp_path):
    case = Case(tmp_path, mlp(8), SIZES)
    before = case.path.read_bytes()
    onnxshard("plan", case.path, "-n", 2, "--save", case.path, status=1)
    assert case.path.read_bytes() == before
