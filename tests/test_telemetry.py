"""ONNX Runtime's telemetry is disabled before the library is loaded."""

import subprocess

import pytest
from harness import Case, Model, onnxshard

MOCK_LIBRARY = """
#include <stdio.h>
#include <stdlib.h>
__attribute__((constructor)) static void print_variable(void) {
    fprintf(stderr, "ORT_DISABLE_TELEMETRY=%s.", getenv("ORT_DISABLE_TELEMETRY"));
}
"""


@pytest.mark.parametrize(("user_value", "expected"), [(None, "1"), ("0", "0")])
def test_variable_is_set_before_loading(tmp_path, monkeypatch, user_value, expected):
    model = Model()
    case = Case(tmp_path, model.output(model.op("Neg", model.input(4))))
    onnxshard("partition", case.path, "-o", case.ranks, "-n", 2)
    library = tmp_path / "mock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=MOCK_LIBRARY, text=True, check=True)
    monkeypatch.setenv("ONNXSHARD_ONNXRUNTIME", str(library))
    if user_value is None:
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    else:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", user_value)
    done = onnxshard("run", case.ranks, *case.input_options, "-o", tmp_path / "outputs", status=1)
    assert f"ORT_DISABLE_TELEMETRY={expected}." in done.stderr
