"""--memory-limit: the plan fits, costs no more time than it must, or the refusal says what would fit."""

import re

import pytest
from architectures import ARCHITECTURES, Weightless, decoder, mlp
from harness import Case, onnxshard

SIZES = {"batch": 3, "seq": 7, "past": 2, "bag": 4}


def memory(plan):
    return max(rank["weights"] + rank["state"] + rank["peak_activations"] for rank in plan["ranks"])


def refusal(case, *options):
    return onnxshard("plan", case.path, *options, status=1).stderr


def least_memory(case, *options):
    return int(re.search(r"\((\d+) bytes\)", refusal(case, *options, "--memory-limit", 1))[1])


@pytest.mark.parametrize("mesh", ["-n=2", "-n=4", "--mesh=2x3"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_limit_above_the_least_is_met(tmp_path, name, mesh):
    case, options = Case(tmp_path, ARCHITECTURES[name](), SIZES), (*mesh.split("="), "--dim", "batch=64")
    free, least = case.plan(*options), least_memory(case, *options)
    assert least <= memory(free)
    for limit in (least, (least + memory(free)) // 2):
        assert memory(case.check(*options, "--memory-limit", limit)) <= limit
    assert case.plan(*options, "--memory-limit", memory(free) + 3) == free  # three figures are rounded


@pytest.mark.parametrize("name", ["cnn", "decoder", "embeddings"])
def test_auto_is_as_good_as_tensor_under_its_limit(tmp_path, name):
    case = Case(tmp_path, ARCHITECTURES[name](), SIZES)
    least = least_memory(case, "-n", 3, "--strategy", "tensor")
    for limit in least, least + least // 4:
        auto, tensor = (case.plan("-n", 3, "--memory-limit", limit, "--strategy", each) for each in ("auto", "tensor"))
        assert auto["speedup"] >= 0.95 * tensor["speedup"] and auto.largest_share("weights") < 1


def test_the_mesh_leaves_room_for_an_output_that_is_gathered(tmp_path):
    """The logits take 16 GiB on every rank, so each mesh overruns the limit at first, and the slowest by least."""
    case = Case(tmp_path, decoder(8, 64, 8, 128, 28672, 128256, net=Weightless()).proto())
    options = "--machine", "h100", "--dim", "batch=64", "--dim", "seq=512"
    free, tight = (case.plan("-n", 64, *options, *limit) for limit in ([], ["--memory-limit", "20GiB"]))
    assert memory(tight) <= 20 << 30 < memory(free) and tight["speedup"] > 0.6 * free["speedup"]


def test_annotations_are_not_answered_with_other_ranks(tmp_path):
    annotated = tmp_path / "annotated.onnx"
    onnxshard("plan", Case(tmp_path, mlp(), SIZES).path, "-n", 2, "--strategy", "tensor", "--annotate", annotated)
    assert "annotations fix the number" in onnxshard("plan", annotated, "--memory-limit", "1MiB", status=1).stderr


def test_only_as_many_of_the_equal_layers_are_split_as_the_limit_needs(tmp_path):
    case, options = Case(tmp_path, mlp(), SIZES), ("-n", 2, "--dim", "batch=128", "--machine", "cpu-10gbe")
    free = case.plan(*options)
    tight = case.check(*options, "--memory-limit", int(memory(free)) - 300_000)
    assert free.largest_share("weights") == 1 and 0.7 < tight.largest_share("weights") < 0.9


def test_the_refusal_names_the_smallest_number_of_ranks(tmp_path):
    case, options = Case(tmp_path, ARCHITECTURES["decoder"](), SIZES), ("--dim", "seq=1", "--memory-limit", "2MiB")
    enough = int(re.search(r"the smallest number of ranks that fits is (\d+)", refusal(case, "-n", 2, *options))[1])
    assert memory(case.check("-n", enough, *options)) <= 2 << 20
    for fewer in range(1, enough):
        assert "nothing fits in 2.0 MiB" in refusal(case, "-n", fewer, *options)
    assert "more ranks will not help" in refusal(case, "-n", 2, "--strategy", "data", *options)


@pytest.mark.parametrize(
    ("text", "shown"),
    [("8K", "8.0 KiB"), ("8 KiB", "8.0 KiB"), ("8kb", "7.8 KiB"), (" 0.5m ", "512.0 KiB"), ("900", "900 B")],
)
def test_units(tmp_path, text, shown):
    assert f"nothing fits in {shown}:" in refusal(Case(tmp_path, mlp(), SIZES), "-n", 2, "--memory-limit", text)


@pytest.mark.parametrize("text", ["", "GiB", "-1G", "8 gigs", "1,5G", "nan", "8Gb it"])
def test_what_is_no_size(tmp_path, text):
    done = onnxshard("plan", Case(tmp_path, mlp(8), SIZES).path, "-n", 2, "--memory-limit", text, status=2)
    assert "expected a size" in done.stderr
