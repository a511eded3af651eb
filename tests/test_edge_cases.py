"""Empty tensors, omitted inputs, and other corners of operators and plans, each in its smallest form."""

import numpy as np
import pytest
from harness import Case, Model, onnxshard
from onnx import TensorProto, helper, load, shape_inference


def test_micro_batches_of_an_output_are_not_split_again(tmp_path):
    m = Model()
    m.output(m.op("Tanh", m.op("MatMul", m.op("MatMul", m.input("batch", 4), m.weight(4, 4)), m.weight(4, 4))))
    options = ("--mesh", "pp=2,dp=2", "--micro-batches", 2, "--split-io", "--dim", "batch=64")
    case = Case(tmp_path, m, {"batch": 8}, {"batch": 5})
    assert case.check(*options, "--strategy", "pp=pipeline,dp=data").largest_share("work") < 0.3
    for seed in range(4):
        case.check(*options, "--strategy", "pp=pipeline,dp=random", "--seed", seed)


def test_a_mean_of_nothing_is_zero(tmp_path):
    m = Model()
    m.output(m.op("ReduceMean", m.input("a", 2), [0]))
    assert ("ReduceMean", "reduced dimension") in Case(tmp_path, m, {"a": 0}).check_every_strategy("-n", 2)


@pytest.mark.parametrize(("op", "outputs"), [("MaxPool", 2), ("AveragePool", 1)])
def test_a_pool_whose_last_window_is_dropped(tmp_path, op, outputs):
    m = Model(opset=18)
    window = {"kernel_shape": [2, 2], "strides": [3, 2], "pads": [0, 0, 1, 0], "ceil_mode": 1}
    for width in (5, "a"):
        m.output(m.op(op, m.input(3, 2, 6, width), outputs=outputs, **window))
    case = Case(tmp_path, m, {"a": 7}, {"a": 4})
    assert len(case.check_every_strategy("-n", 3)) >= 3
    for seed in range(3):
        case.check("--mesh", "3x2", "--strategy", "random", "--seed", seed)


def test_a_stage_may_start_just_before_a_quantiser(tmp_path):
    m = Model()
    early, other = (m.op("MatMul", m.input("a", 512), m.weight(512, 256)) for _ in range(2))
    late = m.op("Reshape", early, [-1, 16, 16], outputs=["late"])
    m.output(other, m.op("QuantizeLinear", late, 0.5, np.uint8(128)))
    plan = Case(tmp_path, m, {"a": 3}).check("-n", 2, "--strategy", "pipeline", "--micro-batches", 1)
    assert (plan.layout(early), plan.layout(late)) == (["on 0"], ["on 1"])


def test_a_last_input_that_is_omitted_by_name(tmp_path):
    """It makes ONNX Runtime crash on the original, so a model without it stands in."""
    paths = []
    for omitted in ([None], []):
        m = Model()
        m.output(m.op("LayerNormalization", m.input(4, 3, 4), m.weight(4), *omitted))
        paths.append(Case(tmp_path / str(len(omitted)), m).path)
    onnxshard("partition", paths[0], "-o", tmp_path / "ranks", "-n", 2, "--strategy", "data")
    onnxshard("verify", paths[1], tmp_path / "ranks")


def test_a_computed_zero_never_copies_a_size_unnoticed(tmp_path):
    m = Model()
    x, other = m.input("a", 6), m.input("b")
    y = m.op("Reshape", x, m.op("Concat", m.op("Shape", other), [2, 3], axis=0))
    m.output(y, m.op("Shape", y))
    case = Case(tmp_path, m, {"a": 4, "b": 4}, {"a": 4, "b": 0})
    onnxshard("partition", case.path, "-o", case.ranks, "-n", 1)
    onnxshard("verify", case.path, case.ranks, "-i", case.input_sets[0])
    failure = onnxshard("run", case.ranks, "-i", case.input_sets[1], "-o", tmp_path / "outputs", status=1)
    assert "cannot be reshaped" in failure.stderr


def test_an_output_that_is_an_input_has_its_layout(tmp_path):
    m = Model()
    x = m.input("a", 5)
    m.output(x, m.op("MatMul", m.op("Tanh", x), m.weight(5, 4)), dtype=np.float32)
    options = ("--mesh", "p=2,q=2", "--strategy", "p=pipeline,q=random", "--split-io", "--seed")
    plans = [Case(tmp_path, m, {"a": 6}).check(*options, seed) for seed in range(6)]
    assert any(plan["mesh"][1]["split"] for plan in plans)


def test_a_transposed_matrix_times_a_vector(tmp_path):
    """The If keeps ONNX Runtime from fusing the two in the original, and is gone from the ranks."""
    m = Model()
    x, vector = m.op("Transpose", m.input("a", 3)), m.input("a")
    then, otherwise = m.body(), m.body()
    then.output(then.op("MatMul", x, vector))
    otherwise.output(otherwise.op("Neg", vector))
    surely = m.op("Greater", m.op("Size", vector), np.int64(-1))
    m.output(m.op("If", surely, then_branch=then, else_branch=otherwise))
    assert ("MatMul", "rows") in Case(tmp_path, m, {"a": 4}).check_every_strategy("-n", 2)


def test_a_sum_of_nothing_keeps_its_bias(tmp_path):
    m = Model()
    m.output(m.op("Gemm", m.input(8, "k"), m.input("n", "k"), m.input(8, "n"), transB=1))
    assert ("Gemm", "rows") in Case(tmp_path, m, {"k": 0, "n": 3}, {"k": 1, "n": 3}).check_every_strategy("-n", 2)


def test_a_copied_size_of_zero_beside_a_computed_one(tmp_path):
    m = Model()
    x = m.op("Relu", m.input("a", "b"))
    y = m.op("Reshape", x, m.op("Concat", m.op("Gather", m.op("Shape", x), [0]), [0, 1], axis=0))
    m.output(m.op("Tanh", y))
    assert ("Reshape", "dimension") in Case(tmp_path, m, {"a": 3, "b": 0}).check_every_strategy("-n", 2)


@pytest.mark.parametrize("shared", [1, "b"])
def test_batches_of_indices_may_share_their_data(tmp_path, shared):
    m = Model()
    indices = m.input("a", 2, 1, dtype=np.int64, values=(0, 5))
    m.output(m.op("GatherND", m.input(shared, 5, 3), indices, batch_dims=1), dtype=np.float32)
    assert ("GatherND", "indices") in Case(tmp_path, m, {"a": 4, "b": 1}).check_every_strategy("-n", 2)


@pytest.mark.parametrize(("rows", "width"), [(2, "other"), ("a", "other"), (2, 4), ("a", 4)])
def test_an_empty_part_does_not_size_a_concatenation(tmp_path, rows, width):
    m = Model()
    empty, full = m.input("none", width), m.input(rows, "b")
    for parts in ((empty, full), (full, empty)):
        joined = m.op("Concat", *parts, axis=0)
        m.output(m.op("Shape", joined), m.op("ReduceMean", joined, [1]))
    case = Case(tmp_path, m, {"none": 0, "other": 1, "a": 2, "b": 5}, {"none": 3, "other": 4, "a": 2, "b": 4})
    assert ("ReduceMean", "reduced dimension") in case.check_every_strategy("-n", 2)


def test_state_that_is_also_an_output(tmp_path):
    m = Model()
    past = m.input("a", 6, name="past")
    m.output(m.op("Concat", past, m.op("Tanh", m.input("b", 6)), axis=0, outputs=["present"]), past, dtype=np.float32)
    split = Case(tmp_path, m, {"a": 2, "b": 3}).check_every_strategy("-n", 3, "--state", "past=present")
    assert ("Concat", "dimension") in split


def test_an_infinity_times_a_sum_of_both_signs(tmp_path):
    m = Model()
    m.output(m.op("Einsum", m.input(3, name="x"), m.input(4, name="y"), equation="a,b->a"))
    case = Case(tmp_path, m, feeds=[{"x": np.float32([np.inf, 1, 2]), "y": np.float32([-1, -1, 3, 3])}])
    assert ("Einsum", "kept label") in case.check_every_strategy("-n", 2)


def test_a_transform_of_a_matrix_gains_a_dimension(tmp_path):
    m = Model()
    y = m.op("DFT", m.op("Tanh", m.input("a", 8)), None, np.int64(0))
    m.output(m.op("Shape", y), m.op("ReduceSum", y, [-1]))
    assert ("Tanh", "dimension") in Case(tmp_path, m, {"a": 4}).check_every_strategy("-n", 2)


@pytest.mark.parametrize("shapes", [(4, 4, 3), (4, 1, 3)])
def test_an_infinity_times_a_product_of_both_signs(tmp_path, shapes):
    m = Model()
    m.output(m.op("Einsum", *(m.input(size, name=name) for name, size in zip("xyz", shapes)), equation="b,b,a->a"))
    feed = {"x": np.float32([-1, -1, 3, 3]), "y": np.ones(shapes[1], np.float32), "z": np.float32([np.inf, 1, 2])}
    assert ("Einsum", "kept label") in Case(tmp_path, m, feeds=[feed]).check_every_strategy("-n", 2)


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, None), (np.int32, None), (np.int32, 0), (np.int8, 1)])
def test_a_dequantised_tensor_is_sliced(tmp_path, dtype, zero_point):
    m = Model()
    codes = m.input("a", dtype=dtype, values=(-100, 0), name="codes")
    x = m.op("DequantizeLinear", codes, 0.5, None if zero_point is None else dtype(zero_point))
    y = m.op("Einsum", x, equation="a->a") if zero_point else m.op("Neg", x)  # an If guards Einsum from empty shards
    pins = ("--pin", f"{x}=_", "--pin", f"{y}=p")
    case = Case(tmp_path, m.output(y), {"a": 5})
    plans = (case.check("--mesh", "p=2", "--strategy", "random", "--seed", seed, *pins) for seed in range(20))
    assert any(list(plan.split_ops) == ["Einsum" if zero_point else "Neg"] for plan in plans)


def test_the_largest_of_nothing_is_marked_nowhere(tmp_path):
    m = Model()
    m.output(m.op("Hardmax", m.input(2, "a")))
    assert ("Hardmax", "searched dimension") in Case(tmp_path, m, {"a": 0}, {"a": 1}).check_every_strategy("-n", 2)


def test_an_output_that_is_always_empty(tmp_path):
    m = Model()
    m.output(m.op("CumSum", m.input(0, 2, name="x"), np.int64(1), outputs=["y"]))
    pins = ("--pin", "x=_,p", "--pin", "y=_,p")
    assert Case(tmp_path, m).check("--mesh", "p=2", "--strategy", "propagate", "--split-io", *pins).split_ops["CumSum"]


def test_a_branch_that_declares_a_stale_size(tmp_path):
    """The original runs because ONNX Runtime puts the branch in the If's place."""
    m = Model()
    x, branches = m.input(4, "a"), {"then_branch": m.body(), "else_branch": m.body()}
    for body in branches.values():
        body.outputs.append(helper.make_tensor_value_info(body.op("Identity", x), TensorProto.FLOAT, [4, 8]))
    y = m.op("If", m.op("Greater", 1.0, 0.0), **branches)
    case = Case(tmp_path, m.output(y), {"a": 5})
    assert case.check("--mesh", "p=2", "--strategy", "propagate", "--pin", f"{y}=p,_").layout(y)
    rank = load(case.ranks / "rank0.onnx").graph
    bodies = [attribute.g for node in rank.node if node.op_type == "If" for attribute in node.attribute]
    assert [body.output[0].type.tensor_type.shape.dim[1].dim_value for body in bodies] == [0, 0]


@pytest.mark.parametrize(
    ("op", "window"),
    [
        ("AveragePool", {"count_include_pad": 1, "pads": [0, 0, 1, 0]}),
        ("AveragePool", {"count_include_pad": 1}),
        ("MaxPool", {"dilations": [1, 3], "strides": [3, 4]}),
        ("MaxPool", {"dilations": [1, 3], "strides": [3, 4], "outputs": 2}),
        ("MaxPool", {"dilations": [1, 3], "strides": [3, 4], "outputs": 2, "storage_order": 1}),
    ],
)
def test_a_dropped_window_beside_one_that_padding_cannot_replace(tmp_path, op, window):
    m = Model(opset=19)
    y = m.op(op, m.input(3, 2, 6, 5), **{"kernel_shape": [2, 2], "strides": [3, 2], "ceil_mode": 1} | window)
    case = Case(tmp_path, m.output(y))
    assert len(case.check_every_strategy("-n", 2)) >= 3
    case.check("-n", 1)
    shape_inference.infer_shapes(load(case.ranks / "rank0.onnx"), strict_mode=True)


def test_a_size_found_at_run_time_does_not_cut_what_comes_before_it(tmp_path):
    m = Model()
    x = m.op("Tanh", m.input(6, 2))
    some = m.op("Slice", x, m.input(1, dtype=np.int64, values=(0, 1)), [-99], [1], [-2])
    rows = m.op("ReduceSum", some, [1], keepdims=0)
    count = m.op("Size", some)
    sizes = m.op("Add", m.op("Mul", count, [1, -1]), [0, 6])
    m.output(m.op("Split", rows, sizes, outputs=2), dtype=np.float32)
    assert {"Slice", "ReduceSum"} <= {op for op, _ in Case(tmp_path, m).check_every_strategy("-n", 2)}


@pytest.mark.parametrize(("equation", "order"), [("abcd->cdb", [1, 2, 0]), ("a...d->d...", [2, 0, 1])])
def test_a_lone_operand_that_is_summed_and_transposed(tmp_path, equation, order):
    """ONNX Runtime is wrong on the original, so a ReduceSum and a Transpose stand in."""
    m, plain = Model(), Model()
    m.output(m.op("Einsum", m.input(4, 3, 3, 2), equation=equation, outputs=["y"]))
    total = plain.op("ReduceSum", plain.input(4, 3, 3, 2), [0], keepdims=0)
    plain.output(plain.op("Transpose", total, perm=order, outputs=["y"]))
    case, reference = Case(tmp_path / "einsum", m), Case(tmp_path / "plain", plain)
    for pin in ("y=p,_,_", "y=_,p,_"):
        onnxshard("partition", case.path, "-o", case.ranks, "--mesh", "p=2", "--strategy", "propagate", "--pin", pin)
        onnxshard("verify", reference.path, case.ranks)


def test_a_size_that_is_found_in_a_weight(tmp_path):
    m = Model()
    table = m.weight(20, 10)
    found = m.op("GatherND", table, m.op("Transpose", m.op("NonZero", table)))
    y = m.op("ScatterND", m.op("Tile", found, [1]), m.input(1, dtype=np.int64), 1.0)
    case = Case(tmp_path, m.output(y, m.op("MatMul", m.input("a", 200), found), dtype=np.float32), {"a": 3})
    assert case.check("--mesh", "p=2", "--strategy", "propagate", "--pin", f"{y}=p").split_ops["Tile"]


def test_a_transpose_that_moves_nothing_after_a_product(tmp_path):
    """ONNX Runtime would fuse it as a real one, but for the bias that the original omits by name."""
    m = Model(opset=17)
    m.output(m.op("Transpose", m.op("Gemm", m.input(3, 4), m.input(4, 3), None), perm=[0, 1]))
    assert ("Gemm", "rows") in Case(tmp_path, m).check_every_strategy("-n", 2)


def test_groups_in_double_precision_with_statistics_in_single(tmp_path):
    m = Model()
    scale, bias = (m.weight(4, dtype=np.float64) for _ in range(2))
    m.output(m.op("GroupNormalization", m.input(2, 4, 6, dtype=np.float64), scale, bias, num_groups=2))
    assert {by for _, by in Case(tmp_path, m).check_every_strategy("-n", 2)} == {"batch", "groups"}


@pytest.mark.parametrize("bounds", [(-1, 3, 1), (4, -1, -1)])
def test_a_range_with_negative_bounds_that_one_gather_is_left_to_read(tmp_path, bounds):
    m = Model()
    indices = m.op("Range", *(m.input(dtype=np.int64, values=(bound, bound + 1)) for bound in bounds))
    for _ in range(2):
        m.output(m.op("MatMul", m.op("Gather", m.input(5, 64), indices), m.weight(64, 64)), dtype=np.float32)
    assert Case(tmp_path, m).check("-n", 2, "--strategy", "pipeline").largest_share("weights") == 0.5
