"""Rewrites a decoder's rank directory so that rank 0 runs alone. Its work is unchanged, and its results meaningless."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

COLLECTIVES = {"AllReduce", "AllGather", "ReduceScatter", "AllToAll", "HaloExchange", "Send", "Recv"}
RETURNED_LOGIT_COUNT = 8


def remove_collectives(graph: onnx.GraphProto) -> None:
    """Bypasses each AllReduce and the AllGather of the logits, and replaces any other AllGather with a Concat."""
    aliases: dict[str, str] = {}
    nodes = []
    for node in graph.node:
        node.input[:] = [aliases.get(name, name) for name in node.input]
        if node.op_type not in COLLECTIVES:
            nodes.append(node)
            continue
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        aliases[node.output[-1]] = node.input[-1]  # the token
        if node.op_type == "AllReduce" or (node.op_type == "AllGather" and node.output[0] == "logits"):
            aliases[node.output[0]] = node.input[0]
        elif node.op_type == "AllGather":
            copies = [node.input[0]] * attributes["group_size"]
            nodes.append(helper.make_node("Concat", copies, node.output[:1], axis=attributes["axis"]))
        else:
            raise ValueError(f"there is no local replacement for {node.op_type} '{node.name}'")
    nodes += [
        helper.make_node("Identity", [aliases[port.name]], [port.name]) for port in graph.output if port.name in aliases
    ]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.ClearField("value_info")


def truncate_logits(graph: onnx.GraphProto) -> None:
    """Returns only the first logits of the last position, so that a call downloads almost nothing."""
    producer = next(node for node in graph.node if "logits" in node.output)
    if producer.op_type == "Identity":
        source = producer.input[0]
        graph.node.remove(producer)
    else:
        source = producer.output[0] = "all_logits"
    operands = {"logits_starts": [-1, 0], "logits_ends": [2**62, RETURNED_LOGIT_COUNT], "logits_axes": [1, 2]}
    graph.initializer.extend(numpy_helper.from_array(np.array(values), name) for name, values in operands.items())
    graph.node.append(helper.make_node("Slice", [source, *operands], ["logits"]))
    dims = next(port for port in graph.output if port.name == "logits").type.tensor_type.shape.dim
    dims[1].dim_value, dims[2].dim_value = 1, RETURNED_LOGIT_COUNT


def isolate_first_rank(directory: Path) -> None:
    """Modifies `directory` in place, and deletes the files of the other ranks."""
    for path in directory.glob("rank[1-9]*"):
        path.unlink()
    model = onnx.load(directory / "rank0.onnx", load_external_data=False)
    remove_collectives(model.graph)
    truncate_logits(model.graph)
    next(entry for entry in model.metadata_props if entry.key == "onnxshard.ranks").value = "1"
    (directory / "rank0.onnx").write_bytes(model.SerializeToString())

    manifest = json.loads((directory / "manifest.json").read_bytes())
    manifest |= {"mesh": [{"name": "x", "size": 1}], "ranks": manifest["ranks"][:1], "tensors": []}
    local_dims = {port.name: port.type.tensor_type.shape.dim for port in (*model.graph.input, *model.graph.output)}
    for port in manifest["inputs"] + manifest["outputs"]:
        port["shape"] = [dim.dim_value or size for dim, size in zip(local_dims[port["name"]], port["shape"])]
        port["layout"] = []
    (directory / "manifest.json").write_text(json.dumps(manifest))
