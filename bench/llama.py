"""Writes a Llama-shaped decoder with random weights, in the fused form that onnxruntime-genai's model builder emits."""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from fused_decoder import MICROSOFT, add_rotary_tables, add_sequence_lengths
from harness import Model, element_type
from numpy.typing import NDArray
from onnx import TensorProto, helper

BLOCK_SIZE = 32  # of 4-bit quantization
MAX_LENGTH = 8192
PERIOD = 100003  # a weight repeats this many random values; it is prime, so the rows differ


class Config(NamedTuple):
    layer_count: int
    hidden_size: int
    head_count: int
    kv_head_count: int
    mlp_size: int
    vocabulary_size: int


CONFIGS = {
    "tiny": Config(2, 512, 8, 8, 1024, 1024),
    "1b": Config(16, 2048, 32, 8, 8192, 128256),
    "8b": Config(32, 4096, 32, 8, 14336, 128256),
}


def write_repeated(path: Path, values: NDArray[Any], byte_count: int) -> None:
    chunk = memoryview(values.tobytes() * 16)
    with path.open("wb") as file:
        for offset in range(0, byte_count, len(chunk)):
            file.write(chunk[: byte_count - offset])


class LlamaBuilder(Model):
    """Gives each matrix a data file of its own, since writes to one file do not run in parallel."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        self.is_quantized = precision == "int4"
        self.dtype = np.float16 if precision == "fp16" else np.float32
        self.data_files: list[tuple[str, NDArray[Any], int]] = []  # name, repeated values, size in bytes

    def draw_normal(self, scale: float, mean: float = 0, count: int = PERIOD) -> NDArray[Any]:
        return (mean + scale * self.rng.standard_normal(count)).astype(self.dtype)

    def add_matrix(self, name: str, shape: tuple[int, ...], values: NDArray[Any]) -> str:
        byte_count = math.prod(shape) * values.itemsize
        tensor = TensorProto(name=name, dims=shape, data_type=element_type(values.dtype), data_location="EXTERNAL")
        for key, value in {"location": f"{name}.data", "offset": 0, "length": byte_count}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.weights.append(tensor)
        self.data_files.append((f"{name}.data", values, byte_count))
        return name

    def add_gain(self, name: str, size: int) -> str:
        return self.constant(self.draw_normal(0.1, 1, size), f"{name}.weight")

    def add_linear(self, name: str, x: str, input_size: int, output_size: int) -> str:
        scale = input_size**-0.5
        if not self.is_quantized:
            weight = self.add_matrix(f"{name}.weight", (input_size, output_size), self.draw_normal(scale))
            return self.op("MatMul", x, weight, outputs=[name])
        shape = output_size, input_size // BLOCK_SIZE
        low, high = self.rng.integers(1, 16, (2, PERIOD), np.uint8)
        weight = self.add_matrix(f"{name}.weight", (*shape, BLOCK_SIZE // 2), low | high << 4)
        scales = self.add_matrix(f"{name}.scales", shape, self.draw_normal(0.02 * scale, 0.23 * scale))
        attributes = {"K": input_size, "N": output_size, "bits": 4, "block_size": BLOCK_SIZE, "accuracy_level": 4}
        return self.op("MatMulNBits", x, weight, scales, outputs=[name], domain=MICROSOFT, **attributes)

    def add_skip_norm(self, name: str, x: str, residual: str, size: int) -> tuple[str, str]:
        operands, outputs = (x, residual, self.add_gain(name, size)), [name, "", "", f"{name}.sum"]
        self.op("SkipSimplifiedLayerNormalization", *operands, outputs=outputs, domain=MICROSOFT, epsilon=1e-5)
        return name, f"{name}.sum"

    def declare_output(self, name: str, *shape: int | str) -> str:
        self.outputs.append(helper.make_tensor_value_info(name, element_type(self.dtype), shape))
        return name

    def add_decoder(self, config: Config) -> None:
        layer_count, hidden_size, head_count, kv_head_count, mlp_size, vocabulary_size = config
        head_size = hidden_size // head_count
        token_ids = self.input("batch", "seq", dtype=np.int64, name="input_ids")
        lengths = add_sequence_lengths(self, self.input("batch", "total", dtype=np.int64, name="attention_mask"))
        tables = add_rotary_tables(self, MAX_LENGTH, head_size, self.dtype)
        self.declare_output("logits", "batch", "seq", vocabulary_size)
        embedding = self.add_matrix("embed.weight", (vocabulary_size, hidden_size), self.draw_normal(1))
        residual = self.op("Gather", embedding, token_ids)
        gain = self.add_gain("norm", hidden_size)
        x = self.op("SimplifiedLayerNormalization", residual, gain, epsilon=1e-5, axis=-1, stash_type=1)
        for layer in range(layer_count):
            past, present = [], []
            for name in (f"{layer}.key", f"{layer}.value"):
                shape = "batch", kv_head_count, "past", head_size
                past.append(self.input(*shape, dtype=self.dtype, name=f"past_key_values.{name}"))
                present.append(self.declare_output(f"present.{name}", "batch", kv_head_count, "total", head_size))
            qkv = self.add_linear(f"{layer}.qkv", x, hidden_size, (head_count + 2 * kv_head_count) * head_size)
            x, _, _ = self.op(
                "GroupQueryAttention",
                *(qkv, None, None, *past, *lengths, *tables),
                outputs=[f"{layer}.attention", *present],
                domain=MICROSOFT,
                num_heads=head_count,
                kv_num_heads=kv_head_count,
                do_rotary=1,
            )
            x = self.add_linear(f"{layer}.out", x, hidden_size, hidden_size)
            x, residual = self.add_skip_norm(f"{layer}.attention_norm", x, residual, hidden_size)
            gate, up = (self.add_linear(f"{layer}.{name}", x, hidden_size, mlp_size) for name in ("gate", "up"))
            x = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
            x = self.add_linear(f"{layer}.down", x, mlp_size, hidden_size)
            x, residual = self.add_skip_norm(f"{layer}.mlp_norm", x, residual, hidden_size)
        self.add_linear("logits", x, hidden_size, vocabulary_size)


def write_llama(size: str, precision: str, directory: Path) -> Path:
    """Writes the model of `CONFIGS[size]` in `precision` (fp32, fp16 or int4), and returns its path."""
    directory.mkdir(parents=True, exist_ok=True)
    builder = LlamaBuilder(precision)
    builder.add_decoder(CONFIGS[size])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda entry: write_repeated(directory / entry[0], *entry[1:]), builder.data_files))
    onnx.save(builder.proto(), directory / "model.onnx")
    return directory / "model.onnx"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=CONFIGS)
    parser.add_argument("precision", choices=["fp32", "fp16", "int4"])
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    write_llama(arguments.size, arguments.precision, arguments.output_directory)


if __name__ == "__main__":
    main()
