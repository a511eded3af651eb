"""Python values as the `osh_datum` of onnxshard/runtime.h, and back."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

ABSENT, TENSOR, SEQUENCE, MAP, KEPT = range(5)
Datum = tuple[int, int, int, int, int]  # kind, type, count, and the addresses of the shape and the data
LAYOUT = struct.Struct("iiqPP")
NOTHING: Datum = (ABSENT, 0, 0, 0, 0)
RECORD = np.dtype((np.void, LAYOUT.size))  # for moving many datums without unpacking them
_PACKED_BITS = {
    code: 4 if "4" in name else 2
    for name, code in TensorProto.DataType.items()
    if name.endswith(("INT4", "E2M1", "INT2"))
}
_LEAST_TAKEN = 8192  # elements; fewer are quicker to copy
# A view of all memory, since slicing it costs far less than making a ctypes object for each address.
_MEMORY = memoryview((ctypes.c_char * (2**63 - 1)).from_address(0))

numpy_type = functools.cache(helper.tensor_dtype_to_np_dtype)
_onnx_type = functools.cache(helper.np_dtype_to_tensor_dtype)


@dataclass(frozen=True, eq=False)
class KeptState:
    """Stands for an output that stayed split in the ranks. Only the next call of its session can take it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __array__(self, *_: object, **__: object) -> NDArray[Any]:
        raise TypeError(f"'{self.name}' stayed in the ranks; ask for it by name to get its values")


def _pin(data: bytes, alive: list[object]) -> int:
    buffer = ctypes.c_buffer(data)
    alive.append(buffer)
    return ctypes.addressof(buffer)


def pack(datums: Sequence[Datum], alive: list[object]) -> int:
    """The address of an array of datums. As with `encode`, what it points to lasts as long as `alive`."""
    return _pin(b"".join([LAYOUT.pack(*datum) for datum in datums]), alive)


def unpack(address: int, count: int) -> list[Datum]:
    return list(LAYOUT.iter_unpack(_MEMORY[address : address + count * LAYOUT.size]))


def _encode_strings(array: NDArray[Any], alive: list[object]) -> int:
    strings = [each if isinstance(each, bytes) else str(each).encode() for each in array.flat]
    if any(b"\0" in each for each in strings):
        raise ValueError("a string holds a NUL")
    return _pin(struct.pack(f"{len(strings)}P", *(_pin(each, alive) for each in strings)), alive)


def _encode_tensor(array: NDArray[Any], alive: list[object]) -> Datum:
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    code = TensorProto.STRING if array.dtype.kind in "OUS" else _onnx_type(array.dtype)
    if code == TensorProto.STRING:
        data = _encode_strings(array, alive)
    elif code in _PACKED_BITS:
        data = _pin(numpy_helper.from_array(array).raw_data, alive)
    else:
        data = array.ctypes.data
        alive.append(array)
    return TENSOR, code, array.ndim, _pin(struct.pack(f"{array.ndim}q", *array.shape), alive), data


def encode(value: Any, declared: int, alive: list[object]) -> Datum:
    """`declared` is the input's element type, or 0 if it is not known to be a tensor."""
    if isinstance(value, np.ndarray):
        return _encode_tensor(value, alive)
    if value is None:
        return NOTHING
    if isinstance(value, Mapping):
        keys, values = np.array(list(value)), np.array(list(value.values()))
        halves = keys, values.astype(np.float32) if values.dtype == float else values
        return MAP, 0, 2, 0, pack([_encode_tensor(half, alive) for half in halves], alive)
    if isinstance(value, (list, tuple)) and not declared:
        return SEQUENCE, 0, len(value), 0, pack([encode(item, 0, alive) for item in value], alive)
    if hasattr(value, "numpy"):  # an OrtValue
        return _encode_tensor(value.numpy(), alive)
    return _encode_tensor(np.asarray(value, numpy_type(declared) if declared else None), alive)


class Taken:
    """The data of a tensor that Python took over. numpy keeps this alive for as long as it uses the data."""

    def __init__(self, datum: Datum, free: Callable[[int], None], handle: int) -> None:
        self._free, self._handle = free, handle
        self._dtype, self._shape = numpy_type(datum[1]), _shape(datum)
        size = math.prod(self._shape) * self._dtype.itemsize
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (datum[4], False)}

    def array(self) -> NDArray[Any]:
        return np.ndarray(self._shape, self._dtype, np.asarray(self))

    def __del__(self) -> None:
        self._free(self._handle)


def is_worth_taking(datum: Datum) -> bool:
    return datum[0] == TENSOR and datum[1] not in _PACKED_BITS and math.prod(_shape(datum)) >= _LEAST_TAKEN


def _shape(datum: Datum) -> tuple[int, ...]:
    return struct.unpack(f"{datum[2]}q", _MEMORY[datum[3] : datum[3] + 8 * datum[2]])


def decode(datum: Datum, name: str) -> Any:
    """A copy that Python owns."""
    kind, code, count, _, data = datum
    if kind == ABSENT:
        return None
    if kind in (SEQUENCE, MAP):
        items = [decode(item, name) for item in unpack(data, count)]
        return items if kind == SEQUENCE else dict(zip(items[0].tolist(), items[1].tolist()))
    shape = _shape(datum)
    dtype, size = numpy_type(code), math.prod(shape)
    if kind == KEPT:
        return KeptState(name, shape, dtype)
    if not size:
        return np.empty(shape, dtype)
    if code == TensorProto.STRING:
        addresses = struct.unpack(f"{size}P", _MEMORY[data : data + 8 * size])
        return np.array([ctypes.string_at(each).decode() for each in addresses], np.object_).reshape(shape)
    if code in _PACKED_BITS:
        packed = bytes(_MEMORY[data : data + (size * _PACKED_BITS[code] + 7) // 8])
        return numpy_helper.to_array(TensorProto(dims=shape, data_type=code, raw_data=packed))
    return np.ndarray(shape, dtype, _MEMORY[data : data + size * dtype.itemsize]).copy()
