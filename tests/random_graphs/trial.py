"""A finished model with its expected outputs, and random requests to partition it."""

import copy
import dataclasses

import numpy as np
import onnx
from harness import element_type
from onnx import helper

from .control import RECIPES
from .graph import SAMPLES, Graph, Tensor, is_fixed, names_read, open_session, require, run_samples

MESHES = [[2]] * 12 + [[3]] * 7 + [[4], [5], [2, 2], [2, 2], [2, 2], [2, 3], [3, 2], [2, 2, 2]]
STRATEGIES = ["random"] * 14 + ["pipeline"] * 2 + ["auto", "data", "tensor", "spatial", "propagate"]


@dataclasses.dataclass
class Trial:
    graph: Graph
    model: onnx.ModelProto
    inputs: list
    expected: list
    samples: tuple = tuple(range(SAMPLES))


def port(g, x):
    shape = [dim[0] if is_fixed(dim) else g.dim_names.setdefault(dim, g.fresh("n")) for dim in x.shape]
    return helper.make_tensor_value_info(x, element_type(x.dtype), shape)


def declare_shapes(g, model):
    """As exporters do. Stale ones are those of one sample, as when the inputs were made dynamic afterwards."""
    source = copy.deepcopy(model)
    for each in source.graph.input if g.declares == "stale" else ():
        for dim, size in zip(each.type.tensor_type.shape.dim, g.tensors[each.name].values[0].shape):
            dim.dim_value = size
    inferred = onnx.shape_inference.infer_shapes(source).graph
    model.graph.value_info.extend(inferred.value_info)
    for node, typed in zip(model.graph.node, inferred.node):
        node.CopyFrom(typed)


def assemble(g, outputs, cuts=()):
    """The part of the graph that makes `outputs`, with the tensors in `cuts` as further inputs."""
    needed, nodes = set(outputs), []
    for node in reversed(g.nodes):
        if needed.intersection(node.output).difference(cuts):
            require(not set(node.output).intersection(cuts))
            nodes.insert(0, node)
            needed.update(names_read(node))
    ports = [each for each in (*g.inputs, *(port(g, g.tensors[name]) for name in cuts)) if each.name in needed]
    results = [helper.make_tensor_value_info(x, element_type(x.dtype), [None] * x.rank) for x in outputs]
    graph = helper.make_graph(nodes, "random", ports, results, [each for each in g.weights if each.name in needed])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", g.opset)], ir_version=11)
    if g.declares:
        declare_shapes(g, model)
    inputs = [g.tensors[each.name] for each in ports]
    values = run_samples(open_session(model.SerializeToString(), True), {str(x): x for x in inputs})
    # There is no right answer where ONNX Runtime's optimiser changes it.
    for x, each in zip(outputs, values):
        require(all(a.shape == b.shape and np.allclose(a, b, 1e-5, 1e-5) for a, b in zip(x.values, each)))
    return Trial(g, model, inputs, [Tensor(x, each) for x, each in zip(outputs, values)])


def make_trial(seed):
    """Raises Unfit for a few seeds."""
    g = Graph(seed)
    favourites = g.draw.sample(list(dict.fromkeys(RECIPES)), 4) * 12  # so that rare operators meet each other
    made = g.grow(RECIPES + favourites, g.one_of(2, 3, 3, 4, 4, 5, 5, 6, 7, 10))
    read = {name for node in g.nodes for name in names_read(node)}
    kept = {present for _, present in g.states}
    outputs = [x for x in dict.fromkeys(made) if x not in read or x in kept or g.chance(0.1)]
    require(outputs)
    if g.chance(0.05):  # perhaps an input, a weight or a size
        outputs = list(dict.fromkeys([*outputs, g.draw.choice(g.pool + [g.tensors[name] for name in sorted(read)])]))
    if g.chance(0.2):  # readers that keep ONNX Runtime from rewriting the original, and are gone from the ranks
        outputs += [g.op("Size", g.tensors[x]) for node in list(g.nodes) for x in node.output if g.chance(0.7)]
    return assemble(g, outputs)


def draw_pins(trial, axes):
    g, graph = trial.graph, trial.model.graph
    names = [name for node in graph.node for name in node.input if name] + [each.name for each in graph.output]
    long = {x: [i for i, dim in enumerate(x.shape) if max(dim) > 1] for x in (g.tensors[name] for name in names)}
    candidates = [x for x in long if long[x] and (x.dtype != np.int64 or x.rank > 1)]
    for x in g.draw.sample(candidates, min(len(candidates), g.between(1, 2))):
        places = {axis: g.draw.choice(long[x]) for axis in axes if g.chance(0.8)}
        entries = ["+".join(axis for axis in places if places[axis] == dim) or "_" for dim in range(x.rank)]
        yield "pin", f"{x}={','.join(entries)}"


def draw_options(trial):
    g = trial.graph
    mesh = dict(zip("pqr", g.draw.choice(MESHES)))
    strategies = {axis: g.draw.choice(STRATEGIES) for axis in mesh}
    for axis in [axis for axis in mesh if strategies[axis] == "pipeline"][1:]:
        strategies[axis] = "random"
    options = [("mesh", ",".join(f"{axis}={size}" for axis, size in mesh.items())), ("seed", g.between(0, 9999))]
    options += [("strategy", ",".join(f"{axis}={name}" for axis, name in strategies.items())), ("check-ir", "")]
    if "propagate" in strategies.values() or g.chance(0.1):
        options += draw_pins(trial, [axis for axis in mesh if strategies[axis] != "pipeline"])
    if "pipeline" in strategies.values() and g.chance(0.7):
        options.append(("micro-batches", g.between(1, 3)))
    if set(strategies.values()) != {"random"}:  # large sizes make splitting worth while
        names = {dim.dim_param for each in trial.model.graph.input for dim in each.type.tensor_type.shape.dim}
        options += [("dim", f"{name}={g.one_of(1, 64, 500, 500)}") for name in sorted(names - {""})]
    options += [("state", f"{a}={b}") for a, b in g.states if a in trial.inputs and b in trial.expected]
    chances = {("split-io", ""): 0.25, ("align", 2): 0.05, ("memory-limit", 2 ** g.between(9, 13)): 0.03}
    return options + [option for option, chance in chances.items() if g.chance(chance)]
