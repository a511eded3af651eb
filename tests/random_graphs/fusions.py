"""Recipes for what ONNX Runtime's optimiser fuses or removes, and for near misses that a split may turn into hits."""

import numpy as np

from .arithmetic import above_zero, image, small, window
from .graph import TYPES, element_type, fixed, is_fixed, require
from .movement import LARGEST, reshape, transpose
from .sizes import any_size, scalar, stretched, with_axes


def number(x, value):
    return np.array(value, x.dtype)


def activate(g, x):
    way = g.between(0, 5)
    if way == 0:
        erf = g.op("Erf", g.op("Div", x, number(x, 2**0.5), rounds=True))
        return g.op("Mul", g.op("Mul", x, g.op("Add", erf, number(x, 1))), number(x, 0.5))
    if way == 1:
        scaled = g.op("Mul", x, g.new(stretched(g, x.shape), x.dtype, weight=1)) if g.chance(0.5) else x
        return g.op("Mul", x, g.op("Sigmoid", scaled, rounds=True))
    if way == 2:
        return g.op("Clip", g.op("Relu", x), number(x, -1), number(x, 3))
    if way == 3:
        return g.op("Gelu", x, approximate=g.one_of("none", "tanh"), rounds=True)
    return g.op("Relu", x) if way == 4 else x


def add_bias(g, x):
    return g.op("Add", *g.draw.sample([x, g.new(g.one_of(x.shape[-1:], stretched(g, x.shape)), x.dtype, weight=1)], 2))


def normalise_batch(g, x):
    require(x.rank > 1)
    statistics = [g.new(x.shape[1:2], x.dtype, low, weight=1) for low in (-4, -4, -4, 1)]
    return g.op("BatchNormalization", x, *statistics, rounds=True)


def apply(g, recipe, x):
    """Runs a recipe that picks its own operand on `x`."""
    pool, g.pool = g.pool, [x]
    try:
        return recipe(g)
    finally:
        g.pool = pool


def dense(g):
    x = g.pick(rank=(2, 3), kinds="f", filled=True)
    x = apply(g, transpose, x) if g.chance(0.3) else x
    y = g.op("MatMul", x, g.new([x.shape[-1], g.dim()], x.dtype, -1, 2, weight=0.9))
    require(all(value.size for value in y.values))
    if g.chance(0.3):
        return normalise_batch(g, apply(g, g.one_of(reshape, transpose), y))
    if g.chance(0.3):
        y = g.op(g.one_of("Mul", "Div"), y, g.new(stretched(g, y.shape), y.dtype, low=1, weight=1), rounds=True)
    y = add_bias(g, y) if g.chance(0.7) else g.op("Sum", y, g.like(stretched(g, y.shape), y.dtype))
    return apply(g, transpose, y) if g.chance(0.3) else activate(g, y)


def biased(g):
    return activate(g, add_bias(g, g.pick(rank=(1, 3), kinds="f")))


def normalise_sum(g):
    x = g.pick(rank=3, kinds="f", filled=True)
    x = g.op("Add", add_bias(g, x) if g.chance(0.4) else x, g.like(stretched(g, x.shape), x.dtype))
    axis = g.one_of(-1, -1, 2, 1)
    scale, bias = (g.new(g.one_of(x.shape[axis:], x.shape[-1:]), x.dtype, weight=1) for _ in range(2))
    if g.chance(0.5):
        return g.op("LayerNormalization", x, scale, bias, axis=axis, epsilon=0.25, rounds=True)
    centred = g.chance(0.5)
    x = g.op("Sub", x, with_axes(g, "ReduceMean", x, [axis], 18, rounds=True)) if centred else x
    spread = with_axes(g, "ReduceMean", g.op("Pow", x, number(x, 2)), [axis], 18, rounds=True)
    y = g.op("Mul", g.op("Div", x, g.op("Sqrt", g.op("Add", spread, number(x, 0.25)))), scale)
    return g.op("Add", y, bias) if centred else y


def convolve_to(g, x, channels, **attributes):
    sizes = map(fixed, attributes.get("kernel_shape", [1] * (x.rank - 2)))
    kernel = g.new([fixed(channels), x.shape[1], *sizes], x.dtype, -1, 2, weight=1)
    y = g.op("Conv", x, kernel, g.new([fixed(channels)], weight=1) if g.chance(0.7) else None, **attributes)
    return g.op("Mul", y, 0.125)


def pad_and_slide(g):
    x, planes = image(g)
    pads = [[0, g.one_of(0, 0, 1)] + [g.between(0, 2) for _ in range(planes)] for _ in range(2)]
    x = g.op("Pad", g.op("Relu", x) if g.chance(0.3) else x, pads[0] + pads[1])
    attributes, op_type = window(g, x) | {"dilations": None}, g.one_of("MaxPool", "AveragePool", "Conv")
    attributes |= {"pads": None} if g.chance(0.5) else {}
    if op_type == "Conv":
        return convolve_to(g, x, g.between(1, 3), **attributes)
    y = g.op(op_type, x, ceil_mode=g.chance(0.2), rounds=True, **attributes)
    require(all(value.size for value in y.values))
    return y


def blocked_images(g):
    """With enough channels that ONNX Runtime keeps them in blocks, perhaps only once they are split."""
    x = g.new([g.one_of(g.dim(), fixed(2)), fixed(2), g.dim(), fixed(g.between(1, 4))], weight=0)
    require(all(value.size for value in x.values))
    channels = g.one_of(8, 16, 16, 17, 32, 33)
    x = convolve_to(g, x, channels)
    for _ in range(g.between(1, 3)):
        way = g.between(0, 5)
        if way == 0:
            other = convolve_to(g, g.op("GlobalAveragePool", x, rounds=True) if g.chance(0.5) else x, channels)
            x = g.op(g.one_of("Add", "Add", "Mul", "Sum"), x, other)
        elif way == 1:
            counts = {"count_include_pad": g.chance(0.5)} if g.chance(0.6) else {}
            attributes = window(g, x) | counts | {"dilations": None, "ceil_mode": g.chance(0.4)}
            x = g.op("AveragePool" if counts else "MaxPool", x, rounds=True, **attributes)
        elif way == 2:
            grid = {"coordinate_transformation_mode": g.one_of("asymmetric", "half_pixel", "align_corners")}
            mode = {"mode": g.one_of("nearest", "linear"), "nearest_mode": "floor"}
            x = g.op("Resize", x, None, np.float32([1, 1, 2, g.between(1, 2)]), rounds=True, **grid, **mode)
        else:
            x = convolve_to(g, x, channels, **window(g, x)) if way == 3 else g.one_of(activate, normalise_batch)(g, x)
    return x


def dequantised(g, x, dtype, axis=None):
    """Its scales are odd, so that no integer lies halfway between two codes."""
    shape = [] if axis is None else [x.shape[axis]]
    require(all(map(is_fixed, shape)))
    scale = g.constant(g.rng.choice(np.float32([1, 3]), [dim[0] for dim in shape]))
    zero = g.new(shape, dtype, *g.one_of([], [1, 2]), weight=1)
    codes = x if x.dtype == dtype else g.op("QuantizeLinear", x, scale, zero, axis=axis)
    return g.op("DequantizeLinear", codes, scale, zero, axis=axis)


def between_quantisers(g):
    """One operator as a model quantised in ONNX's QDQ form has it."""
    dtype, way = g.one_of(np.uint8, np.uint8, np.int8), g.between(0, 7)
    x = g.pick(rank=(2, 4), kinds="f", exact=True, filled=True)
    x = dequantised(g, x, dtype, g.axis(x) if g.chance(0.15) else None)

    def weight(shape, axis):
        return dequantised(g, g.new(shape, np.int8, -1, 2, weight=1), np.int8, g.one_of(None, axis, axis, 0))

    require(x.rank > 2 or way not in (3, 4))
    if way == 0:
        y = g.op(g.one_of("Add", "Mul"), x, dequantised(g, g.new(stretched(g, x.shape), dtype), dtype))
    elif way == 1:
        y = g.op("Concat", x, dequantised(g, g.new(x.shape, dtype), dtype), axis=g.axis(x))
    elif way == 2:
        y = g.op(g.one_of("MatMul", "Gemm"), x, weight([x.shape[-1], g.dim()], 1))
    elif way == 3:
        attributes = window(g, x)
        y = g.op("Conv", x, weight([g.dim(), x.shape[1], *map(fixed, attributes["kernel_shape"])], 0), **attributes)
    elif way == 4:
        y = g.op("MaxPool", x, **window(g, x))
    elif way == 5:
        other = g.one_of(2.0, dequantised(g, g.new(x.shape, dtype), dtype))
        y = g.op("Where", g.like(stretched(g, x.shape), bool), x, other)
    elif way == 6:
        y = apply(g, g.one_of(reshape, transpose), x)
    else:  # at a scale so coarse that no rounding matters
        y = g.op(g.one_of("Softmax", "Sigmoid", "GlobalAveragePool"), x, rounds=True)
        y.exact = True
        return g.op("DequantizeLinear", g.op("QuantizeLinear", y, 1024.0, dtype(3)), 1024.0, dtype(2))
    require(all(value.size for value in y.values))
    y = g.op("Relu", y) if g.chance(0.2) else y
    return dequantised(g, y, dtype, g.axis(y) if g.chance(0.15) else None) if g.chance(0.8) else y


def multiply_integers(g):
    x = g.pick(rank=(2, 3), kinds="f", exact=True, filled=True)
    codes, scale, zero = g.op("DynamicQuantizeLinear", x, outputs=3)
    columns = g.dim()
    require(is_fixed(columns) and is_fixed(x.shape[-1]))
    product = g.op("MatMulInteger", codes, g.new([x.shape[-1], columns], np.int8, 0, 2, weight=1), zero)
    scales = g.op("Mul", scale, g.new(g.one_of([], [columns]), low=1, high=3, weight=1), rounds=True)
    return add_bias(g, g.op("Mul", g.op("Cast", product, to=1), scales))


def nearly_idle(g):
    x, way = g.pick(rank=(1, 3), kinds="fi", exact=True), g.between(0, 5)
    if way == 0:
        return g.op("Slice", x, [0], [LARGEST], None, [g.between(1, 2)])
    if way == 1:
        inverse = g.op(
            "Div", g.new(stretched(g, x.shape), x.dtype, 1, 3, weight=1), above_zero(g, x), rounds=x.dtype.kind == "f"
        )
        return g.op("Mul", inverse, small(g, stretched(g, x.shape), x.dtype))
    if way == 2:
        require(all(0 <= v.min(initial=0) <= v.max(initial=0) < 99 for v in x.values))
        x = g.op("Mul", x, number(x, 0.5))
        for dtype in g.draw.sample(TYPES[23:], 2):
            x = g.op("Cast", x, to=element_type(dtype))
        return x
    if way == 3:
        x = apply(g, transpose, x)
        return apply(g, transpose, g.op("Pad", x, [g.between(0, 1), 1], None, [g.axis(x)]))
    if way == 4:
        axis, cut = g.axis(x), g.between(1, 2)
        return [g.op("Slice", x, [start], [end], [axis]) for start, end in ((0, cut), (cut, LARGEST))]
    positions = g.op("Range", np.int64(g.between(-1, 1)), scalar(g, any_size(g, 1)), np.int64(1))
    return [positions, g.op("Gather", x, positions, axis=g.axis(x))]


RECIPES = [dense, biased, normalise_sum, pad_and_slide, blocked_images, between_quantisers, nearly_idle]
RECIPES += [between_quantisers, multiply_integers]
