"""Each gradient rule against finite differences on the original, and each strategy against one rank."""

import os

import numpy as np
import pytest
from harness import Case, Model
from onnx import numpy_helper
from trainer import run, with_weights_as_inputs

SIZES = ({"a": 5, "b": 4, "h": 9}, {"a": 1, "b": 2, "h": 6})
STEP = 2e-3
INT_MIN = np.iinfo(np.int64).min
TRAIN = ("--train", "--freeze", "*", "--unfreeze", "trained*")
SEEDS = int(os.environ.get("ONNXSHARD_SEEDS", "0"))


def apart(low, high):
    """Values in random order on a grid, which a small step takes neither past each other nor past a round number."""

    def make(rng, shape):
        count = int(np.prod(shape))
        return low + (high - low) * (rng.permutation(count).reshape(shape) + 0.37) / max(count, 1)

    return make


class Probes(Model):
    """The loss is the sum of the sines of some results, each of which has trained weights of its own."""

    def __init__(self, opset=21):
        super().__init__(opset)
        self.results, self.trained = {}, []

    def x(self, *shape, low=-2, high=2, dtype=np.float32):
        """A trained weight or, for a dynamic shape, an input plus one."""
        static = [1 if isinstance(size, str) else size for size in shape]
        is_static = static == list(shape)
        values = apart(low, high) if is_static else lambda rng, shape: np.zeros(shape)
        self.trained.append(self.weight(*static, dtype=dtype, name=self.fresh("trained"), values=values))
        if is_static:
            return self.trained[-1]
        factor = self.input(*shape, dtype=dtype, values=lambda rng, shape: rng.uniform(-1, 1, shape))
        start = self.input(*shape, dtype=dtype, values=apart(low, high))
        return self.op("Add", start, self.op("Mul", factor, self.trained[-1]))

    def ids(self, *shape, low=0, high):
        return self.input(*shape, dtype=np.int64, values=(low, high))

    def probe(self, op_type, *operands, **attributes):
        result = self.op(op_type, *operands, **attributes)
        self.results[self.op("Cast", result if isinstance(result, str) else result[0], to=1)] = (op_type, self.trained)
        self.trained = []

    def with_loss(self):
        terms = [self.op("ReduceSum", self.op("Sin", result), keepdims=0) for result in self.results]
        return self.output(self.op("Sum", *terms), dtype=np.float32)


def unary(m):
    for op in """Abs Asinh Atan Ceil Cos Cosh Erf Exp Floor Gelu Identity Mish Neg Relu Round Sigmoid Sign Sin Sinh
        Softplus Softsign Tanh Elu Celu Selu LeakyRelu ThresholdedRelu HardSigmoid Shrink Dropout""".split():
        m.probe(op, m.x(7))
    for op in "Elu Celu Selu LeakyRelu ThresholdedRelu HardSigmoid".split():
        m.probe(op, m.x(7), alpha=0.7)
    for op in "Acos Asin Atanh Tan".split():
        m.probe(op, m.x(7, low=-0.8, high=0.8))
    for op in "Acosh Log Reciprocal Sqrt".split():
        m.probe(op, m.x(7, low=1.5, high=3))
    m.probe("HardSwish", m.x(9, low=-5, high=5))
    m.probe("Gelu", m.x(7), approximate="tanh")
    m.probe("Swish", m.x(7), alpha=1.5)
    m.probe("Cast", m.x(7, dtype=np.float64), to=1)


def broadcasts(m):
    for op in "Add Sub Mul Sum Mean".split():
        m.probe(op, m.x("a", 1, 3), m.x("b", 1))
    m.probe("Div", m.x("a", 3), m.x(3, low=1, high=2))
    m.probe("Mul", m.x("a", 3), m.x())
    m.probe("Pow", m.x("a", 3, low=0.5), m.x(3))
    m.probe("Pow", m.x("a", 3), 2.0)
    m.probe("Pow", m.x("a", 3, low=-1, high=1), 3.0)
    m.probe("Pow", m.x(4), np.int64(2))
    m.probe("PRelu", m.x("a", 3), m.x(3))
    m.probe("Where", m.input("a", 1, dtype=bool), m.x(3), m.x("a", 3))
    m.probe("Clip", m.x(9), m.x(low=-1, high=-0.9), m.x(low=0.9, high=1))
    for op in ("Min", "Max"):
        m.probe(op, m.x(2, 3), m.x(3), m.x(2, 1))
    x = m.x("a", 3)
    m.probe("Mul", x, x)


def products(m):
    for left, right in [
        (("a", 5), (5, 4)),
        (("a", "b", 3), (3, 5)),
        ((4,), ("a", 4, 3)),
        (("a", "b", 3), (3,)),
        (("b",), ("b",)),
        (("a", 1, 2, "b"), (3, "b", 2)),
    ]:
        m.probe("MatMul", m.x(*left, low=-1, high=1), m.x(*right, low=-1, high=1))
    m.probe("Gemm", m.x(2, "a"), m.x(5, 2), m.x(5), transA=1, transB=1, alpha=0.5, beta=1.5)
    m.probe("Gemm", m.x("a", "b"), m.x("b", 3), m.x("a", 1))
    m.probe("Gemm", m.x(3, 4), m.x(3, 5), m.x(), transA=1)
    m.probe("Gemm", m.x("a", 4), m.x(5, 4), transB=1)
    x, shared = m.x("a", 4), m.x(4, 4, low=-0.5, high=0.5)
    m.probe("Add", x, m.op("MatMul", m.op("Tanh", m.op("MatMul", x, shared)), m.op("Transpose", shared)))


def einsums(m):
    for equation, *operands in [
        ("bij,jk->bik", ("a", 3, 4), (4, 2)),
        ("...qd,...kd->...qk", ("a", 2, "b", 3), (1, 2, 4, 3)),
        ("ij,jk", (3, 4), (4, 2)),
        ("i,j->ij", ("a",), (3,)),
        ("i,i->", ("b",), ("b",)),
        ("ab,bc,cd->da", (2, 3), (3, 4), (4, 5)),
        ("ij,k->k", (3, 4), (2,)),
        ("ij,ij->i", (3, 1), (3, 4)),
        ("ij,ij->j", ("a", 3), (1, 3)),
        ("abc,dba->ba", (1, 1, 4), (1, 4, 1)),
        ("iij,jk->ik", (3, 3, 4), (4, 2)),
        (",ij->ji", (), (3, 4)),
        ("ii->", (4, 4)),
        ("ijk->ik", (2, "b", 4)),
        ("ij->ji", ("a", 3)),
    ]:
        m.probe("Einsum", *(m.x(*shape, low=-1, high=1) for shape in operands), equation=equation)


def shapes(m):
    m.probe("Reshape", m.x("a", "b", 6), [0, -1, 3])
    m.probe("Flatten", m.x("a", 2, 3), axis=2)
    m.probe("Squeeze", m.op("Unsqueeze", m.x("a", 3), [0, 2]), [0])
    m.probe("Transpose", m.x("a", 2, 3), perm=[1, 2, 0])
    m.probe("Expand", m.x("a", 1), [2, 1, 3])
    m.probe("Concat", m.x("a", 3), m.x("b", 3), m.x(2, 3), axis=0)
    first, _, last = m.op("Split", m.x("a", 9), [3, 3, 3], axis=1, outputs=3)
    m.probe("Mul", first, last)
    m.probe("Slice", m.x("a", 7), [1, -5], [9, -1], [0, 1])
    m.probe("Slice", m.x("a", 7), [-2], [INT_MIN], [1], [-2])
    m.probe("Tile", m.x("a", 3), [2, 2])
    m.probe("Trilu", m.x("a", 4), np.int64(1))
    m.probe("CumSum", m.x("a", 4), np.int64(1), exclusive=1)
    m.probe("DepthToSpace", m.x("a", 8, 2, 3), blocksize=2, mode="CRD")
    m.probe("SpaceToDepth", m.x("a", 2, 4, 2), blocksize=2)
    m.probe("Pad", m.x("h", 5), [1, -1, 2, 3], 0.5)
    for mode in ("reflect", "edge", "wrap"):
        m.probe("Pad", m.x(7, 4), [2, 1, 1, 2], mode=mode)


def lookups(m):
    m.probe("Gather", m.x(7, 4), m.ids("a", "b", low=-7, high=7))
    m.probe("Gather", m.x("a", 5, 2), m.input("b", dtype=np.int32, values=(-5, 5)), axis=1)
    m.probe("Gather", m.x("a", 4), np.int64(-1), axis=-1)
    m.probe("GatherElements", m.x("a", 4), m.ids("a", 6, low=-4, high=4), axis=1)
    m.probe("GatherElements", m.x(4, 5), m.ids(3, 2, high=4))
    m.probe("GatherND", m.x(4, 5, 3), m.ids("a", 2, high=4))
    table = m.x(7, 4, low=-1, high=1)
    m.probe("MatMul", m.op("Gather", table, m.ids("a", high=7)), m.op("Transpose", table))


def reductions(m):
    for i, op in enumerate("Sum Mean SumSquare L1 L2 LogSumExp Max Min".split()):
        m.probe(f"Reduce{op}", m.x("a", 4, 2, low=-1, high=1.1), [[0], [1], [0, -1]][i % 3], keepdims=i % 2)
    m.probe("ReduceLogSum", m.x("a", 4, low=0.5))

    m.probe("GlobalAveragePool", m.x("a", 2, "b", 3))
    m.probe("GlobalMaxPool", m.x(2, 2, 4, 3))
    for op in ("Softmax", "LogSoftmax"):
        m.probe(op, m.x("a", 5))
        m.probe(op, m.x("b", 3), axis=0)


def normalizations(m):
    m.probe("LayerNormalization", m.x("a", 6), m.x(6), m.x(6))
    m.probe("LayerNormalization", m.op("Neg", m.x("a", 3, 4)), m.x(3, 4), axis=1, epsilon=0.1)
    m.probe("RMSNormalization", m.x("a", 6), m.x(6))
    m.probe("InstanceNormalization", m.x("a", 3, "h"), m.x(3), m.x(3))
    m.probe("GroupNormalization", m.x("a", 6, "h"), m.x(6), m.x(6), num_groups=3)

    for mode in (0, 1):
        statistics = m.weight(3), m.constant(1 + np.abs(m.random(3)))
        operands = m.x("a", 3, "h"), m.x(3), m.x(3), *statistics
        m.probe("BatchNormalization", *operands, training_mode=mode, outputs=1 + 2 * mode)


def losses(m):
    for op in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
        m.probe(op, m.x("a", 7), m.ids("a", high=7))
        m.probe(op, m.x("a", 5, "b"), m.ids("a", "b", high=5), reduction="none", ignore_index=2)
        m.probe(op, m.x(6, 5), [1, -100, 4, 0, -100, 1], m.weight(5, values=apart(0.5, 2)), ignore_index=-100)
        m.probe(op, m.x("a", 4), m.input("a", dtype=np.int32, values=(0, 4)), reduction="sum")
    m.probe("Identity", m.op("SoftmaxCrossEntropyLoss", m.x("a", 4), m.ids("a", high=4), outputs=2)[1])


def convolutions(m):
    def kernel(*shape):
        return m.x(*shape, low=-0.3, high=0.3)

    m.probe("Conv", m.x("a", 3, "h", 5), kernel(4, 3, 3, 3), m.x(4), pads=[1] * 4)
    m.probe("Conv", m.x(2, 4, 9, "h"), kernel(6, 2, 3, 2), strides=[2, 3], pads=[2, 0, 1, 1], group=2)
    m.probe("Conv", m.x("a", 3, "h"), kernel(3, 1, 3), dilations=[2], group=3)
    m.probe("Conv", m.x("a", 2, "h", 4), kernel(3, 2, 1, 1), strides=[2, 2])
    m.probe("Conv", m.x(1, 2, "h"), kernel(2, 2, 4), strides=[2], auto_pad="SAME_LOWER")
    m.probe("Conv", m.x(1, 1, 4, 3, 5), kernel(2, 1, 2, 2, 3), pads=[1, 0, 1, 0, 1, 1])
    wide = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    m.probe("Conv", m.x("a", 24, "h", 3, low=-0.5, high=0.5), kernel(3, 24, 3, 2), **wide)
    m.probe("ConvTranspose", m.x(2, 3, "b"), kernel(3, 24, 3), strides=[2], pads=[1, 0])
    m.probe("Conv", m.x(2, 2, 5), kernel(2, 2, 2), pads=[3, 2])
    m.probe("ConvTranspose", m.x("a", 3, "b", 3), kernel(3, 2, 2, 2), m.x(2), strides=[2, 2])
    spread = {"strides": [3], "pads": [1, 2], "output_padding": [1], "dilations": [2]}
    m.probe("ConvTranspose", m.x(2, 4, "h"), kernel(4, 3, 3), group=2, **spread)


def pools(m):
    m.probe("MaxPool", m.x(2, 2, 7, 4, low=-3, high=3), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    m.probe("MaxPool", m.x("a", 2, "h"), kernel_shape=[2], strides=[2], ceil_mode=1)
    m.probe("MaxPool", m.x(1, 2, "h"), kernel_shape=[2], dilations=[2])
    m.probe("AveragePool", m.x("a", 2, "h", 4), kernel_shape=[2, 2], strides=[2, 2])
    for counts in (0, 1):
        window = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
        m.probe("AveragePool", m.x(2, 2, "h"), count_include_pad=counts, **window)
    m.probe("AveragePool", m.x(1, 2, "h"), kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER")


def resizes(m):
    def scales(*values):
        return np.array([1, 1, *values], np.float32)

    floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    m.probe("Resize", m.x("a", 2, "h", 3), None, scales(2, 2), **floor)
    m.probe("Resize", m.x(1, 2, "h", 3), None, scales(2, 2), mode="linear")
    m.probe("Resize", m.x(1, 2, 9, 6), None, scales(0.5, 1.5), mode="linear")
    m.probe("Resize", m.x(1, 2, 7, 4), None, scales(2, 1), mode="cubic")
    corners = {"coordinate_transformation_mode": "align_corners"}
    m.probe("Resize", m.x(2, 2, 5, 4), None, None, [2, 2, 8, 3], mode="linear", **corners)
    m.probe("Resize", m.x(1, 2, 7, 4), None, None, [11, 3], axes=[2, 3])


def attention(m):
    def x(*shape):
        return m.x(*shape, low=-1, high=1)

    pasts = x("a", 2, "b", 4), x("a", 2, "b", 4)
    m.probe("Attention", x("a", 4, 3, 4), x("a", 2, 3, 4), x("a", 2, 3, 4), None, *pasts, is_causal=1, outputs=3)
    m.probe("Attention", x("a", 3, 6), x("a", 5, 6), x("a", 5, 9), x(3, 5), q_num_heads=3, kv_num_heads=3, scale=0.7)
    m.probe("Attention", x(2, 2, 3, 2), x(2, 1, 4, 2), x(2, 1, 4, 2), np.tri(3, 4, dtype=bool))
    m.probe("RotaryEmbedding", x("a", 3, "b", 4), x("a", "b", 2), x("a", "b", 2))
    partly = {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": 1}
    m.probe("RotaryEmbedding", x("a", 3, 12), x(7, 2), x(7, 2), m.ids("a", 3, high=7), **partly)


def control_flow(m):
    x, w, then, otherwise = m.x("a", 3), m.x(3, 3, low=-0.5, high=0.5), m.body(), m.body()
    then.output(then.op("MatMul", x, w), dtype=np.float32)
    otherwise.output(otherwise.op("Tanh", x), dtype=np.float32)
    count = m.op("Gather", m.op("Shape", x), 0)
    m.probe("If", m.op("Greater", count, 2), then_branch=then, else_branch=otherwise)

    def loop_body():
        body = m.body()
        trip = body.input(dtype=np.int64)
        return body.output(body.op("Identity", body.input(dtype=bool)), dtype=bool), trip

    (body, trip), first, w, steps = loop_body(), m.x("a", 3), m.x(3, 3, low=-0.5, high=0.5), m.x(4, 3)
    state = body.op("Tanh", body.op("Add", body.op("MatMul", body.input("a", 3), w), body.op("Gather", steps, trip)))
    body.output(state, body.op("Mul", state, state), dtype=np.float32)
    m.probe("Add", *m.op("Loop", np.int64(4), None, first, body=body, outputs=2))

    # An embedding bag, whose bags differ in size.
    (body, trip), table, ids = loop_body(), m.x(7, 4), m.ids(6, high=7)
    bag = body.op("Slice", ids, [1], body.op("Add", body.op("Unsqueeze", trip, [0]), 2))
    body.output(body.op("ReduceSum", body.op("Gather", table, bag), [0], keepdims=0), dtype=np.float32)
    m.probe("Loop", count, None, body=body)


FAMILIES = [unary, broadcasts, products, einsums, shapes, lookups, reductions, normalizations, losses]
FAMILIES += [convolutions, pools, resizes, attention, control_flow]
families = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)


def build(folder, family):
    model = Probes(opset=24)
    family(model)
    feeds = [model.feeds(sizes) for sizes in SIZES]
    return model, feeds, Case(folder, model.with_loss(), feeds=feeds)


@families
def test_rules_agree_with_finite_differences(tmp_path, family):
    model, feeds, case = build(tmp_path, family)
    case.check("-n", 1, *TRAIN)
    session = with_weights_as_inputs(model, model.results)
    weights = {each.name: np.array(numpy_helper.to_array(each)) for each in model.weights}
    for index, feed in enumerate(feeds):
        gradients = run(case, index)
        for position, (op_type, trained) in enumerate(model.results.values()):
            for name in trained:
                gradient = gradients[f"{name}.grad"]
                for _ in range(3):
                    direction = model.rng.uniform(-1, 1, gradient.shape)
                    moved = [np.asarray(weights[name] + step * direction, gradient.dtype) for step in (STEP, -STEP)]
                    above, below = (session.run(None, feed | {name: each})[position] for each in moved)
                    slope = (np.sin(above, dtype=float) - np.sin(below, dtype=float)).sum() / (2 * STEP)
                    rounding = np.finfo(np.float32).eps * np.linalg.norm(above) / STEP
                    allowed = 1e-3 * max(np.linalg.norm(gradient), 1) + rounding
                    assert abs(slope - (gradient * direction).sum()) < allowed, f"{op_type} {position}, {name}"


@families
def test_strategies_agree_with_one_rank(tmp_path, family):
    """With SEEDS, every strategy of every node on three ranks, and that many plans on a mesh."""
    _, _, case = build(tmp_path, family)
    assert not SEEDS or case.check_every_strategy("-n", 3, *TRAIN)
    for seed, mesh in enumerate(["3", "2x2"] + ["2x2"] * SEEDS):
        assert case.check("--mesh", mesh, "--strategy", "random", "--seed", seed, *TRAIN).split_ops
