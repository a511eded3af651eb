"""The installed package, and the examples and plugins that are built against it."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import architectures
import numpy as np
import onnx
import pytest
from harness import BUILD, ROOT, SANITIZED, Case, Model, Plan, onnxshard

SANITIZE = ["-fsanitize=address,undefined"] if SANITIZED else []


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def built(prefix):
    """Shared libraries by the stem of their source."""
    flags = run("pkg-config", "--cflags", "--libs", prefix / "lib/pkgconfig/onnxshard.pc")
    headers = next(Path(sys.prefix, "include").rglob("onnxruntime_c_api.h")).parent
    sources = [*ROOT.glob("examples/pass_plugin/*.c"), *ROOT.glob("examples/custom_operator/*.c")]
    libraries = {}
    for source in [*sources, ROOT / "tests/rule_from_environment.c"]:
        libraries[source.stem] = prefix / f"{source.stem}.so"
        run("cc", "-shared", "-fPIC", "-I", headers, source, "-o", libraries[source.stem], *shlex.split(flags))
    return libraries


def test_an_installation_serves_cmake_and_does_the_main_job(prefix, tmp_path):
    flags = "-DCMAKE_C_FLAGS=" + "".join(SANITIZE)
    run("cmake", "-GNinja", "-S", ROOT / "examples/c_api", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}", flags)
    run("cmake", "--build", tmp_path)
    case = Case(tmp_path, architectures.decoder(), {"batch": 2, "seq": 5, "past": 3})
    bare = {"env": {}, "cwd": tmp_path}
    assert "AllReduce" in run(tmp_path / "split", case.path, 2, "ranks", **bare)
    assert "verified: 2 ranks" in run(prefix / "bin/onnxshard", "verify", case.path, "ranks", **bare)
    assert str(BUILD) not in run("ldd", prefix / "bin/onnxshard", tmp_path / "split")


def test_the_libraries_export_what_their_headers_declare_and_nothing_else(prefix):
    declared = "".join(header.read_text() for header in (prefix / "include/onnxshard").iterdir())
    for name in "onnxshard", "onnxshard_runtime", "onnxshard_ops":
        listing = run("nm", "--dynamic", "--defined-only", "--just-symbols", prefix / f"lib/lib{name}.so").split()
        exported = {symbol for symbol in listing if symbol != "RegisterCustomOps" and "asan" not in symbol}
        assert exported
        assert [symbol for symbol in exported if not symbol.startswith("osh_") or f"{symbol}(" not in declared] == []


def test_the_command_plans_through_the_library_that_plugins_call(prefix):
    assert (
        "osh_job_new" in run("nm", "--dynamic", "--undefined-only", "--just-symbols", prefix / "bin/onnxshard").split()
    )


def test_the_library_has_no_way_to_print_or_exit(prefix):
    listing = run("nm", "--dynamic", "--undefined-only", "--just-symbols", prefix / "lib/libonnxshard.so").split()
    used = {symbol.split("@")[0] for symbol in listing}
    assert "malloc" in used or "calloc" in used
    assert used.isdisjoint({"stdout", "stderr", "printf", "puts", "perror", "exit", "_exit", "_ZSt4cout", "_ZSt4cerr"})


@pytest.mark.parametrize("compiler", [("cc", "-std=c99", "-xc"), ("c++", "-std=c++11", "-xc++")], ids=["c", "c++"])
def test_each_header_stands_alone(prefix, compiler):
    headers = list((prefix / "include/onnxshard").iterdir())
    assert not run(*compiler, "-fsyntax-only", "-Wall", "-Wpedantic", "-Werror", "-I", prefix / "include", *headers)


def test_the_example_pass_runs_under_opt_and_partition(built, tmp_path):
    case = Case(tmp_path, architectures.decoder(), {"batch": 2, "seq": 5, "past": 3})
    plugin = "--load-pass-plugin", built["fuse_silu"]
    assert onnxshard("opt", "--list-passes", *plugin).stdout.startswith("fuse-silu ")
    assert "QuickGelu" not in onnxshard("opt", case.path, *plugin).stdout
    onnxshard("opt", case.path, *plugin, "--passes", "fuse-silu", "-o", tmp_path / "fused.onnx")
    ops = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert "QuickGelu" in ops and "Sigmoid" not in ops
    assert case.check("-n", 2, "--strategy", "tensor", *plugin).split_ops["QuickGelu"] > 0


def affine(*shape, features=10, dtype=np.float32, **attributes):
    net = Model()
    x, weights = net.input(*shape, dtype=dtype), [net.weight(*each, features, dtype=dtype) for each in (shape[-1:], ())]
    y = net.op("Affine", x, *weights, domain="com.example", features=features, **attributes)
    return net.output(net.op("Relu", y), dtype=dtype)


@pytest.fixture
def check(built, monkeypatch):
    """Partitions with a plugin, and verifies with the example's kernel."""
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # the kernel's domain

    def partition_and_verify(case, plugin, *options):
        loads = ("--load-pass-plugin", built[plugin]) if plugin else ()
        done = onnxshard("partition", case.path, "-o", case.ranks, "--json", "--check-ir", *loads, *options)
        onnxshard("verify", case.path, case.ranks, "--custom-ops", built["kernel"], *case.input_options)
        return Plan(json.loads(done.stdout))

    return partition_and_verify


def letters(plan):
    return {node["by"] for axis in plan["mesh"] for node in axis["split"] if node["op"] == "Affine"}


def set_rule(monkeypatch, signature, **fields):
    for name, value in {"domain": "com.example", "op": "Affine", "signature": signature, **fields}.items():
        monkeypatch.setenv(f"RULE_{name.upper()}", value)


def test_the_example_rule_splits_every_way_even_into_empty_shards(check, tmp_path):
    case = Case(tmp_path, affine("batch", 7, features=2), {"batch": 1}, {"batch": 5})
    plans = [check(case, "rule", "-n", 3, "--strategy", "random", "--seed", seed) for seed in range(4)]
    assert set().union(*map(letters, plans)) == {"...", "k", "n"}


def test_a_custom_sum_in_half_precision_is_split_only_on_request(built, monkeypatch, tmp_path):
    set_rule(monkeypatch, "mk,kn,n->mn", summed="k")
    case = Case(tmp_path, affine(4, 8, dtype=np.float16))
    options = "-n", 2, "--strategy", "tensor", "--load-pass-plugin", built["rule_from_environment"]
    assert (letters(case.plan(*options)), letters(case.plan(*options, "--half-sums"))) == (set(), {"k"})


def test_a_custom_operator_is_split_only_with_its_rule(check, built, tmp_path):
    run(sys.executable, ROOT / "examples/custom_operator/model.py", tmp_path / "mlp.onnx")
    case = Case(tmp_path, tmp_path / "mlp.onnx")
    assert check(case, None, "-n", 2, "--strategy", "tensor").largest_share("weights") == 1
    assert check(case, "rule", "--mesh", "2x2", "--strategy", "tensor").largest_share("weights") < 0.27
    assert "Affine" in onnxshard("verify", case.path, case.ranks, status=1).stderr
    assert "absent.so" in onnxshard("verify", case.path, case.ranks, "--custom-ops", "absent.so", status=1).stderr


@pytest.mark.in_python
def test_python_runs_a_custom_operator(check, built, tmp_path):
    from onnxshard import Session

    net = affine(3, 8)
    case = Case(tmp_path, net)
    check(case, "rule", "-n", 2, "--strategy", "tensor")
    feeds, (w, b) = net.feeds({}), map(onnx.numpy_helper.to_array, net.weights)
    [y] = Session(case.ranks, custom_ops=[built["kernel"]]).run(None, feeds)
    np.testing.assert_allclose(y, np.maximum(next(iter(feeds.values())) @ w + b, 0), atol=1e-5)


@pytest.mark.parametrize("group", ["hd", "dh"])
def test_a_letter_in_brackets_is_split_in_whole_groups(check, monkeypatch, tmp_path, group):
    set_rule(monkeypatch, f"m({group}), ({group})n, n -> mn", summed="h", sizes="h=groups")
    case = Case(tmp_path, affine(2, 12, groups=3))
    assert letters(check(case, "rule_from_environment", "-n", 2, "--strategy", "tensor")) == {"h"}
    for rank, groups in enumerate([1, 2]):
        graph = onnx.load(case.ranks / f"rank{rank}.onnx").graph
        [node] = [node for node in graph.node if node.op_type == "Affine"]
        assert onnx.helper.get_node_attr_value(node, "groups") == groups
        assert [list(each.dims) for each in graph.initializer if each.name == node.input[1]] == [[4 * groups, 10]]


@pytest.mark.parametrize(
    ("signature", "attributes"),
    [("bmk,kn,n->bmn", {}), ("mk,kn->mn", {}), ("mk,nk,n->mn", {}), ("mk,kn,n->mn", {"exempt": 1})],
    ids=["rank", "inputs", "sizes", "exempt"],
)
def test_a_node_that_fits_no_rule_stays_whole(check, monkeypatch, tmp_path, signature, attributes):
    set_rule(monkeypatch, signature, parallel="mn", summed="k", sizes="n=features")
    plan = check(Case(tmp_path, affine(4, 8, **attributes)), "rule_from_environment", "-n", 2, "--strategy", "tensor")
    assert letters(plan) == set()


@pytest.mark.parametrize(
    ("signature", "fields", "complaint"),
    [
        ("mk,kn", {}, "expected ->"),
        ("m(k,kn->mn", {}, "expected a letter"),
        ("...m...->m", {}, "one ..."),
        ("(kk)->k", {}, "twice"),
        ("mk,kn->mn", {"parallel": "k"}, "parallel 'k'"),
        ("mk,kn->mn", {"summed": "n"}, "summed 'n'"),
        ("mk,kn,k->mn", {"summed": "k"}, "the bias"),
        ("mk,kn->mn", {"sizes": "features"}, "LETTER=ATTRIBUTE"),
        ("mk,kn->mn", {"domain": "", "op": "MatMul"}, "built in"),
    ],
)
def test_a_bad_rule_is_refused(built, monkeypatch, tmp_path, signature, fields, complaint):
    set_rule(monkeypatch, signature, **fields)
    plugin = "--load-pass-plugin", built["rule_from_environment"]
    assert complaint in onnxshard("plan", Case(tmp_path, affine(4, 8)).path, "-n", 2, *plugin, status=1).stderr


def test_a_plugin_is_a_path_and_no_saved_plan_loads_one(built, monkeypatch, tmp_path):
    plan = "plan", Case(tmp_path, affine(4, 8)).path, "-n", 2
    assert "no osh_plugin_v1" in onnxshard(*plan, "--load-pass-plugin", built["kernel"], status=1).stderr
    assert "./libm.so.6" in onnxshard(*plan, "--load-pass-plugin", "libm.so.6", status=1).stderr
    monkeypatch.chdir(built["rule"].parent)
    onnxshard(*plan, "--load-pass-plugin", os.path.basename(built["rule"]), "--save", tmp_path / "plan.json")
    assert "rule.so" not in (tmp_path / "plan.json").read_text()


def test_a_snapshot_names_no_plugin(built, tmp_path):
    case = Case(tmp_path, architectures.decoder(), {"batch": 2, "seq": 5, "past": 3})
    check, plugin = ("check", case.path, tmp_path / "snapshot"), ("--load-pass-plugin", built["fuse_silu"])
    onnxshard(*check, "--update", "-n", 2, "--strategy", "tensor", "-i", case.input_sets[0], *plugin)
    assert not any(b"fuse_silu" in file.read_bytes() for file in tmp_path.glob("snapshot/*") if file.is_file())
    onnxshard(*check, *plugin)
