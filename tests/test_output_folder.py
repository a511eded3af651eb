"""The output folder appears whole or not at all, and replaces nothing but an earlier result."""

import json
import resource
import signal
import subprocess

import pytest
from harness import Case, onnxshard
from model_files import linear_model, partition, partition_command, refusal, save

SPLIT = ("-n", "4", "--strategy", "tensor")


@pytest.fixture
def model(tmp_path):
    return save(linear_model(2048), tmp_path / "model.onnx")


@pytest.fixture
def earlier(model, tmp_path):
    assert partition(model, tmp_path / "out", *SPLIT).returncode == 0
    return tmp_path / "out"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def partition_id(folder):
    return json.loads((folder / "manifest.json").read_text())["id"]


def limit(kind, amount):
    return lambda: resource.setrlimit(kind, (amount, amount))


def test_the_same_input_gives_the_same_bytes(model, earlier, tmp_path):
    assert partition(model, f"{tmp_path}/new parent/résultat/", *SPLIT).returncode == 0
    assert contents(tmp_path / "new parent/résultat") == contents(earlier)


def test_the_id_depends_on_the_weights_and_the_plan(model, earlier, tmp_path):
    changed = linear_model(2048)
    changed.graph.initializer[0].raw_data = changed.graph.initializer[0].raw_data[::-1]
    assert partition(save(changed, tmp_path / "changed.onnx"), tmp_path / "weights", *SPLIT).returncode == 0
    assert partition(model, tmp_path / "plan", "-n", "4", "--strategy", "data").returncode == 0
    assert len({partition_id(folder) for folder in (earlier, tmp_path / "weights", tmp_path / "plan")}) == 3


@pytest.mark.parametrize(("split", "width"), [("x,_", 2048), ("_,x", 2048), ("_,x", 30)])
def test_files_of_models_that_differ_in_one_bit_do_not_mix(tmp_path, split, width):
    model, cases = linear_model(width), []
    weight = model.graph.initializer[0]
    for flipped in (0, 1):
        data = bytearray(weight.raw_data)
        data[len(data) * 7 // 9 // 4 * 4] ^= flipped
        weight.raw_data = bytes(data)
        cases.append(Case(tmp_path / str(flipped), model))
        cases[-1].check("-n", 2, "--pin", f"w={split}")
    first, second = cases
    for name, data in contents(second.ranks).items():
        if name.startswith("rank"):
            own = (first.ranks / name).read_bytes()
            (first.ranks / name).write_bytes(data)
            assert f"{name} is from another partition" in onnxshard("verify", first.path, first.ranks, status=1).stderr
            if name.startswith("rank1"):
                assert name in onnxshard("merge", first.ranks, "-o", tmp_path / "merged.onnx", status=1).stderr
            (first.ranks / name).write_bytes(own)


def test_an_earlier_result_is_replaced_through_a_link(model, earlier, tmp_path):
    earlier.chmod(0o700)
    (tmp_path / "link").symlink_to(earlier)
    assert partition(model, tmp_path / "link").returncode == 0
    assert sorted(contents(earlier)) == ["manifest.json", "rank0.onnx", "rank0.onnx.data", "skeleton.pb"]
    assert earlier.stat().st_mode & 0o777 == 0o700
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "model.onnx", "out"]


@pytest.mark.parametrize("name", ["notes.txt", "rank4.onnx", "rank01.onnx", "manifest.json"])
def test_foreign_files_are_kept(name, model, earlier):
    (earlier / name).write_text('{"format": "mine", "ranks": [1, 2, 3, 4]}')
    before = contents(earlier)
    assert "not part of an earlier result" in refusal(model, earlier)
    assert contents(earlier) == before


def test_the_input_is_kept(model, earlier, tmp_path):
    assert "part of the input" in refusal(model, model)
    (tmp_path / "file").touch()
    assert "not a folder" in refusal(model, tmp_path / "file")
    source = model.replace(earlier / "rank0.onnx")
    assert "the input" in refusal(source, earlier)


def test_an_empty_folder_is_used_unless_it_is_the_current_one(model, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "current folder" in refusal(model, tmp_path / "empty", cwd=tmp_path / "empty")
    assert partition(model, tmp_path / "empty").returncode == 0
    assert "rank0.onnx" in contents(tmp_path / "empty")


def test_a_failed_write_leaves_the_earlier_result(model, earlier):
    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limit(resource.RLIMIT_FSIZE, 100_000)()

    before = contents(earlier)
    assert "cannot write" in refusal(model, earlier, preexec_fn=fill_disk)
    assert contents(earlier) == before


def test_a_killed_run_leaves_the_earlier_result_and_is_cleaned_up(model, earlier, tmp_path):
    before = contents(earlier)
    with subprocess.Popen(partition_command(model, earlier, "-n", "20000", "--strategy", "data")) as process:
        while process.poll() is None and not list(tmp_path.glob(".out*/*/rank0.onnx")):
            pass
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert contents(earlier) == before
    assert partition(model, earlier).returncode == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out"]


def test_concurrent_runs_leave_one_whole_result(model, earlier, tmp_path):
    before = contents(earlier)
    runs = [subprocess.Popen(partition_command(model, earlier, *SPLIT)) for _ in range(6)]
    assert [run.wait() for run in runs] == [0] * 6
    assert contents(earlier) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out"]


def test_more_ranks_than_open_files(model, tmp_path):
    few_files = limit(resource.RLIMIT_NOFILE, 32)
    options = ("--mesh", "tp=64", "--pin", "w=_,tp")
    assert partition(model, tmp_path / "out", *options, preexec_fn=few_files).returncode == 0
    assert [path.stat().st_size for path in tmp_path.glob("out/*.data")] == [
        64 * 32 * 4 + len("onnxshard.id=") + 16
    ] * 64
