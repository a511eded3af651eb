"""`onnxshard run`: layouts at the boundary, files, and the command line."""

import json
import shutil
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxshard import Error, Session
from rank_folders import (
    Graph,
    complaint,
    declare,
    on,
    onnxshard,
    port,
    read_outputs,
    run,
    split,
    split_layer,
    write_folder,
    write_inputs,
)
from test_states import Decoder, Sequence

X = np.ones((3, 12), np.float32)
STATE = {"input": "x", "output": "y"}
KV_CACHE = {"mask": "x", "tokens": {"input": "x", "dim": 0}}


@pytest.mark.parametrize("processes", [None, 6])
def test_each_rank_gets_its_part_and_the_parts_make_the_whole(tmp_path, processes):
    # 9 units on 2x3 are 1,1,2,1,2,2; then [2, units, 2], one whole element, and [1, units, 1].
    nested = [split(0, axis=0), split(0, axis=1)]
    packed = [split(1, 1, [{"outer": 2, "grain": 2}, {"whole": 1}, {"outer": 1, "grain": 1}])]
    graphs, outputs = [], [port("a2", layout=nested), port("b2", layout=packed)]
    for rank in range(6):
        names = ["a2", "b2", f"a_{rank}", f"b_{rank}"]
        graph = Graph([declare("b"), declare("a")], map(declare, names))
        for name in names:
            graph.op("Identity", name[0], out=name)
        outputs += [port(name, layout=[on(rank // 3, 0), on(rank % 3, 1)]) for name in names[2:]]
        graphs.append(graph)
    graphs[4].inputs.append(declare("rows", np.int64))
    graphs[4].outputs.append(declare(graphs[4].op("Neg", "rows", out="size"), np.int64))
    outputs.append(port("size", np.int64, layout=[on(1, 0), on(1, 1)]))
    inputs, sizes = [port("a", layout=nested), port("b", layout=packed)], [{"name": "rows", "input": "a", "dim": 0}]
    folder = write_folder(tmp_path / "ranks", graphs, inputs, outputs, mesh=[2, 3], sizes=sizes)

    a, b = np.arange(9, dtype=np.float32), np.arange(22, dtype=np.float32).reshape(2, 11)
    a2, b2, *parts, size = run(folder, a, b, processes=processes)
    assert np.array_equal(a2, a) and np.array_equal(b2, b) and size.tolist() == [-9]
    assert [part.tolist() for part in parts[::2]] == [[0], [1], [2, 3], [4], [5, 6], [7, 8]]
    assert [part[0].tolist() for part in parts[1::2]] == [[8], [0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 8, 10]] * 2


@pytest.mark.parametrize("processes", [None, 2])
def test_sequences_optionals_and_strings_pass_through(tmp_path, processes):
    tensor = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    sequence, strings = helper.make_sequence_type_proto(tensor), helper.make_tensor_type_proto(8, None)
    optional, optional_sequence = (helper.make_optional_type_proto(inner) for inner in (tensor, sequence))
    values = [
        (sequence, numpy_helper.from_list([X, X[0]])),
        (sequence, numpy_helper.from_list([], dtype=onnx.SequenceProto.TENSOR)),
        (optional, numpy_helper.from_optional(X)),
        (optional, numpy_helper.from_optional(None, dtype=onnx.OptionalProto.TENSOR)),
        (optional_sequence, numpy_helper.from_optional([X])),
        (strings, numpy_helper.from_array(np.array(["", "größe"], object))),
    ]
    graphs = [Graph(), Graph()]
    for i, (kind, _) in enumerate(values):
        graphs[1].inputs.append(helper.make_value_info(f"x{i}", kind))
        graphs[1].outputs.append(helper.make_value_info(graphs[1].op("Identity", f"x{i}", out=f"y{i}"), kind))
    ports = ([port(f"{side}{i}", None, layout=[on(1)]) for i in range(len(values))] for side in "xy")
    folder, given = write_folder(tmp_path / "ranks", graphs, *ports), [value for _, value in values]
    result = onnxshard("run", folder, "-i", write_inputs(tmp_path, *given), "-o", tmp_path, processes=processes)
    assert result.returncode == 0, result.stderr
    for i, expected in enumerate(given):
        expected.name = f"y{i}"
        assert type(expected).FromString((tmp_path / f"output_{i}.pb").read_bytes()) == expected


def test_files_match_by_name_and_may_use_typed_fields(tmp_path):
    graph = Graph([declare("a", np.float16), declare("b", np.int8)], [declare("y", np.float16)])
    graph.op("Sub", "a", graph.op("Cast", "b", to=onnx.TensorProto.FLOAT16), out="y")
    folder = write_folder(tmp_path / "ranks", [graph], [port("a", np.float16), port("b", np.int8)], [port("y", None)])
    b = helper.make_tensor("b", onnx.TensorProto.INT8, [2], [-3, 4])
    a = helper.make_tensor("a", onnx.TensorProto.FLOAT16, [2], [0.5, 1])
    assert run(folder, b, a)[0].tolist() == [3.5, -3]


def test_two_bit_integers_keep_their_type(tmp_path):
    x = helper.make_tensor("x", onnx.TensorProto.UINT2, [5], [3, 0, 1, 2, 3])
    graph = Graph([helper.make_tensor_value_info("x", x.data_type, [5])])
    graph.outputs = [helper.make_tensor_value_info("x", x.data_type, [5])]
    (y,) = run(write_folder(tmp_path / "ranks", [graph], [port("x", None)], [port("x", None)]), x)
    assert y.dtype == numpy_helper.to_array(x).dtype and y.astype(int).tolist() == [3, 0, 1, 2, 3]


def test_outputs_replace_only_outputs(tmp_path):
    _, folder = split_layer(tmp_path)
    data = write_inputs(tmp_path / "data", X)
    (data / "output_7.pb").write_text("old")
    result = onnxshard("run", folder, "-i", data, "-o", data, "--repeat", 3, "--provider", "cpu")
    assert result.stdout.startswith("median ") and result.stdout.endswith(" ms\n")
    assert sorted(path.name for path in data.iterdir()) == ["input_0.pb", "output_0.pb"]
    assert read_outputs(data)[0].shape == (3, 8)


@pytest.mark.parametrize(
    "inputs, cause",
    [
        ([], "input 'x' is missing"),
        ([X.astype(np.float64)], "is double, but must be float"),
        ([X[:, :5]], "dimension 1 must be 12"),
        ([X[0]], "must have 2 dimensions"),
        ([X, X], "one too many"),
        ([numpy_helper.from_array(X, "z\n")], "'z\\x0a', which is not an input"),
        ([onnx.TensorProto(data_type=1, dims=[3, 12], raw_data=b"1234")], "too little data"),
        ([onnx.TensorProto(data_type=1, dims=[2**40, 2**40])], "not a possible shape"),
        ([onnx.TensorProto()], "not an ONNX tensor"),
    ],
)
def test_bad_inputs_are_named(tmp_path, inputs, cause):
    _, folder = split_layer(tmp_path)
    assert cause in complaint(onnxshard("run", folder, "-i", write_inputs(tmp_path, *inputs), "-o", tmp_path / "out"))
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"version": 3}, "format version 3"),
        ({"state": [STATE | {"append_axis": -1}]}, '"append_axis" is missing or invalid'),
        ({"state": [STATE | {"append_axis": 32}]}, '"append_axis" is missing or invalid'),
        ({"state": [STATE | {"append_axis": "0"}]}, '"append_axis" is missing or invalid'),
        ({"state": [STATE | {"in_place": True}]}, '"in_place" is missing or invalid'),
        ({"state": [STATE | {"in_place": True, "append_axis": 1}]}, '"in_place" is missing or invalid'),  # sharded
        ({"kv_cache": []}, '"mask" is missing or invalid'),
        ({"kv_cache": KV_CACHE | {"mask": "z"}}, '"mask" is missing or invalid'),
        ({"kv_cache": {"mask": "x"}}, '"input" is missing or invalid'),
        ({"kv_cache": KV_CACHE | {"tokens": {"input": "x", "dim": -1}}}, '"dim" is missing or invalid'),
        ({"kv_cache": KV_CACHE | {"max_length": -1}}, '"max_length" is missing or invalid'),
        ({"cuda_graph": {"allowed": False}}, '"reason" is missing or invalid'),
        ({"cuda_graph": True}, '"reason" is missing or invalid'),
        ({"target": "tensorrt"}, "written for the runtime tensorrt"),
        ({"mesh": [{"name": "tp", "size": 3}]}, "the mesh has 3 ranks"),
        ({"id": "2"}, "is from another partition"),
        ({"ranks": [{"file": "rank1.onnx"}, {"file": "rank0.onnx"}]}, "is another rank's file"),
        ({"ranks": [{"file": "rank0.onnx"}, {"file": "gone.onnx"}]}, "gone.onnx: No such file"),
        ({"ranks": [{"file": "rank0.onnx"}, {"file": "../model.onnx"}]}, "not in the folder"),
        ({"inputs": [port("x", layout=[split(1, axis=1)])]}, '"axis" is missing or invalid'),
        ({"inputs": [port("x", layout=[split(1, segments=[{"outer": 1, "grain": 5}])])]}, "does not fit its layout"),
        ({"inputs": [port("x", shape=["n", "n"])]}, "dimension 'n' is 3 in input 'x', but 12"),
        ({"outputs": [port("z")]}, "lacks the output 'z'"),
    ],
)
def test_bad_manifests_are_named(tmp_path, change, cause):
    _, folder = split_layer(tmp_path)
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert cause in complaint(onnxshard("run", folder, "-i", write_inputs(tmp_path, X), "-o", tmp_path / "out"))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return Decoder(tmp_path_factory.mktemp("decoder"), is_fused=True)


@pytest.mark.in_python
@pytest.mark.parametrize(
    ("key", "indices", "change"),
    [
        *(("state", range(4), {"append_axis": axis}) for axis in (0, 3, 4, 31)),
        *(("state", range(4), {"append_axis": axis, "in_place": False}) for axis in (0, 1, 3, 31)),
        ("state", [0], {"append_axis": 3}),
        ("state", [0], {"in_place": False}),
        ("state", [0, 1], {"in_place": False}),
        ("state", [0], {"constant": True}),
        ("kv_cache", None, {"mask": "input_ids"}),
        ("kv_cache", None, {"mask": "past_key_values.0.key"}),
        *(("kv_cache", None, {"tokens": {"input": "input_ids", "dim": dim}}) for dim in (0, 2)),
        ("kv_cache", None, {"tokens": {"input": "past_key_values.0.key", "dim": 2}}),
        *(("kv_cache", None, {"max_length": length}) for length in (0, 5, 2**63 - 1)),
        ("cuda_graph", None, {"allowed": True}),
    ],
    ids=str,
)
def test_edited_state_entries_give_error_or_correct_result(decoder, tmp_path, key, indices, change):
    directory = shutil.copytree(decoder.partition(), tmp_path / "ranks")
    manifest = json.loads((directory / "manifest.json").read_text())
    for entry in [manifest[key][index] for index in indices] if indices else [manifest[key]]:
        entry.update(change)
    (directory / "manifest.json").write_text(json.dumps(manifest))
    with suppress(Error), Session(directory, threads=1) as session:
        sequence = Sequence(decoder, session)
        sequence.check_call(sequence.build_prompt(4))
        for token_count in 1, 2, 1:
            sequence.check_call(sequence.build_continuation(token_count))
        with suppress(Error):
            sequence.rewind(2)
        sequence.check_call(sequence.build_continuation(), present_count=4)


@pytest.mark.parametrize("processes", [None, 2], ids=["threads", "mpi"])
@pytest.mark.parametrize(("kind", "size"), [("AllReduce", 6), ("AllReduce", 20_000), ("ReduceScatter", 6)])
def test_check_finite_reports_overflow(tmp_path, kind, size, processes):
    """The larger AllReduce is two-shot. There and in the ReduceScatter, only rank 1 computes the last element."""
    graphs = [Graph([declare("x", np.float16)], [declare("y", np.float16)]) for _ in range(2)]
    is_scattered = kind == "ReduceScatter"
    for rank, graph in enumerate(graphs):
        operands, attributes = ([np.int64([rank, rank + 1]) * (size // 2)], {"axis": 0}) if is_scattered else ([], {})
        graph.collective(kind, "x", *operands, id=0, group=range(2), op="sum", check_finite=1, out="y", **attributes)
    output = port("y", np.float16, layout=[split(0)] * is_scattered)
    directory = write_folder(tmp_path / "ranks", graphs, [port("x", np.float16)], [output], version=2)
    x = np.full(size, 30_000, np.float16)
    assert np.array_equal(run(directory, x, processes=processes)[0], 2 * x)
    x[-1] = 40_000
    files = "-i", write_inputs(tmp_path / "in", x), "-o", tmp_path / "out"
    result = onnxshard("run", directory, *files, processes=processes)
    assert result.returncode and result.stderr.count("is not finite") == 1, result.stderr


@pytest.mark.parametrize("provider", ["CUDA", "abacus"])
def test_a_missing_provider_is_an_error_and_not_the_cpu(tmp_path, provider):
    assert f"provider {provider}" in complaint(onnxshard("verify", *split_layer(tmp_path), "--provider", provider))


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["verfy"], "did you mean verify?"),
        (["run", "a", "--treads", "2"], "did you mean --threads?"),
        (["run", "a", "-i"], "-i needs a value"),
        (["run", "a", "-i", "b"], "--outputs is required"),
        (["run", "a", "-i", "b", "-o", "c", "--repeat", "0"], "--repeat takes a whole number"),
        (["verify", "a"], "too few arguments"),
        (["verify", "a", "b", "c"], "unexpected argument 'c'"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, cause):
    assert cause in complaint(onnxshard(*arguments), status=2)


def test_help_lists_commands_and_options():
    assert "verify" in onnxshard("--help").stdout
    assert "--timeout SECONDS" in onnxshard("run", "--help").stdout
