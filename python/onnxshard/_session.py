"""`Session`, on libonnxshard_runtime.so."""

import contextlib
import ctypes
import functools
import json
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto
from onnxshard_native import RUNTIME, find_cuda_library_directories, onnxruntime_library

from . import _datum
from ._datum import KeptState
from ._error import Error

_KEEP_STATE = 1
_UNWRITTEN = b"\xff"  # no kind of datum
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_print_fatal_error = _Listener(lambda message: os.write(2, b"onnxshard: " + message + b"\n"))


class _Options(ctypes.Structure):
    _fields_ = (
        ("threads", ctypes.c_int32),
        ("use_mpi", ctypes.c_int32),
        ("timeout", ctypes.c_double),
        ("provider", ctypes.c_char_p),
        ("devices", ctypes.c_int32),
        ("on_fatal", _Listener),
        ("lockstep", ctypes.c_int32),
        ("custom_ops", ctypes.POINTER(ctypes.c_char_p)),
    )


@functools.cache
def _runtime() -> ctypes.CDLL:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # as the runtime does before it loads the library itself
    if engine := onnxruntime_library():
        ctypes.CDLL(engine)  # the runtime then finds it loaded
    library = ctypes.CDLL(str(RUNTIME))
    for name in "open_with_config", "run", "save", "restore", "rewind", "new_state", "get_graph_status":
        getattr(library, f"osh_session_{name}").restype = ctypes.c_char_p
    library.osh_session_get_length.restype = ctypes.c_int64
    library.osh_session_run.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int]
    library.osh_session_take_output.restype = ctypes.c_void_p
    library.osh_output_free.argtypes = [ctypes.c_void_p]
    return library


@functools.cache
def _preload_cuda_libraries() -> None:
    """Loads pip's copies, which ONNX Runtime and libonnxshard_cuda.so then find by name."""
    for name in "cudart", "cublasLt", "cublas", "curand", "cufft", "nvrtc", "cudnn", "nccl":
        for directory in find_cuda_library_directories():
            for path in directory.glob(f"lib{name}.so.*"):
                ctypes.CDLL(str(path))


def _encode_strings(strings: Sequence[str | os.PathLike[str]]) -> "ctypes.Array[ctypes.c_char_p]":
    """An array that ends in NULL."""
    return (ctypes.c_char_p * (len(strings) + 1))(*map(os.fsencode, strings))


def _check(error: bytes | None) -> None:
    if error:
        raise Error(error.decode(errors="replace"))


@dataclass(frozen=True)
class Port:
    """An input or output, described as `onnxruntime.NodeArg` does. Type and shape are None unless it is a tensor."""

    name: str
    type: str | None
    shape: list[int | str | None] | None


def _ports(entries: list[dict[str, Any]]) -> list[Port]:
    return [Port(each["name"], each["type"] and f"tensor({each['type']})", each["shape"]) for each in entries]


@dataclass(frozen=True)
class _LastCall:
    """What a state continues from."""

    outputs: NDArray[np.void] | None = None  # a datum per output, and then an absent one
    returned: dict[str, Any] = field(default_factory=dict)  # by output: the state that the caller got


class State:
    """What calls keep in the ranks for one sequence, such as its KV cache. `Session.new_state` creates one."""

    def __init__(self, session: "Session", handle: ctypes.c_void_p) -> None:
        self._session, self._handle, self._last = session, handle, _LastCall()
        # The collector may run while the session's lock is held, so the next call frees the handle.
        self._release = weakref.finalize(self, session._released_states.append, handle)

    @property
    def length(self) -> int | None:
        """The positions in the cache, or None if the last call kept none that grows by appending."""
        return self._session._get_length(self)

    def rewind(self, length: int) -> None:
        """Truncates the cache to its first `length` positions."""
        self._session.rewind(length, state=self)

    def close(self) -> None:
        """Frees its memory now, instead of after it is collected."""
        self._release()
        with contextlib.suppress(Error), self._session._acquire(None):  # a closed session has freed it
            pass

    def __enter__(self) -> "State":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Session:
    """Runs a rank folder on whole inputs, as `onnxruntime.InferenceSession` runs the original.

    The ranks are threads, or under mpirun the job's processes, each of which makes the same calls. `threads` is per
    rank, and `timeout` is the seconds that a rank waits for another. With `keep_state`, `run(None, ...)` leaves state
    such as a KV cache split in the ranks. `custom_ops` are ONNX Runtime custom-operator libraries that the model uses,
    and `provider_libraries` are plugin execution providers. With CUDA, repeated calls are replayed as a `cuda_graph`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep_state: bool = False,
        threads: int = 0,
        timeout: float = 0,
        provider: str | None = None,
        devices: int = 0,
        use_mpi: bool | None = None,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
        provider_libraries: Sequence[str | os.PathLike[str]] = (),
        cuda_graph: bool = True,
    ) -> None:
        self._library = library = _runtime()
        self._handle, self._lock, self._process = ctypes.c_void_p(), threading.Lock(), os.getpid()
        self._use_mpi = bool(library.osh_session_mpi_launched()) if use_mpi is None else use_mpi
        if provider and provider.lower().startswith("cuda"):
            _preload_cuda_libraries()
        listener = _print_fatal_error if self._use_mpi else _Listener()
        name = provider.encode() if provider else None
        options = _Options(threads, self._use_mpi, timeout, name, devices, listener, True, _encode_strings(custom_ops))
        config = [word for path in provider_libraries for word in ("provider_library", path)]
        error = library.osh_session_open_with_config(
            os.fsencode(folder),
            ctypes.byref(options),
            _encode_strings([*config, "cuda_graph", str(int(cuda_graph))]),
            ctypes.byref(self._handle),
        )
        self._close = weakref.finalize(self, _close, self._handle, self._lock, self._process)
        if error:
            self._close()
        _check(error)
        self.leads = bool(library.osh_session_leads(self._handle))
        """Whether this process holds rank 0, and so is the one to print and to write files."""

        manifest = json.loads(Path(folder, "manifest.json").read_bytes())
        self._inputs, self._outputs = _ports(manifest["inputs"]), _ports(manifest["outputs"])
        self._input_types = {
            each["name"]: TensorProto.DataType.Value((each["type"] or "undefined").upper())
            for each in manifest["inputs"]
        }
        self._output_index = {port.name: index for index, port in enumerate(self._outputs)}
        self.state: dict[str, str] = {pair["input"]: pair["output"] for pair in manifest.get("state", [])}
        """For each state input, the output that feeds it in the next call."""
        self._keep_state = keep_state
        self._input_index = {port.name: index for index, port in enumerate(self._inputs)}
        # By input: the index of the result that feeds it, or of the last one, which stays absent.
        self._source_indices = np.array(
            [self._output_index[self.state[port.name]] if port.name in self.state else -1 for port in self._inputs],
            np.intp,
        )
        self._state_outputs = set(self.state.values())
        self._results = ctypes.c_buffer((len(self._outputs) + 1) * _datum.LAYOUT.size)
        self._result_records = np.frombuffer(self._results, _datum.RECORD)
        self._last = _LastCall()  # of the default state
        self._released_states: list[ctypes.c_void_p] = []

    def get_inputs(self) -> list[Port]:
        return list(self._inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._outputs)

    def new_state(self) -> State:
        """An empty state, for another sequence on the same weights."""
        handle = ctypes.c_void_p()
        with self._acquire(None):
            _check(self._library.osh_session_new_state(self._handle, ctypes.byref(handle)))
        return State(self, handle)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any] | None, *, state: State | None = None
    ) -> list[Any]:
        """The named outputs, or all of them.

        A state input that is left out continues from the last call on `state`, and state that is not asked for stays in
        the ranks. If the call raises, even KeyboardInterrupt, the state is as it was. Under mpirun every process gets
        the outputs, and those that do not lead may give None as `input_feed`.
        """
        if unknown := [name for name in output_names or () if name not in self._output_index]:
            raise ValueError(f"there is no output '{unknown[0]}'; the outputs are {list(self._output_index)}")
        names = output_names or list(self._output_index)
        keep = self._state_outputs.isdisjoint(names) if output_names else self._keep_state
        with self._acquire(state) as owner:
            before = owner._last
            alive: list[object] = []
            try:
                inputs = None if input_feed is None else self._encode(input_feed, before, alive)
            except BaseException:
                # The other processes are in this call, and must not take the next for it. Rank 0's result stands.
                if self._use_mpi and not self._library.osh_session_run(self._handle, None, self._results, 0):
                    owner._last = _LastCall(self._result_records.copy())
                raise
            self._results[0] = _UNWRITTEN
            try:
                _check(self._library.osh_session_run(self._handle, inputs, self._results, _KEEP_STATE if keep else 0))
                datums = self._result_records.copy()
                outputs = {name: self._decode(name, datums) for name in dict.fromkeys(names)}
                owner._last = _LastCall(datums, {name: outputs[name] for name in self._state_outputs & outputs.keys()})
                return [outputs[name] for name in names]
            except BaseException:  # Python raises KeyboardInterrupt only once the ranks have finished
                if self._results[0] != _UNWRITTEN:
                    self._library.osh_session_undo(self._handle)
                owner._last = before
                raise

    def _decode(self, name: str, datums: NDArray[np.void]) -> Any:
        index = self._output_index[name]
        datum: _datum.Datum = _datum.LAYOUT.unpack(datums[index].tobytes())
        if _datum.is_worth_taking(datum) and (taken := self._library.osh_session_take_output(self._handle, index)):
            datums[index] = datums[-1]  # its data may now be freed at any time
            return _datum.Taken(datum, self._library.osh_output_free, taken).array()
        return _datum.decode(datum, name)

    @property
    def cuda_graph_status(self) -> str:
        """Is "replayed" if the last call was a CUDA graph, else "not used: " and the reason."""
        with self._acquire(None):
            return self._library.osh_session_get_graph_status(self._handle).decode(errors="replace")

    @property
    def length(self) -> int | None:
        """`State.length` of the default state."""
        return self._get_length(None)

    def _get_length(self, state: State | None) -> int | None:
        with self._acquire(state):
            length = self._library.osh_session_get_length(self._handle)
        return length if length >= 0 else None

    def rewind(self, length: int, *, state: State | None = None) -> None:
        """Truncates the cache that the last call kept to its first `length` positions."""
        if not -(2**63) <= operator.index(length) < 2**63:
            raise ValueError(f"length {length} does not fit in 64 bits")
        self._replace_state(state, self._library.osh_session_rewind, ctypes.c_int64(length))

    def save(self, path: str | os.PathLike[str], *, state: State | None = None) -> None:
        """Writes the state that the last call kept, such as trained weights, as a checkpoint."""
        with self._acquire(state):
            _check(self._library.osh_session_save(self._handle, os.fsencode(path)))

    def restore(self, path: str | os.PathLike[str], *, state: State | None = None) -> None:
        """Goes on from a checkpoint of any partition of the model."""
        self._replace_state(state, self._library.osh_session_restore, os.fsencode(path))

    def _replace_state(self, state: State | None, function: Callable[..., bytes | None], argument: object) -> None:
        with self._acquire(state) as owner:
            before, owner._last = owner._last, _LastCall()
            if error := function(self._handle, argument):
                owner._last = before
            _check(error)

    @contextlib.contextmanager
    def _acquire(self, state: State | None) -> Iterator["State | Session"]:
        """Takes the lock, and selects `state`. Yields the object whose `_last` belongs to that state."""
        if os.getpid() != self._process:
            raise Error("a session cannot be used after a fork")
        if state is not None and state._session is not self:
            raise ValueError("the state belongs to another session")
        with self._lock:
            if not self._close.alive:
                raise Error("the session is closed")
            if state is not None and not state._release.alive:
                raise Error("the state is closed")
            while self._released_states:
                self._library.osh_session_free_state(self._released_states.pop())
            self._library.osh_session_select_state(self._handle, state and state._handle)
            yield state or self

    def _encode(self, feeds: Mapping[str, Any], last: _LastCall, alive: list[object]) -> int:
        if unknown := [name for name in feeds if name not in self._input_types]:
            raise ValueError(f"there is no input '{min(unknown)}'; the inputs are {list(self._input_types)}")
        values = dict(feeds)
        for name, value in feeds.items():
            source = self.state.get(name)
            if isinstance(value, KeptState) and (source is None or last.returned.get(source) is not value):
                raise ValueError(f"input '{name}' is not the state that the last call kept for it")
            if value is None or isinstance(value, KeptState):
                del values[name]
        for name, source in self.state.items() if last.returned else ():
            if isinstance(returned := last.returned.get(source), np.ndarray):
                values.setdefault(name, returned)
        if last.outputs is None:
            datums = np.zeros(len(self._inputs), _datum.RECORD)
        else:
            datums = last.outputs[self._source_indices]
        for name, value in values.items():
            datum = _datum.encode(value, self._input_types[name], alive)
            datums[self._input_index[name]] = _datum.LAYOUT.pack(*datum)
        alive.append(datums)
        return datums.ctypes.data

    def close(self) -> None:
        """Frees the ranks now, instead of when the session is collected."""
        self._close()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close(handle: ctypes.c_void_p, lock: threading.Lock, process: int) -> None:
    if os.getpid() == process:  # a forked child has none of the threads that closing waits for
        with lock:
            _runtime().osh_session_close(handle)
