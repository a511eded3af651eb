"""A decode step on 2 ranks of one thread, against ONNX Runtime on 2 threads with a preallocated cache."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import deployed
import measure
import onnxshard
from decoders import (
    WARMUP_STEP_COUNT,
    Decoder,
    PartitionedDecoder,
    PreallocatedDecoder,
    compute_relative_error,
    draw_tokens,
    time_steps,
)
from llama import write_llama

STEP_COUNT = 24
MAX_ERROR = 0.1  # 4-bit products round their activations to 8 bits, which amplifies a change in summation order
BASELINE, PARTITIONED = "ONNX Runtime, threads=2", "onnxshard, 2 ranks"
# Each takes a temporary directory, and returns the path of a model.
MODELS: dict[str, Callable[[Path], Path]] = {
    "smollm2_genai": lambda _: deployed.smollm2_genai(),
    "smollm2_genai_4bit": lambda _: deployed.smollm2_genai_4bit(),
    "llama_1b_4bit": partial(write_llama, "1b", "int4"),
}


def time_round(decoder: Decoder, context_length: int) -> float:
    time.sleep(0.2)  # until the other engine's idle threads stop spinning
    return time_steps(decoder, context_length, STEP_COUNT)


def compare_steps(model_path: Path, rank_directory: Path, context_length: int, round_count: int) -> None:
    print(f" a step after {context_length} tokens")
    capacity = context_length + WARMUP_STEP_COUNT + STEP_COUNT
    with onnxshard.Session(rank_directory, threads=1) as session:
        decoders: dict[str, Decoder] = {
            BASELINE: PreallocatedDecoder(measure.onnxruntime_session(model_path, 2), capacity),
            PARTITIONED: PartitionedDecoder(session),
        }
        for decoder in decoders.values():
            decoder(draw_tokens(context_length), 0)
        expected, actual = (decoder(draw_tokens(1), context_length) for decoder in decoders.values())
        error = compute_relative_error(actual, expected)
        print(f"  error of the logits: {error:.1e}")
        if not error <= MAX_ERROR:
            raise RuntimeError(f"the relative error of the logits, {error}, exceeds {MAX_ERROR}")
        times = measure.interleave(
            round_count, {name: partial(time_round, decoder, context_length) for name, decoder in decoders.items()}
        )
    measure.judge("speed relative to ONNX Runtime", times[BASELINE] / times[PARTITIONED], least=1.0)


def main() -> None:
    parser = measure.options(__doc__, rounds=11)
    parser.add_argument("--models", nargs="+", default=list(MODELS), help=f"{', '.join(MODELS)}, or a model's path")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048], help="numbers of cached tokens")
    parser.add_argument("--strategy", default="auto")
    arguments = parser.parse_args()
    for name in arguments.models:
        print(name)
        with tempfile.TemporaryDirectory() as directory:
            model_path = MODELS[name](Path(directory)) if name in MODELS else Path(name)
            rank_directory = Path(directory, "ranks")
            onnxshard.partition(model_path, rank_directory, 2, strategy=arguments.strategy)
            for context_length in arguments.contexts:
                compare_steps(model_path, rank_directory, context_length, arguments.rounds)


if __name__ == "__main__":
    main()
