"""--machine and `calibrate`, and what the cost model counts."""

import json
import shutil

import numpy as np
import pytest
import rank_folders
from architectures import mlp
from harness import Case, Model, onnxshard
from rank_folders import complaint

FAST, SLOW = {"latency": 1e-6, "bandwidth": 1e11}, {"latency": 1e-3, "bandwidth": 1e7}
FIGURES = {"format": "onnxshard-machine", "version": 1, "flops": 1e11, "memory_bandwidth": 1e10, "links": [FAST]}


def machine(folder, **figures):
    path = folder / "machine.json"
    path.write_text(json.dumps({key: value for key, value in (FIGURES | figures).items() if value is not None}))
    return path


def seconds(plan):
    return max(rank["seconds"] for rank in plan["ranks"])


def test_time_follows_the_figures(tmp_path):
    model = Model()
    case = Case(tmp_path, model.output(model.op("MatMul", model.input(100, 200), model.weight(200, 300))))
    arithmetic, moving = 2 * 100 * 200 * 300 / 1e11, 4 * (100 * 200 + 200 * 300 + 100 * 300) / 1e10
    for overlap, expected in (0, arithmetic + moving), (1, arithmetic):
        plan = case.plan("-n", 1, "--machine", machine(tmp_path, launch=1e-5, overlap=overlap))
        assert seconds(plan) == pytest.approx(expected + 1e-5, rel=1e-4)


def test_fresh_operands_come_from_the_cache_as_far_as_it_goes(tmp_path):
    model = Model()
    model.output(model.op("Exp", model.op("Neg", model.input(1000))))
    model.output(model.input(10**8))  # so that nothing stays cached from call to call
    case = Case(tmp_path, model.proto())
    plan = case.plan("-n", 1, "--machine", machine(tmp_path, launch=0, cache=6000, cache_bandwidth=1e11))
    hits = 6000 * 6000 / 8000
    assert seconds(plan) == pytest.approx((4000 + 8000 - hits) / 1e10 + (4000 + hits) / 1e11, rel=1e-4)


@pytest.mark.parametrize(("cache", "launch", "bandwidth"), [(1, 3e-6, 1e10), (1e6, 1e-6, 1e11)])
def test_a_model_that_fits_stays_in_the_cache(tmp_path, cache, launch, bandwidth):
    model = Model()
    case = Case(tmp_path, model.output(model.op("Mul", model.input(10000), model.weight(10000))))
    path = machine(tmp_path, launch=1e-6, cold_launch=3e-6, cache=cache, cache_bandwidth=1e11)
    assert seconds(case.plan("-n", 1, "--machine", path)) == pytest.approx(launch + 120000 / bandwidth, rel=1e-4)


@pytest.mark.parametrize("rows", [1, 100])
def test_a_busy_product_reads_its_matrix_more_slowly(tmp_path, rows):
    model = Model()
    case = Case(tmp_path, model.output(model.op("MatMul", model.input(rows, 200), model.weight(200, 300))))
    fast, slow = (seconds(case.plan("-n", 1, "--machine", machine(tmp_path, product_bandwidth=b))) for b in (None, 5e9))
    arithmetic, reading = 2 * rows * 200 * 300 / 1e11, 4 * (rows * 200 + 200 * 300) / 1e10
    assert slow - fast == pytest.approx(min(arithmetic, reading), rel=1e-3)


def test_a_large_result_is_gathered_rather_than_summed(tmp_path):
    model = Model()
    case = Case(tmp_path, model.output(model.op("MatMul", model.input(64, 512), model.weight(512, 512))))
    plan = case.check("-n", 2, "--strategy", "tensor", "--machine", machine(tmp_path, launch=0))
    (gather,) = plan["collectives"]
    work = 64 * 512 * 512 / 1e11 + 4 * (64 * 512 + 512 * 256 + 64 * 256) / 1e10
    traffic = 1.5 * gather["bytes"] / 1e10
    assert gather["op"] == "AllGather" and seconds(plan) == pytest.approx(work + FAST["latency"] + traffic, rel=1e-3)


@pytest.mark.parametrize(("layout", "copies"), [("x,_", 1), ("_,x", 2)])
def test_run_pays_for_splitting_and_joining(tmp_path, layout, copies):
    model = Model()
    x = model.input(64, 64)
    case = Case(tmp_path, model.output(model.op("Exp", x)))
    options = ("-n", 2, "--split-io", "--strategy", "propagate", "--pin", f"{x}={layout}")
    plan = case.plan(*options, "--machine", machine(tmp_path))
    assert plan["run_seconds"] - seconds(plan) == pytest.approx(copies * 2 * 4 * 64 * 64 / 1e10, rel=1e-3)
    assert "as `run` does" in onnxshard("plan", case.path, *options).stdout


def test_a_table_counts_whole_against_the_limit_and_is_resident_as_far_as_it_is_read(tmp_path):
    model = Model()
    case = Case(tmp_path, model.output(model.op("Gather", model.weight(4096, 256), model.input(3, dtype=np.int64))))
    (rank,) = case.plan("-n", 1)["ranks"]
    assert rank["weights"] == 4096 * 1024 and rank["resident"] == pytest.approx(3 * 65536, rel=0.05)


def test_products_of_16_bits_have_their_own_rate(tmp_path):
    def time(dtype):
        model = Model()
        model.output(model.op("MatMul", *(model.input(4096, 4096, dtype=dtype) for _ in range(2))))
        return seconds(Case(tmp_path, model.proto()).plan("-n", 1, "--machine", "h100"))

    assert time(np.float32) / time(np.float16) == pytest.approx(989 / 67, rel=0.05)


@pytest.mark.parametrize(
    ("mesh", "per_host", "crosses"),
    [
        ("dp=2,tp=4", 4, False),
        ("dp=2,tp=2", 4, False),
        ("tp=4,dp=2", 4, True),
        ("dp=4,tp=3", 4, True),
        ("dp=1,tp=3", 4, False),
    ],
)
def test_a_collective_pays_for_the_slowest_level_that_it_crosses(tmp_path, mesh, per_host, crosses):
    case, options = Case(tmp_path, mlp().proto()), ("--mesh", mesh, "--strategy", "dp=data,tp=tensor", "--split-io")
    plan = case.plan(*options, "--machine", machine(tmp_path, links=[FAST | {"ranks": per_host}, SLOW]))
    assert plan["collectives"] and (seconds(plan) > SLOW["latency"]) == crosses


@pytest.mark.parametrize(("ranks", "per_host"), [(8, 4), (24, 2)])
def test_the_search_keeps_chatty_axes_inside_a_host(tmp_path, ranks, per_host):
    case = Case(tmp_path, mlp(1024).proto())
    options = ("-n", ranks, "--dim", f"batch={ranks // per_host}", "--split-io", "--micro-batches", 1)
    plan = case.plan(*options, "--machine", machine(tmp_path, links=[FAST | {"ranks": per_host}, SLOW]))
    assert plan["mesh"][0]["size"] == ranks // per_host and plan.largest_share("weights") < 1.1 / per_host
    assert plan["collectives"] and all(0 not in each["axes"] for each in plan["collectives"])
    assert any(0 in each["axes"] for each in case.plan(*options, "--machine", machine(tmp_path))["collectives"])


def test_a_saved_plan_carries_the_machine(tmp_path):
    case, path, saved = Case(tmp_path, mlp().proto()), machine(tmp_path, flops=1e9), tmp_path / "plan.json"
    first = case.plan("-n", 2, "--machine", path, "--save", saved)
    path.unlink()
    assert case.plan("--plan", saved) == first
    assert seconds(case.plan("--plan", saved, "--machine", "cpu")) < seconds(first) / 2


def test_a_file_from_a_windows_editor_is_the_same_machine(tmp_path):
    case, path = Case(tmp_path, mlp().proto()), machine(tmp_path)
    clean = case.plan("-n", 2, "--machine", path)
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(FIGURES, indent=2).replace("\n", "\r\n").encode())
    assert case.plan("-n", 2, "--machine", path) == clean


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"version": 2}, "format version 2"),
        ({"flops": None}, '"flops" must be a number'),
        ({"flops": "1e12"}, '"flops" must be a number'),
        ({"bandwith": 1e9}, 'unknown key "bandwith"'),
        ({"links": []}, '"links" must be a list of 1 to 4'),
        ({"links": [7]}, "links[0] must be an object"),
        ({"links": [{"latency": 1e-6, "bandwidth": 25}]}, "bytes a second"),
        ({"links": [FAST, SLOW]}, 'links[0]: "ranks" must be a number'),
        ({"links": [FAST | {"ranks": 8}, SLOW | {"ranks": 4}]}, "the innermost level comes first"),
        ({"links": [FAST | {"ranks": 2}]}, "the mesh has 4 ranks, and the machine's links join only 2"),
    ],
)
def test_a_bad_machine_is_refused(tmp_path, figures, cause):
    case = Case(tmp_path, mlp().proto())
    assert cause in complaint(
        onnxshard("plan", case.path, "-n", 4, "--machine", machine(tmp_path, **figures), status=1)
    )


def test_an_unknown_name_lists_the_presets(tmp_path):
    case = Case(tmp_path, mlp().proto())
    presets = complaint(onnxshard("plan", case.path, "-n", 2, "--machine", "abacus", status=1)).split(" are ")[1]
    assert len({seconds(case.plan("-n", 2, "--strategy", "tensor", "--machine", p)) for p in presets.split(", ")}) == 6


def test_a_folded_copy_of_a_weight_takes_memory(tmp_path):
    def weights(tied):
        model = Model()
        table = model.weight(64, 32)
        x = model.op("Gather", table, model.input(5, dtype=np.int64)) if tied else model.input(5, 32)
        model.output(model.op("MatMul", x, model.op("Transpose", table)))
        return Case(tmp_path, model).plan("-n", 1)["unsplit"]["weights"]

    assert (weights(False), weights(True)) == (64 * 32 * 4, 2 * 64 * 32 * 4)


def test_a_body_counts_as_often_as_it_runs(tmp_path):
    def products(body, x, count):
        for _ in range(count):
            x = body.op("MatMul", x, weight)
        return body.output(x, dtype=np.float32)

    model = Model()
    x, weight, trip = model.input(8, 16), model.weight(16, 16), model.body()
    branches = {"then_branch": products(model.body(), x, 2), "else_branch": products(model.body(), x, 3)}
    trip.input(dtype=np.int64)
    trip.output(trip.op("Identity", trip.input(dtype=bool)), dtype=bool)
    products(trip, trip.input(8, 16), 1)
    model.output(model.op("If", model.input(dtype=bool), **branches), model.op("Loop", 10, None, x, body=trip))
    assert Case(tmp_path, model).plan("-n", 1)["unsplit"]["work"] == (3 + 10) * 2 * 8 * 16 * 16


def calibrate(tmp_path, *options, processes=None):
    path = tmp_path / "machine.json"
    done = rank_folders.onnxshard("calibrate", "-o", path, "--seconds", 0.01, *options, processes=processes)
    assert done.returncode == 0 and done.stdout.count("GFLOP/s") == 1, done.stderr
    assert seconds(Case(tmp_path, mlp().proto()).plan("-n", 8, "--machine", path)) > 0
    return json.loads(path.read_text())


def test_calibrate_with_threads(tmp_path):
    assert [level.keys() for level in calibrate(tmp_path, "-n", 3)["links"]] == [{"latency", "bandwidth"}]
    assert "--ranks is required" in complaint(onnxshard("calibrate", "-o", tmp_path / "m.json", status=2), 2)


@pytest.mark.skipif(not shutil.which("mpichversion"), reason="only MPICH can pretend that one host is two")
def test_calibrate_tells_hosts_apart(tmp_path, monkeypatch):
    monkeypatch.delenv("ONNXSHARD_MPIRUN", raising=False)
    monkeypatch.setenv("MPIR_CVAR_NUM_CLIQUES", "2")
    monkeypatch.setenv("MPIR_CVAR_CLIQUES_BY_BLOCK", "1")
    assert [level.get("ranks") for level in calibrate(tmp_path, processes=4)["links"]] == [2, None]
    done = rank_folders.onnxshard("calibrate", "-n", 3, "-o", tmp_path / "other.json", processes=2)
    assert done.returncode and "-n is 3, but the MPI job has 2 processes" in done.stderr
