"""ONNX's multi-device annotations: written by --annotate, and read as pins."""

import itertools
import math

import numpy as np
import onnx
import pytest
from architectures import ARCHITECTURES, gpt, mlp
from harness import Case, Model, onnxshard
from onnx import numpy_helper
from rank_folders import complaint

SIZES = {"batch": 4, "seq": 7, "past": 2, "bag": 4}


def annotated(case, *options, name="annotated.onnx"):
    """The plan, and the annotated model as a case with the same inputs."""
    path = case.folder / name
    plan, copy = case.plan(*options, "--annotate", path), Case(case.folder / "again", path)
    copy.input_sets = case.input_sets
    return plan, copy


def specs(model):
    for node in model.graph.node:
        for notes in node.device_configurations:
            yield from ((node, spec) for spec in notes.sharding_spec)


def shards_by_device(array, spec):
    """Splits an array as onnx.proto says, and where it is silent, on uneven shards, as the ranks do."""
    entries = [(dim.axis, each) for dim in spec.sharded_dim for each in dim.simple_sharding]
    groups = {group.key: group.value for group in spec.index_to_device_group_map}
    for device, index in zip(spec.device, itertools.product(*(range(each.num_shards) for _, each in entries))):
        shard = array
        for dim in spec.sharded_dim:
            positions = np.arange(array.shape[dim.axis]).reshape([each.dim_value for each in dim.simple_sharding])
            own = [(i, each) for i, (axis, each) in zip(index, entries) if axis == dim.axis]
            for axis, (i, each) in enumerate(own):
                begin, end = (each.dim_value * k // each.num_shards for k in (i, i + 1))
                positions = positions.take(range(begin, end), axis)
            shard = shard.take(positions.ravel(), dim.axis)
        yield from ((member, shard) for member in groups.get(device, [device]))


@pytest.mark.parametrize("mesh", ["tp=4", "a=2,b=3"])
def test_the_annotations_describe_the_rank_files(tmp_path, mesh):
    case, options = Case(tmp_path, gpt(layers=1, vocabulary=96), SIZES), ("--mesh", mesh, "--strategy", "tensor")
    case.check(*options)
    model = onnx.load(annotated(case, *options)[1].path)
    assert model.ir_version >= 11 and [each.name for each in model.configuration] == [mesh]
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    ranks = [onnx.load(case.ranks / f"rank{rank}.onnx") for rank in range(model.configuration[0].num_devices)]
    stored = [{numpy_helper.to_array(each).tobytes() for each in rank.graph.initializer} for rank in ranks]
    split = [spec for _, spec in specs(model) if spec.tensor_name in weights and spec.sharded_dim]
    assert any(len(spec.sharded_dim[0].simple_sharding) > 1 for spec in split) and len(split) >= 5
    for spec in split:
        shards = dict(shards_by_device(weights[spec.tensor_name], spec))
        assert len(shards) == len(ranks) and all(shard.tobytes() in stored[rank] for rank, shard in shards.items())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt", "-n 5 --strategy tensor"),
        ("decoder", "-n 8 --strategy tensor"),
        ("gpt", "--mesh dp=2,tp=3 --strategy dp=data,tp=tensor"),
        ("cnn", "-n 3 --strategy spatial"),
        ("mlp", "--mesh tp=2,pp=2 --strategy pp=pipeline,tp=tensor"),
        ("gpt", "-n 2 --strategy pipeline"),
    ],
)
def test_an_annotated_model_gives_the_plan_again(tmp_path, name, options):
    case = Case(tmp_path, ARCHITECTURES[name](), SIZES)
    plan, copy = annotated(case, *options.split(), "--dim", "batch=4")
    again = copy.check("--dim", "batch=4")
    assert [axis["size"] for axis in again["mesh"]] == [axis["size"] for axis in plan["mesh"]]
    assert again.largest_share("work") < 0.8 and again.collectives
    for figure in "weights", "work":
        assert again.largest_share(figure) == pytest.approx(plan.largest_share(figure), rel=0.02)
    assert again["micro_batches"] == plan["micro_batches"]


def product():
    model = Model()
    hidden = model.op("MatMul", model.input(6, 8, name="x"), model.weight(8, 12, name="w"), outputs=["h"])
    return model.output(model.op("MatMul", hidden, model.weight(12, 4, name="v"), outputs=["y"]))


def add_spec(node, tensor, devices, *dims, configuration="mine"):
    """A device may be a list, which is a group. A dimension is (axis, shards) or (axis, shards, size)."""
    spec = node.device_configurations.add(configuration_id=configuration).sharding_spec.add(tensor_name=tensor)
    for index, device in enumerate(devices):
        spec.device.append(-1 - index if isinstance(device, list) else device)
        if isinstance(device, list):
            spec.index_to_device_group_map.add(key=-1 - index, value=device)
    for axis, shards, *size in dims:
        spec.sharded_dim.add(axis=axis).simple_sharding.add(
            num_shards=shards, dim_value=math.prod(size) if size else None
        )


def by_hand(tmp_path, devices, edit):
    source = product()
    model = source.proto()
    model.configuration.add(name="mine", num_devices=devices)
    edit(model, *model.graph.node)
    return Case(tmp_path, model, feeds=[source.feeds({})])


def split_dims(plan, name):
    return {step["axis"]: int(step["layout"].split()[1]) for step in plan["layouts"].get(name, [])}


def test_the_mesh_is_found_from_the_device_groups(tmp_path):
    def edit(model, first, second):
        add_spec(first, "x", [[0, 1, 2], [3, 4, 5]], (0, 2))
        add_spec(first, "w", [[0, 3], [1, 4], [2, 5]], (-1, 3, 12))
        add_spec(second, "y", [0, 3, 1, 4, 2, 5], (0, 3), (1, 2))

    case = by_hand(tmp_path, 6, edit)
    for options in [], ["-n", 6], ["--mesh", "dp=2,tp=3"]:
        plan = case.check(*options)
        assert [split_dims(plan, name) for name in "xwy"] == [{0: 0}, {1: 1}, {0: 1, 1: 0}]
    assert split_dims(case.check("--pin", "w=x,_"), "w") == {0: 0}
    assert not case.check("-n", 2, "--annotations", "none").collectives
    assert "annotated for 'mine' on 6 devices, not for one on 2" in complaint(
        onnxshard("plan", case.path, "-n", 2, status=1)
    )
    assert "does not follow the axes" in complaint(onnxshard("plan", case.path, "--mesh", "3x2", status=1))


def test_pipeline_stages_are_followed(tmp_path):
    def edit(model, first, second):
        first.device_configurations.add(configuration_id="mine", pipeline_stage=1)
        second.device_configurations.add(configuration_id="mine", pipeline_stage=2)

    plan = by_hand(tmp_path, 2, edit).check()
    assert [rank["weights"] for rank in plan["ranks"]] == [8 * 12 * 4, 12 * 4 * 4]


def test_annotations_that_contradict_each_other_are_refused(tmp_path):
    def two_layouts(model, first, second):
        add_spec(first, "w", [0, 1], (0, 2))
        add_spec(first, "w", [0, 1], (1, 2))

    def two_stages(model, first, second):
        for node, stage in (first, 0), (first, 1), (second, 1):
            node.device_configurations.add(configuration_id="mine", pipeline_stage=stage)

    for edit, cause in (two_layouts, "twice, with different layouts"), (two_stages, "two different pipeline stages"):
        assert cause in complaint(onnxshard("plan", by_hand(tmp_path, 2, edit).path, status=1))


def test_one_of_several_configurations_is_chosen(tmp_path):
    two = annotated(Case(tmp_path, mlp(), SIZES), "-n", 2, "--strategy", "tensor")[1]
    both = annotated(two, "-n", 3, "--strategy", "data", "--annotations", "none", name="both.onnx")[1]
    assert "choose one with --annotations" in complaint(onnxshard("plan", both.path, status=1))
    assert both.check("--annotations", "x=2").largest_share("weights") < 0.51
    assert both.check("-n", 3).largest_share("weights") == 1


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (("v", [0, 1, 2, 3], (0, 4)), "names no input or output"),
        (("w", [0, 1, 2, 3], (2, 4)), "splits axis 2, but the tensor has 2 dimensions"),
        (("w", [0, 1, 2, 3], (1, 2), (-1, 2)), "lists axis 1 twice"),
        (("w", [0, 1, 2, 3], (0, 4, 9)), "gives axis 0 the size 9, but it has 8"),
        (("w", [0, 1, 2, 3], (0, 2)), "has 2 shards, but lists 4 devices"),
        (("w", [0, 1, 2, 3], (0, 0)), "num_shards of 1 or more"),
        (("w", [0, 1, 2, 4], (0, 4)), "names device 4, but the configuration has devices 0 to 3"),
        (("w", [0, 1, 2, 2], (0, 4)), "names device 2 twice"),
        (("w", [[0, 1, 2, 3], []], (0, 2)), "group -2 that is empty"),
        (("w", [0, 1, 2], (0, 3)), "names 3 of the 4 devices"),
        (("w", [3, 2, 1, 0], (0, 4)), "row-major order"),
        (("w", [[0, 3], [1, 2]], (0, 2)), "row-major order"),
    ],
)
def test_a_senseless_spec_is_refused(tmp_path, spec, cause):
    case = by_hand(tmp_path, 4, lambda model, first, second: add_spec(first, *spec))
    line = complaint(onnxshard("plan", case.path, status=1))
    assert cause in line and f"the annotation of '{spec[0]}' on MatMul" in line


def test_a_senseless_configuration_is_refused(tmp_path):
    for devices, edit, cause in [
        (2, lambda model, node, _: add_spec(node, "w", [0], configuration="other"), "which the model does not define"),
        (0, lambda *_: None, "needs a num_devices from 1"),
        (2, lambda model, *_: model.configuration[0].device.append("gpu0"), "has 2 devices, but names 1"),
    ]:
        assert cause in complaint(onnxshard("plan", by_hand(tmp_path, devices, edit).path, status=1))


def test_external_weights_stay_reachable_and_the_input_is_safe(tmp_path):
    case = Case(tmp_path, mlp(), SIZES)
    onnx.save(onnx.load(case.path), case.path, save_as_external_data=True, location="taken.onnx.data")
    before = {path: path.read_bytes() for path in (case.path, tmp_path / "taken.onnx.data")}
    (tmp_path / "far").mkdir()
    (tmp_path / "link.onnx").symlink_to(case.path)
    for name in "beside.onnx", "far/away.onnx":
        assert annotated(case, "-n", 2, "--strategy", "tensor", name=name)[1].check().largest_share("weights") < 0.51
    assert not (tmp_path / "beside.onnx.data").exists() and (tmp_path / "far/away.onnx.data").exists()
    for name in "model.onnx", "link.onnx", "taken.onnx.data":
        refused = onnxshard("plan", case.path, "-n", 2, "--annotate", tmp_path / name, status=1)
        assert "never overwritten" in complaint(refused)
    assert all(path.read_bytes() == content for path, content in before.items())
