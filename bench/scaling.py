"""Planning large models and large meshes. The graphs are shaped like Llama's, and have no weights."""

import json
import tempfile
from functools import partial
from pathlib import Path

import measure
import onnx
from architectures import Weightless, decoder
from harness import onnxshard

LLAMA_70B, LLAMA_8B, SMALL = (64, 8, 128, 28672, 128256), (32, 8, 128, 14336, 128256), (8, 4, 32, 704, 1000)
# Megatron's layout of the 8B shape at 128 tokens, with the logits left split: 65 results of [128, 4096].
MEGATRON_BYTES = 65 * 128 * 4096 * 4


def save(folder: Path, layers: int, shape: tuple[int, int, int, int, int]) -> Path:
    path = folder / f"{layers}-{shape[0]}.onnx"
    onnx.save(decoder(layers, *shape, net=Weightless()).proto(), path)
    return path


def time_plans(rounds: int, requests: dict[str, list[object]]) -> list[float]:
    calls = {name: partial(measure.seconds, partial(onnxshard, "plan", *words)) for name, words in requests.items()}
    return list(measure.interleave(rounds, calls).values())


def main() -> None:
    rounds = measure.options(__doc__, rounds=3).parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("The 70B shape on 64 ranks, with 24 GiB for every 80 layers and 2 GiB at least")
        depths = (8, 32, 80, 320)
        limits = {n: ["--memory-limit", f"{max(2, 0.3 * n)}GiB"] for n in depths}
        times = time_plans(rounds, {f"{n} layers": [save(folder, n, LLAMA_70B), "-n", 64, *limits[n]] for n in depths})
        measure.judge("80 layers", times[2], " s", most=2)
        measure.judge("time per layer at 320 over that at 8", times[3] / 320 / (times[0] / 8), most=2)

        print("The same at 80 layers, with inputs so large that the fastest plan overruns the limit")
        request = [save(folder, 80, LLAMA_70B), "-n", 64, *limits[80], "--dim=batch=8", "--dim=seq=4096"]
        measure.judge("8 sequences of 4,096", time_plans(rounds, {"8 sequences": request})[0], " s", most=2)

        print("Ten times the nodes, on 4 ranks")
        small, large = time_plans(rounds, {f"{108 * n} nodes": [save(folder, n, SMALL), "-n", 4] for n in (100, 1000)})
        measure.judge("time per node, large over small", large / small / 10, most=2)

        print("Eight times the ranks, for the 8B shape")
        model = save(folder, 32, LLAMA_8B)
        small, large = time_plans(rounds, {f"{n} ranks": [model, "-n", n] for n in (128, 1024)})
        measure.judge("time per rank, large over small", large / small / 8, most=1)

        print("What the 8B shape moves on 8 ranks under `tensor`, with the logits left split")
        request = ["-n", 8, "--strategy", "tensor", "--dim", "seq=128", "--split-io", "--json"]
        plan = json.loads(onnxshard("plan", model, *request).stdout)
        moved = sum(each["bytes"] for each in plan["collectives"])
        print(f"  {len(plan['collectives'])} collectives, {moved / 1e6:.1f} MB of results")
        measure.judge("over Megatron's layout", moved / MEGATRON_BYTES, most=1)


if __name__ == "__main__":
    main()
