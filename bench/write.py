"""Writing weights to 4 ranks, beside `cp` of the same bytes."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import measure
import numpy as np
import onnx
from architectures import Weightless
from harness import ONNXSHARD, peak_memory

SIDE = 4096
PINS = {"rows": "*.weight=x,_", "columns": "*.weight=_,x"}


def make_model(folder: Path, layers: int, inline: bool) -> Path:
    """Returns the file that holds the weights."""
    net = Weightless()
    x = net.input(1, SIDE)
    for layer in range(layers):
        x = net.op("Relu", net.linear(str(layer), x, SIDE, SIDE, bias=False))
    model, block = net.returns(x, "y").proto(), net.rng.random(SIDE * SIDE, np.float32)
    if inline:
        for weight in model.graph.initializer:
            weight.CopyFrom(onnx.numpy_helper.from_array(block.reshape(SIDE, SIDE), weight.name))
    onnx.save(model, folder / "model.onnx")
    if inline:
        return folder / "model.onnx"
    with open(folder / net.DATA_FILE, "wb") as data:
        for _ in range(layers):
            data.write(block.data)
    return folder / net.DATA_FILE


def compare(folder: Path, weights: Path, rounds: int) -> None:
    out = folder / "out"
    split = [str(ONNXSHARD), "partition", f"{folder}/model.onnx", "-o", f"{out}/ranks", "-n4", "--strategy=tensor"]
    commands = {f"by {name}": [*split, "--pin", pin] for name, pin in PINS.items()}

    def timed(command: list[str]) -> float:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        subprocess.run(["sync", "--file-system", folder], check=True)
        return measure.seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    contenders = {"cp": ["cp", "--reflink=never", str(weights), str(out)], **commands}
    times = measure.interleave(rounds, {name: partial(timed, command) for name, command in contenders.items()})
    for name, command in commands.items():
        measure.judge(f"{name}, time over cp's", times[name] / times["cp"], most=1.1)
        shutil.rmtree(out / "ranks")
        measure.judge(f"{name}, peak resident memory", peak_memory(*command[1:]) / 2**20, " MiB", most=128)


def main() -> None:
    parser = measure.options(__doc__)
    parser.add_argument("--gib", type=int, default=2, help="of external weights")
    parser.add_argument("--folder", help="where to work; it needs twice that (default: the temporary folder)")
    arguments = parser.parse_args()
    print(__doc__)
    # A protobuf file ends before 2 GiB.
    for layers, inline in [(16 * arguments.gib, False), (31, True)]:
        print(f"{layers / 16:.2f} GiB, {'inline' if inline else 'external'}")
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            compare(Path(folder), make_model(Path(folder), layers, inline), arguments.rounds)


if __name__ == "__main__":
    main()
