"""Builds small models, partitions them, and compares the ranks with ONNX Runtime on the original."""

import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from foreign_collectives import STAND_INS, use_stand_ins
from onnx import helper, numpy_helper

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("ONNXSHARD_BUILD", ROOT / "build")).resolve()
ONNXSHARD = BUILD / "bin" / "onnxshard"
SANITIZED = "san.so" in subprocess.run(["ldd", ONNXSHARD], capture_output=True, text=True).stdout
PROVIDER = os.environ.get("ONNXSHARD_TEST_PROVIDER", "CPU")  # that `Case.check` plans for and runs on
PROVIDER_OPTIONS = () if PROVIDER == "CPU" else ("--provider", PROVIDER)

# A child's peak memory starts at its parent's, so a small interpreter stands between.
PEAK_MEMORY = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def onnxshard(*arguments, status=0):
    done = subprocess.run([ONNXSHARD, *map(str, arguments)], capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == status, f"{' '.join(map(str, arguments))}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done


def peak_memory(*arguments):
    """The peak resident size of an onnxshard command, in bytes."""
    return 1024 * int(
        subprocess.check_output([sys.executable, "-S", "-c", PEAK_MEMORY, ONNXSHARD, *map(str, arguments)])
    )


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def pairs(ops, *factors):
    """Each operator of a list such as "Add Mul" with each factor, as `Case.check_every_strategy` returns them."""
    return {(op, factor) for op in ops.split() for factor in factors}


class Model:
    """A model under construction. An operand is a name, None if omitted, or anything that numpy takes."""

    def __init__(self, opset=21, seed=0, outer=None):
        self.opset = opset
        self.rng = outer.rng if outer else np.random.default_rng(seed)
        self.counter = outer.counter if outer else itertools.count()
        self.inputs, self.outputs, self.nodes, self.weights = [], [], [], []
        self.makers = {}

    def body(self):
        return Model(self.opset, outer=self)

    def fresh(self, stem):
        return f"{stem}{next(self.counter)}"

    def input(self, *shape, dtype=np.float32, name=None, values=None):
        """`values` is a range of integers (low, high), or a function of the generator and the shape."""
        name = name or self.fresh("x")
        self.inputs.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        self.makers[name] = (shape, dtype, values)
        return name

    def random(self, shape, dtype=np.float32, values=None):
        if callable(values):
            return np.asarray(values(self.rng, shape)).astype(dtype)
        if values or np.dtype(dtype).kind in "iub":
            return self.rng.integers(*(values or (0, 2 if dtype is bool else 7)), shape).astype(dtype)
        return self.rng.standard_normal(shape).astype(dtype)

    def constant(self, array, name=None):
        array = np.asarray(array, np.float32 if isinstance(array, float) else None)
        self.weights.append(numpy_helper.from_array(array, name or self.fresh("w")))
        return self.weights[-1].name

    def weight(self, *shape, dtype=np.float32, name=None, values=None):
        return self.constant(self.random(shape, dtype, values), name)

    def op(self, op_type, *operands, outputs=1, domain="", **attributes):
        """`outputs` is a count or a list of names. Returns one name, or a list of several."""
        inputs = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in operands]
        names = [self.fresh(op_type.lower()) for _ in range(outputs)] if isinstance(outputs, int) else outputs
        attributes = {key: value.graph() if isinstance(value, Model) else value for key, value in attributes.items()}
        self.nodes.append(helper.make_node(op_type, inputs, names, self.fresh(op_type), domain=domain, **attributes))
        return names[0] if len(names) == 1 else names

    def output(self, *names, dtype=None):
        """Without `dtype`, the type is left to inference."""
        for name in names:
            if isinstance(name, list):
                self.output(*name, dtype=dtype)
            elif name:
                typed = dtype and helper.make_tensor_value_info(name, element_type(dtype), None)
                self.outputs.append(typed or helper.make_empty_tensor_value_info(name))
        return self

    def graph(self):
        return helper.make_graph(self.nodes, self.fresh("graph"), self.inputs, self.outputs, self.weights)

    def proto(self):
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(domain, 1) for domain in sorted({n.domain for n in self.nodes} - {""})]
        return helper.make_model(self.graph(), opset_imports=opsets, ir_version=11)

    def feeds(self, sizes):
        return {
            name: self.random([sizes.get(dim, dim) for dim in shape], dtype, values)
            for name, (shape, dtype, values) in self.makers.items()
        }


class Case:
    """A model on disk, with one set of inputs for each dictionary of dimension sizes. A path is used where it is."""

    def __init__(self, folder, model, *sizes, feeds=()):
        self.folder, self.path, self.ranks = folder, folder / "model.onnx", folder / "ranks"
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(model, Path):
            self.path = model
        else:
            onnx.save(model.proto() if isinstance(model, Model) else model, self.path)
        if isinstance(model, Model):
            feeds = feeds or [model.feeds(each) for each in sizes or [{}]]
        self.input_sets = []
        for index, feed in enumerate(feeds):
            self.input_sets.append(folder / f"inputs{index}")
            self.input_sets[-1].mkdir(exist_ok=True)
            for position, (name, array) in enumerate(feed.items()):
                onnx.save_tensor(numpy_helper.from_array(array, name), self.input_sets[-1] / f"input_{position}.pb")

    @property
    def input_options(self):
        return [word for each in self.input_sets for word in ("-i", each)]

    def plan(self, *options):
        return Plan(json.loads(onnxshard("plan", self.path, "--json", "--check-ir", *options).stdout))

    def check(self, *options):
        """Partitions and verifies, and returns the plan."""
        done = onnxshard("partition", self.path, "-o", self.ranks, "--json", "--check-ir", *PROVIDER_OPTIONS, *options)
        if STAND_INS.keys() & set(options):
            self.foreign_collectives = use_stand_ins(self.ranks)
        try:
            onnxshard("verify", self.path, self.ranks, *self.input_options, *PROVIDER_OPTIONS)
        except AssertionError as failure:
            raise AssertionError(f"partitioned with {' '.join(map(str, options))}: {failure}") from None
        return Plan(json.loads(done.stdout))

    def check_every_strategy(self, *options):
        """Runs every strategy of every node along the first axis. Returns the (operator, factor) pairs that split."""
        options = (*options, "--strategy", "random", "--seed")
        first = self.check(*options, 0)
        plans = [first] + [self.check(*options, seed) for seed in range(1, first["mesh"][0]["most_strategies"])]
        return {(node["op"], node["by"]) for plan in plans for node in plan["mesh"][0]["split"]}

    def check_axes_compose(self, *meshes):
        """Runs a random plan on each mesh, which must split something along every axis."""
        for seed, mesh in enumerate(meshes):
            plan = self.check("--mesh", mesh, "--strategy", "random", "--seed", seed)
            assert all(axis["split"] for axis in plan["mesh"])


class Plan(dict):
    """What `plan --json` prints."""

    @property
    def collectives(self):
        return Counter(each["op"] for each in self["collectives"])

    @property
    def split_ops(self):
        return Counter(node["op"] for axis in self["mesh"] for node in axis["split"])

    def largest_share(self, figure):
        """The most that any rank has of "weights", "work", "state" or "peak_activations", over the original's."""
        return max(rank[figure] for rank in self["ranks"]) / self["unsplit"][figure]

    def layout(self, name):
        return [step["layout"] for step in self["layouts"].get(name, [])]
