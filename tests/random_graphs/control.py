"""Recipes for If, Loop and Scan, whose bodies are random graphs too."""

import numpy as np
from onnx import helper

from . import arithmetic, fusions, movement
from .graph import SAMPLES, element_type, require
from .sizes import any_size, scalar

DEEPEST = 2


def condition(g):
    if g.chance(0.15):
        return g.new([], bool, weight=0.5)
    if g.chance(0.6):
        return g.op(g.one_of("Less", "Greater", "Equal"), any_size(g, 1), any_size(g, 1))
    total = g.op("ReduceSum", g.op("Cast", g.pick(exact=True), to=1), keepdims=0)
    return g.op("Greater", total, 0.0)


def open_body(g):
    require(g.depth < DEEPEST)
    return g.body()


def take(body, values, exact):
    """An input of a body, with its values on the first trip."""
    values = [np.asarray(value) for value in values]
    x = body.register(body.fresh("step"), values, exact or values[0].dtype.kind != "f")
    body.inputs.append(helper.make_tensor_value_info(x, element_type(x.dtype), [] if not x.rank else None))
    return x


def give(body, *tensors):
    """Returns whether all are exact."""
    for x in tensors:
        is_own = body.nodes and x in body.nodes[-1].output and x not in (each.name for each in body.outputs)
        body.output(x if is_own else body.op("Identity", x), dtype=x.dtype.type)
    return all(x.exact for x in tensors)


def last_like(made, fits):
    found = list(filter(fits, made))
    require(found)
    return found[-1]


def branch(g):
    test, then, otherwise = condition(g), open_body(g), open_body(g)
    first = then.grow(RECIPES, g.between(1, 3))[-2:]
    require(first)
    made, second = otherwise.grow(RECIPES, g.between(0, 2)), []
    for x in first:
        alike = [y for y in made if (y.dtype, y.rank) == (x.dtype, x.rank)]
        second.append(alike[-1] if alike and g.chance(0.6) else otherwise.like(x.shape, x.dtype))
    exact = give(then, *first) & give(otherwise, *second)
    return g.op("If", test, then_branch=then, else_branch=otherwise, outputs=len(first), rounds=not exact)


def carry(g, body, keeps_shape):
    """Adds a body's carried input. Returns its start, and a function that finds its next value."""
    start = g.pick(kinds="f")
    require(start.dtype != np.float16)
    inside = take(body, start.values, False)
    body.pool.append(inside)

    def next_value(made):
        alike = [inside] + [x for x in made if x.dtype == start.dtype and x.rank == start.rank]
        x = last_like(alike, lambda x: not keeps_shape or x.shape == start.shape)
        return body.op("Tanh", x, rounds=True)  # so that errors do not grow from trip to trip

    return start, next_value


def loop(g):
    body = open_body(g)
    trips = scalar(g, any_size(g, 1)) if g.chance(0.5) else g.constant(np.int64(g.between(1, 3)))
    require(all(0 <= value <= 4 for value in trips.values))
    trip, going = take(body, [np.int64(0)] * SAMPLES, True), take(body, [np.True_] * SAMPLES, True)
    body.pool.append(body.op("Cast", trip, to=1))
    start, next_value = carry(g, body, g.chance(0.7))
    made = body.grow(RECIPES, g.between(1, 3))
    stacked = [x for x in made[-1:] if all(trips.values) and g.chance(0.5)]
    again = body.op("Less", trip, np.int64(1)) if g.chance(0.2) else going
    give(body, again, next_value(made), *stacked)
    return g.op("Loop", trips, np.True_, start, body=body, outputs=1 + len(stacked), rounds=True)


def scan(g):
    body, scanned = open_body(g), g.pick(rank=(1, 4), filled=True)
    axis = g.one_of(0, 0, g.between(0, scanned.rank - 1))
    require(max(scanned.shape[axis]) <= 6)
    start, next_value = carry(g, body, True)
    require(all(value.size for value in start.values))
    body.pool.append(take(body, [np.take(value, 0, axis) for value in scanned.values], scanned.exact))
    made = body.grow(RECIPES, g.between(1, 3))
    stacked = last_like(made, lambda x: all(value.size for value in x.values))
    give(body, next_value(made), stacked)
    attributes = {"scan_input_axes": [axis], "scan_input_directions": [int(g.chance(0.3))]}
    attributes["scan_output_axes"] = [g.one_of(0, 0, g.between(0, stacked.rank))]
    return g.op("Scan", start, scanned, body=body, num_scan_inputs=1, outputs=2, rounds=True, **attributes)


RECIPES = arithmetic.RECIPES + movement.RECIPES + fusions.RECIPES + [branch, loop, scan] * 2
