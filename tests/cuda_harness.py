"""For tests and benchmarks that run on ONNXSHARD_TEST_PROVIDER: CUDA in the GPU targets, and by default the CPU."""

import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from pathlib import Path

import onnxruntime
import onnxshard
from harness import PROVIDER
from onnxshard_native import ONNXRUNTIME_VARIABLE, onnxruntime_library
from rank_folders import launcher

USES_CUDA = PROVIDER == "CUDA"
PLAN_OPTIONS = ("--provider", "CUDA")  # a CUDA plan also runs on the CPU
RUN_OPTIONS = ("--threads", "1", *(PLAN_OPTIONS if USES_CUDA else ()))
ALLOW_CUDA_GRAPH = {"cuda_graph": {"allowed": True}}  # manifest fields


def configure_environment():
    """Makes this process and its children use this Python's ONNX Runtime, and the CUDA libraries of NVIDIA's wheels."""
    os.environ[ONNXRUNTIME_VARIABLE] = onnxruntime_library()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    if not USES_CUDA:
        return
    search_path = [entry for entry in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if entry]
    wheel_directories = [str(path) for entry in sys.path for path in sorted(Path(entry).glob("nvidia/*/lib"))]
    if missing := [directory for directory in wheel_directories if directory not in search_path]:
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(search_path + missing)
        onnxruntime.preload_dlls()  # the loader of this process has already read LD_LIBRARY_PATH


def open_session(directory, **options):
    return onnxshard.Session(directory, provider="CUDA" if USES_CUDA else None, **({"threads": 1} | options))


def open_unpartitioned(model_path, **cuda_options):
    """Returns an ONNX Runtime session on PROVIDER. Raises if ONNX Runtime falls back to the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    name = f"{PROVIDER}ExecutionProvider"
    session = onnxruntime.InferenceSession(model_path, options, providers=[(name, cuda_options if USES_CUDA else {})])
    if session.get_providers()[0] != name:
        raise RuntimeError(f"{name} did not load")
    session.disable_fallback()
    return session


def assert_replayed(session):
    assert not USES_CUDA or session.cuda_graph_status == "replayed", session.cuda_graph_status


def get_nccl_launcher(process_count):
    """Returns an mpiexec prefix. NCCL accepts several processes on one GPU only if their host IDs differ."""
    script = 'NCCL_HOSTID=rank${PMI_RANK:-$OMPI_COMM_WORLD_RANK} NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$@"'
    return [*launcher(process_count), "sh", "-c", script, "sh"]


def send_result(connection, function, arguments):
    try:
        connection.send((function(*arguments), None))
    except Exception:
        connection.send((None, traceback.format_exc()))


def run_in_process(function, *arguments, timeout=120):
    """Returns `function(*arguments)` from a new process, which releases its device memory when it exits."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_result, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise RuntimeError(f"{function.__name__} did not finish within {timeout} s")
        result, error = receiver.recv()
    except EOFError:
        process.join(10)
        raise RuntimeError(f"the process of {function.__name__} ended with exit code {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
    if error:
        raise RuntimeError(f"{function.__name__} failed:\n{error}")
    return result


def trace_device_activity(function):
    """Returns the Chrome trace events of the kernels and copies of `function()`, recorded by PyTorch's profiler.

    Call it once before any CUDA graph is captured, since CUPTI may miss the nodes of earlier graphs.
    """
    import torch

    activity = torch.profiler.ProfilerActivity
    if USES_CUDA:
        torch.cuda.init()
    with torch.profiler.profile(activities=[activity.CUDA if USES_CUDA else activity.CPU]) as profiler:
        function()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_bytes())["traceEvents"]
    return [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy")]


def count_copied_bytes(events, direction):
    """`direction` is "HtoD" or "DtoH"."""
    return sum(event["args"]["bytes"] for event in events if event["name"].startswith(f"Memcpy {direction}"))
