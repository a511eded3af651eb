"""--provider: how it is selected and recorded, what a CUDA plan costs, and plugin execution providers."""

import json
from collections import Counter

import numpy as np
import pytest
import rank_folders
from architectures import mlp
from fused_decoder import build_decoder
from harness import BUILD, Case, Model, onnxshard
from onnxshard import Error, Session
from rank_folders import complaint

PLUGIN = BUILD / "tests" / "libplugin_provider.so"
GPU = {
    "format": "onnxshard-machine",
    "version": 1,
    "provider": "CUDA",
    "flops": 1e12,
    "half_flops": 1e13,
    "memory_bandwidth": 1e11,
    "launch": 0,
    "overlap": 1,
    "links": [{"latency": 1e-6, "bandwidth": 1e11}],
}


def write_machine(directory, **parameters):
    path = directory / "gpu.json"
    path.write_text(json.dumps(GPU | parameters))
    return path


def get_decoder_sizes(token_count, past_length):
    sizes = {"batch": 1, "seq": token_count, "past": past_length, "total": token_count + past_length}
    return [f"--dim={name}={size}" for name, size in sizes.items()]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "CPU"),
        ("--provider cuda", "CUDA"),
        ("--provider CUDAExecutionProvider", "CUDA"),
        ("--machine h200", "CUDA"),
        ("--machine a100 --provider cpuexecutionprovider", "CPU"),
        ("--provider OpenVINO", "generic"),
    ],
)
def test_provider_is_recorded(tmp_path, options, expected):
    case = Case(tmp_path, mlp(16), {"batch": 3})
    plan = case.check("-n", 2, "--strategy", "tensor", *options.split())
    manifest = json.loads((case.ranks / "manifest.json").read_text())
    assert (plan["provider"], manifest["provider"], manifest["version"]) == (expected, expected, 1)
    assert all(
        (rank[key] is None) == (expected != "CPU") for rank in plan["ranks"] for key in ("resident", "while_loading")
    )
    assert (expected in onnxshard("plan", case.path, "-n", 2, *options.split()).stdout) == (expected != "CPU")


def test_cuda_defaults_to_the_h100_preset(tmp_path):
    case = Case(tmp_path, mlp(16), {"batch": 3})
    assert case.plan("-n", 2, "--provider", "CUDA") == case.plan("-n", 2, "--machine", "h100")


def test_invalid_provider_is_rejected(tmp_path):
    case = Case(tmp_path, mlp(16), {"batch": 3})
    assert "execution provider" in onnxshard("plan", case.path, "-n", 2, "--provider", "", status=2).stderr
    result = onnxshard("plan", case.path, "-n", 2, "--machine", write_machine(tmp_path, provider=1), status=1)
    assert '"provider" must be' in complaint(result)


@pytest.mark.parametrize("provider", ["CPU", "CUDA"])
def test_saved_plan_keeps_its_provider(tmp_path, provider):
    case, saved = Case(tmp_path, build_decoder(np.float16).proto()), tmp_path / "plan.json"
    plan = case.plan(
        "--mesh", "2x2", "--strategy", "tensor", "--machine", "h100", "--provider", provider, "--save", saved
    )
    assert ("provider" in json.loads(saved.read_text())["machine"]) == (provider != "CPU")
    assert case.plan("--plan", saved)["ranks"] == plan["ranks"]
    assert case.plan("--plan", saved, "--machine", "a100")["provider"] == provider
    other_provider = "CUDA" if provider == "CPU" else "CPU"
    converted = case.plan("--plan", saved, "--provider", other_provider)
    assert converted["provider"] == other_provider and converted.layout("past_key_values.0.key") == plan.layout(
        "past_key_values.0.key"
    )


def test_snapshot_without_a_provider_keeps_its_cpu_plan(tmp_path):
    case, index_path = Case(tmp_path, mlp(16), {"batch": 3}), tmp_path / "snapshot" / "snapshot.json"
    command = "check", case.path, index_path.parent
    onnxshard(*command, "--update", "-n", 2, "--machine", "h100")
    index = json.loads(index_path.read_text())
    assert index["options"].pop() == "provider CUDA"
    onnxshard(*command, "--provider", "CPU")
    index_path.write_text(json.dumps(index))
    onnxshard(*command, "--update")
    assert json.loads(index_path.read_text())["options"][-1] == "provider CPU"


def test_decode_step_reads_the_weights_once(tmp_path):
    case = Case(tmp_path, build_decoder(np.float16).proto())
    options = "-n", 2, "--strategy", "tensor", *get_decoder_sizes(1, 8)
    rank = case.plan(*options, "--machine", write_machine(tmp_path))["ranks"][0]
    assert rank["seconds"] == pytest.approx(rank["compute_seconds"] + rank["communication_seconds"])
    assert rank["communication_seconds"] > 0
    # The embedding and the rotary tables are read in part.
    assert 0.85 < rank["compute_seconds"] * GPU["memory_bandwidth"] / rank["weights"] < 1


def test_prompt_runs_at_the_half_precision_rate_and_stores_no_scores(tmp_path):
    token_count, local_head_count = 1024, 4
    case = Case(tmp_path, build_decoder(np.float16).proto())
    options = "-n", 2, "--strategy", "tensor", *get_decoder_sizes(token_count, 0)
    rank = case.plan(*options, "--machine", write_machine(tmp_path, memory_bandwidth=1e18))["ranks"][0]
    # Causal attention skips half of its scores.
    assert 0.8 < rank["compute_seconds"] * GPU["half_flops"] / rank["work"] < 1
    score_bytes = 4 * local_head_count * token_count**2
    assert rank["peak_activations"] < score_bytes < case.plan(*options)["ranks"][0]["peak_activations"]


def test_only_kernels_are_launched(tmp_path):
    model = Model()
    weight = model.op("Neg", model.weight(4, 4, 3, 3))
    image = model.op("Conv", model.op("Reshape", model.input(4, 8, 8), [1, 4, 8, 8]), weight)
    model.output(model.op("Flatten", model.op("Mul", image, model.op("Sigmoid", image))))
    plan = Case(tmp_path, model.proto()).plan("-n", 1, "--machine", write_machine(tmp_path, launch=0.1))
    assert plan["ranks"][0]["seconds"] == pytest.approx(0.2, rel=1e-4)  # Conv and QuickGelu


def count_plugin_events(output):
    return Counter(line.split(": ")[1] for line in output.splitlines() if line.startswith("example provider: "))


@pytest.fixture
def layer(tmp_path):
    """The rank directory of a row-parallel layer, an input, and the output on the CPU provider."""
    _, directory = rank_folders.split_layer(tmp_path)
    x = np.random.default_rng(0).standard_normal((3, 12), np.float32)
    return directory, x, rank_folders.run(directory, x)[0]


def run_with_plugin(directory, library, provider, processes=None):
    files = "-i", directory.with_name("in"), "-o", directory.with_name("plugin_outputs")
    options = "--provider-library", library, "--provider", provider, "--devices", 1
    return rank_folders.onnxshard("run", directory, *files, *options, processes=processes)


@pytest.mark.parametrize(("provider", "processes"), [("example", None), ("ExampleExecutionProvider", 2)])
def test_run_uses_plugin_provider(layer, provider, processes):
    directory, _, expected = layer
    result = run_with_plugin(directory, PLUGIN, provider, processes)
    assert result.returncode == 0, result.stderr
    assert count_plugin_events(result.stdout) == {"created": 2, "run": 2, "released": 2}
    np.testing.assert_allclose(rank_folders.read_outputs(directory.with_name("plugin_outputs"))[0], expected, atol=1e-5)


@pytest.mark.in_python
def test_sessions_share_plugin_provider(layer, capfd):
    directory, x, expected = layer
    for _ in range(2):  # the second round registers it again, after the last session has closed
        sessions = [
            Session(directory, provider_libraries=[PLUGIN] * count, provider="example", devices=1) for count in (1, 2)
        ]
        for session in sessions:
            np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, atol=1e-5)
            session.close()
        assert count_plugin_events(capfd.readouterr().out) == {"created": 4, "run": 4, "released": 4}


def test_default_device_count_is_the_plugins(layer):
    """Both ranks use its only device."""
    directory, x, expected = layer
    (y,) = rank_folders.run(directory, x, options=["--provider-library", PLUGIN, "--provider", "example"])
    np.testing.assert_allclose(y, expected, atol=1e-5)


def list_plugin_errors(directory):
    """Returns the library, the provider and the words of the error, for each invalid combination."""
    libraries = directory / "missing.so", directory / "manifest.json", BUILD / "lib" / "libonnxshard_ops.so"
    errors = [(library, "example", [f"cannot register the provider library {library}"]) for library in libraries]
    return [*errors, (PLUGIN, "abacus", ["provider abacus", "ExampleExecutionProvider"])]


def test_run_reports_plugin_errors(layer):
    for library, provider, words in list_plugin_errors(layer[0]):
        message = complaint(run_with_plugin(layer[0], library, provider))
        assert all(word in message for word in words), message


@pytest.mark.in_python
def test_session_reports_plugin_errors(layer):
    directory, x, expected = layer
    with Session(directory, provider_libraries=[PLUGIN], provider="example", devices=1) as session:
        for library, provider, words in list_plugin_errors(directory) * 2:  # a failure registers nothing
            with pytest.raises(Error) as raised:
                Session(directory, provider_libraries=[library], provider=provider, devices=1)
            assert all(word in str(raised.value) for word in words), raised.value
        np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, atol=1e-5)
