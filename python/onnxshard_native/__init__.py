"""The executable and the libraries: in this package once it is installed, and in a checkout in the build folder.

It stands apart from `onnxshard` so that the command starts without importing numpy and onnx.
"""

import importlib.util
import os
import signal
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_PREFIX = (
    _PACKAGE if (_PACKAGE / "bin").is_dir() else _PACKAGE.parent.parent / os.environ.get("ONNXSHARD_BUILD", "build")
)
EXECUTABLE = _PREFIX / "bin" / "onnxshard"
RUNTIME = _PREFIX / "lib" / "libonnxshard_runtime.so"
OPS = _PREFIX / "lib" / "libonnxshard_ops.so"
ONNXRUNTIME_VARIABLE = "ONNXSHARD_ONNXRUNTIME"


def onnxruntime_library() -> str:
    """ONNX Runtime's C library: by default the one inside the Python package, which suits this process's libstdc++."""
    package = importlib.util.find_spec("onnxruntime")
    inside = Path(package.origin).parent.glob("capi/libonnxruntime.so.*") if package and package.origin else ()
    return os.environ.get(ONNXRUNTIME_VARIABLE) or str(max(inside, default=""))


def find_cuda_library_directories() -> list[Path]:
    """Where pip installed the NVIDIA libraries that onnxruntime-gpu needs, which the dynamic loader does not search."""
    package = importlib.util.find_spec("nvidia")
    roots = package.submodule_search_locations if package else None
    return sorted(directory for root in roots or () for directory in Path(root).glob("*/lib"))


def main() -> None:
    if directories := find_cuda_library_directories():
        search_path = [os.environ.get("LD_LIBRARY_PATH", ""), *map(str, directories)]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))
    os.environ[ONNXRUNTIME_VARIABLE] = onnxruntime_library()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the executable would inherit that
    os.execv(EXECUTABLE, ["onnxshard", *sys.argv[1:]])
