"""Installs the Python package in each way, and does the main job outside the checkout; `make test-package` runs it.

It builds the committed tree twice, and downloads packages.
"""

import os
import re
import subprocess
import sys
import zipfile

import architectures
from harness import ROOT, Case
from rank_folders import command_line

JOB = """
import {imports}
import numpy as np
assert "site-packages" in onnxshard.__file__
if {partitions}:
    plan = onnxshard.partition(onnx.load("model.onnx"), "ranks", 2, strategy="tensor")
    assert plan["ranks"][0]["weights"] < 0.51 * plan["unsplit"]["weights"]
session = onnxshard.Session("ranks")
feeds = dict.fromkeys(session.state, np.ones((1, 4, 2, 32), "f")) | dict(input_ids=np.array([[1, 2, 3]]))
for ours, theirs in zip(session.run(None, feeds), onnxruntime.InferenceSession("model.onnx").run(None, feeds)):
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())
"""
ORDERS = "onnx, onnxruntime, onnxshard", "onnxshard, onnxruntime, onnx"


def call(*command, folder, path="/usr/bin:/bin"):
    """With nothing of the checkout or its environment in the variables."""
    ours = ("PYTHONPATH", "ONNXSHARD", "LD_", "CONDA", "CMAKE_PREFIX", "PKG_CONFIG")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {"PATH": path}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def do_the_job(prefix, folder):
    Case(folder, architectures.decoder().proto())
    command, python = prefix / "bin" / "onnxshard", prefix / "bin" / "python"
    call(command, "partition", "model.onnx", "-o", "ranks", "-n", "3", "--strategy", "tensor", folder=folder)
    assert "3 ranks match" in call(command, "verify", "model.onnx", "ranks", folder=folder)
    for imports in ORDERS:
        call(python, "-c", JOB.format(imports=imports, partitions=True), folder=folder)


def do_the_job_under_mpirun(prefix, folder):
    launcher, path = command_line(processes=2)[:-1], f"{prefix / 'bin'}:/usr/bin:/bin"
    assert "2 ranks match" in call(*launcher, "onnxshard", "verify", "model.onnx", "ranks", folder=folder, path=path)
    call(*launcher, "python", "-c", JOB.format(imports=ORDERS[0], partitions=False), folder=folder, path=path)


def test_wheel_in_a_clean_virtual_environment(tmp_path):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    print(wheel.name, wheel.stat().st_size)
    prefix = tmp_path / "clean env"
    call(os.environ.get("ONNXSHARD_OTHER_PYTHON", sys.executable), "-m", "venv", prefix, folder=tmp_path)
    call(prefix / "bin" / "python", "-m", "pip", "install", wheel, folder=tmp_path)
    print(call(prefix / "bin" / "python", "-m", "pip", "list", folder=tmp_path))
    (executable,) = prefix.glob("lib/*/site-packages/onnxshard_native/bin/onnxshard")
    loaded = call("ldd", executable, folder=tmp_path)
    assert "not found" not in loaded and sys.prefix not in loaded and str(ROOT) not in loaded
    assert "onnxshard/py.typed" in zipfile.ZipFile(wheel).namelist()
    native = executable.parent.parent
    packages = dict(re.findall(r"^(lib\S+): (\S+)", (native / "licenses" / "INDEX.txt").read_text(), re.MULTILINE))
    assert packages.keys() == {path.name for path in native.glob("lib/*") if "onnxshard" not in path.name}
    assert all(any((native / "licenses" / name).iterdir()) for name in packages.values())
    for name in (packages["libstdc++.so.6"], packages["libgcc_s.so.1"]):
        text = (native / "licenses" / name / "COPYING3").read_text()
        assert re.match(r"\s*GNU GENERAL PUBLIC LICENSE\s+Version 3,", text)
    do_the_job(prefix, tmp_path / "job")
    call(prefix / "bin" / "python", "-m", "pip", "install", "mpich", folder=tmp_path)
    do_the_job_under_mpirun(prefix, tmp_path / "job")


def test_install_from_git_in_a_copy_of_the_environment(tmp_path):
    prefix, conda = tmp_path / "env", os.environ["CONDA"]
    subprocess.run([conda, "env", "create", "-qy", "--prefix", prefix, "--file", ROOT / "environment.yml"], check=True)
    commit = call("git", "rev-parse", "HEAD", folder=ROOT).strip()
    call(prefix / "bin" / "python", "-m", "pip", "install", f"git+{ROOT.as_uri()}@{commit}", folder=tmp_path)
    do_the_job(prefix, tmp_path / "job")
    do_the_job_under_mpirun(prefix, tmp_path / "job")
