"""Every strategy of the less common standard operators, with even, uneven and empty shards."""

import numpy as np
from families import family_tests
from harness import pairs

SIZES = ({"a": 7, "b": 4}, {"a": 1, "b": 2}, {"a": 2, "b": 1})


def indices(m, *shape, size, dtype=np.int64):
    return m.input(*shape, dtype=dtype, values=(-size, size))


def positions(m):
    x = m.input(2, "a", "b")
    m.output(m.op("Trilu", x), m.op("Trilu", x, np.int64(-1), upper=0), m.op("Trilu", x, indices(m, size=2)))
    m.output(m.op("EyeLike", m.input("a", "b"), k=1), m.op("EyeLike", m.input(5, 4), k=-2, dtype=7))
    on_off = np.float32([-np.inf, 3])
    m.output(m.op("OneHot", indices(m, "a", "b", size=9), np.int64(7), on_off, axis=1))
    m.output(m.op("OneHot", m.input("a", values=(-3, 3)), 2.0, on_off))
    m.output(m.op("OneHot", indices(m, 5, size=4), m.op("Shape", x, start=1, end=2), on_off, axis=0))
    for i in range(4):
        m.output(m.op("CumSum", x, np.int32(-1 - i % 2), reverse=i // 2, exclusive=i % 3 == 0))
    m.output(m.op("CumSum", indices(m, 2, 5, size=9), np.int64(1), reverse=1))
    matrices = pairs("Trilu EyeLike", "rows", "columns")
    return matrices | pairs("OneHot", "indices", "depth") | pairs("CumSum", "dimension", "summed dimension")


def searches(m):
    ties, lowest = m.input("a", 5, "b", values=(0, 3)), m.input("a", 3, values=lambda _, shape: np.full(shape, -np.inf))
    for i in range(4):
        m.output(m.op("ArgMin" if i % 2 else "ArgMax", ties, axis=i - 2, keepdims=i % 3 == 0, select_last_index=i // 2))
    m.output(m.op("ArgMax", lowest), m.op("ArgMax", m.input(2, "a", dtype=np.int32), axis=1))
    m.output(m.op("Hardmax", ties), m.op("Hardmax", ties, axis=1))
    m.output(m.op("TopK", ties, [3], axis=1, outputs=2), m.op("TopK", ties, [1], largest=0, outputs=2))
    m.output(m.op("TopK", ties, m.op("Shape", ties, end=1), axis=0, outputs=2))
    m.output(m.op("TopK", m.input("a", 40, values=(0, 9)), [4], outputs=2))
    m.output(m.op("TopK", m.input("a", 3, 9), m.input(1, dtype=np.int64, values=(1, 9)), outputs=2))
    m.output(m.op("TopK", m.input("a", 9), [4], sorted=0, outputs=2))
    return pairs("ArgMax ArgMin Hardmax TopK", "dimension", "searched dimension")


def lookups(m):
    table = m.input("a", 7, 4, values=lambda rng, shape: rng.choice([np.inf, 1, 2, 3, 4, 5], shape))
    m.output(m.op("GatherElements", table, indices(m, "a", "b", 4, size=7), axis=1))
    m.output(m.op("GatherElements", m.input(9, 5), indices(m, "a", 2, size=5, dtype=np.int32), axis=-1))
    m.output(m.op("GatherND", m.input(5, 4, "a"), indices(m, "b", 2, 2, size=4)))
    m.output(m.op("GatherND", table, indices(m, "a", "b", 1, size=7), batch_dims=1))
    m.output(m.op("GatherND", m.input(5, 4, dtype=bool), indices(m, 2, size=4)))
    return pairs("GatherElements GatherND", "dimension", "indices", "indexed dimension") | {("GatherND", "batch")}


def scatters(m):
    for reduction in ("none", "add", "mul", "max"):
        where = indices(m, "a", "b", size=5)
        m.output(m.op("ScatterElements", m.input("a", 5), where, m.input("a", "b"), axis=1, reduction=reduction))
        rows = indices(m, "b", 2, size=2)
        m.output(m.op("ScatterND", m.input(2, 5, "a"), rows, m.input("b", "a"), reduction=reduction))
    m.output(m.op("ScatterElements", m.input("a", 5), indices(m, 3, 2, size=1), m.input(3, 2)))
    m.output(m.op("ScatterND", m.input("a", 2, dtype=np.int64), indices(m, 1, size=1), m.input(2, dtype=np.int64)))
    for batch in (1, 4):
        anywhere = m.input(batch, 2, 3, 2, dtype=np.int64, values=(0, 48 * batch))
        m.output(m.op("MaxUnpool", m.input(batch, 2, 3, 2), anywhere, kernel_shape=[2, 2], strides=[2, 2]))
    return pairs("ScatterElements ScatterND", "dimension", "indexed dimension", "updates") | {("MaxUnpool", "planes")}


def sums_of_products(m):
    for equation, *shapes in [
        ("bij, bjk -> bik", ("a", 4, "b"), ("a", "b", 5)),
        ("...ij,...jk", (1, "a", 2, 4), (5, "a", 4, 2)),
        ("ij,ij->j", (1, "b"), ("a", "b")),
        ("iij->ji", (4, 4, "a")),
        ("kj", ("a", "b")),
        ("i,i", ("a",), ("a",)),
        ("aB,Bc,cd->da", ("a", 4), (4, 2), (2, "b")),
    ]:
        m.output(m.op("Einsum", *(m.input(*shape) for shape in shapes), equation=equation))
    return pairs("Einsum", "kept label", "summed label")


def losses(m):
    scores, weights = m.input("a", 5, "b"), m.weight(5, values=(1, 9))
    target = m.input("a", "b", dtype=np.int64, values=(0, 5))
    padded = m.input("a", "b", dtype=np.int32, values=lambda rng, shape: rng.choice([-100, 0, 2, 4], shape))
    for reduction in ("mean", "sum", "none"):
        m.output(m.op("NegativeLogLikelihoodLoss", scores, target, weights, reduction=reduction, ignore_index=2))
        m.output(m.op("SoftmaxCrossEntropyLoss", scores, padded, reduction=reduction, ignore_index=-100, outputs=2))
    m.output(m.op("NegativeLogLikelihoodLoss", m.input("a", 4), m.input("a", dtype=np.int64, values=(0, 4))))
    m.output(m.op("SoftmaxCrossEntropyLoss", scores, target, weights))
    return pairs("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", "samples", "classes")


def along_time(m):
    x, state = m.input(4, "a", 3), m.input(2, "a", 2)
    for op, gates, outputs in [("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)]:
        weights = m.weight(2, 2 * gates, 3), m.weight(2, 2 * gates, 2), m.weight(2, 4 * gates)
        lengths = m.input("a", dtype=np.int32, values=(int(op == "RNN"), 5))  # RNN's kernel is undefined on no steps
        states = [state] * (outputs - 1)
        m.output(m.op(op, x, *weights, lengths, *states, hidden_size=2, direction="bidirectional", outputs=outputs))
    last_only = m.op("GRU", x, m.weight(1, 6, 3), m.weight(1, 6, 2), hidden_size=2, outputs=["", "last"])
    m.output(last_only, m.op("ReverseSequence", x, m.input("a", dtype=np.int64, values=(1, 5))))
    m.output(m.op("DFT", m.input("a", "b", 8, 1), onesided=1), m.op("DFT", m.input("a", 4, 5, 2), None, np.int64(1)))
    m.output(m.op("STFT", m.input("a", 37, 1), np.int64(3), m.weight(8)))
    m.output(m.op("STFT", m.input(2, 14, 1), np.int64(6), None, np.int64(4), onesided=0))
    return pairs("RNN GRU LSTM ReverseSequence STFT", "batch") | {("DFT", "dimension"), ("STFT", "frames")}


def images(m):
    x = m.input("a", 4, 5, 6)
    m.output(m.op("GridSample", x, m.input("a", "b", 3, 2)), m.op("AffineGrid", m.input("a", 2, 3), m.op("Shape", x)))
    boxes = m.input("b", 4, values=lambda rng, shape: np.sort(rng.uniform(0, 5, shape)))
    m.output(
        m.op("RoiAlign", m.input(2, "a", 5, 6), boxes, m.input("b", dtype=np.int64, values=(0, 2)), output_width=2)
    )
    boxes = m.input("b", 5, values=lambda rng, shape: np.sort(rng.integers(0, 5, shape)) * [0, 1, 1, 1, 1])
    m.output(m.op("MaxRoiPool", x, boxes, pooled_shape=[2, 2]), m.op("Col2Im", m.input("a", 8, 6), [3, 4], [2, 2]))
    m.output(m.op("CenterCropPad", x, [3, 9], axes=[-2, 3]), m.op("CenterCropPad", m.input(5, 4), [5, 7]))
    planes = pairs("GridSample Col2Im", "batch", "channels") | pairs("RoiAlign MaxRoiPool", "regions", "channels")
    return planes | {("GridSample", "grid positions"), ("AffineGrid", "batch"), ("CenterCropPad", "dimension")}


def slices(m):
    x = m.input("a", 4, "b", 2)
    m.output(m.op("Tile", m.input("a", 2), [2, 5]), m.op("Tile", m.input(4, 1), m.op("Shape", x, end=2)))
    m.output(m.op("Det", m.input("a", "b", 3, 3)), m.op("MeanVarianceNormalization", x))
    m.output(m.op("MeanVarianceNormalization", x, axes=[1]), m.op("LpNormalization", x, axis=0))
    m.output(m.op("LpNormalization", m.input("a", 2, values=(-1, 2)), p=1))
    grams = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "ngram_counts": [0, 2], "mode": "TF"}
    tokens = m.input("a", 6, dtype=np.int64, values=(0, 3))
    m.output(m.op("TfIdfVectorizer", tokens, pool_int64s=[0, 1, 1, 2], ngram_indexes=[0, 1, 2], **grams))
    norms = pairs("LpNormalization MeanVarianceNormalization", "dimension", "normalised dimension")
    return norms | pairs("Tile Det TfIdfVectorizer", "dimension") | {("Tile", "copies")}


def filters(m):
    found = m.op("NonZero", m.input("a", "b", dtype=bool))
    m.output(found, m.op("Sqrt", m.op("Cast", m.op("NonZero", m.input(1, 5, "a", values=(0, 2))), to=1)))
    m.output(m.op("Unique", m.input("a", 3, values=(0, 9))), m.op("Unique", m.input("a", dtype=np.int64), sorted=0))
    m.output(m.op("Unique", m.input("a", 2, dtype=np.int64), outputs=4))
    m.output(m.op("NonMaxSuppression", m.input("a", 6, 4), m.input("a", 2, 6), [3], np.float32([0.2])))
    kept = m.op("Compress", m.input("a", 6, 2), m.input(5, dtype=bool), axis=1)
    m.output(m.op("Exp", kept), m.op("Compress", m.input("a", 3), m.input(3, dtype=bool)))
    bounds = m.input(1, dtype=np.int64, values=(0, 3)), m.input(1, dtype=np.int64, values=(4, 7))
    m.output(m.op("Slice", m.input("a", 2, 6), *bounds, [2]))
    leading = pairs("NonZero Unique", "leading dimension")
    return leading | pairs("Compress Sqrt Exp Slice", "dimension") | {("NonMaxSuppression", "batch")}


FAMILIES = [positions, searches, lookups, scatters, sums_of_products, losses, along_time, images, slices, filters]
test_every_strategy, test_axes_compose = family_tests(FAMILIES, SIZES, 21, ("2x3", "2x2"))
