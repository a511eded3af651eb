"""Generates rank graphs that chain random collectives, and the results that numpy gives for them."""

import ml_dtypes
import numpy as np
from harness import element_type
from rank_folders import Graph, declare, on, port, write_folder

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64, bool]


def reduce_tensors(op, tensors):
    """Reduces in member order. Half precision accumulates in float32."""
    dtype = tensors[0].dtype
    terms = [x.astype(np.float32) if dtype.itemsize == 2 and dtype in FLOATS else x for x in tensors]
    total = terms[0]
    for term in terms[1:]:
        total = {"sum": np.add, "max": np.maximum, "min": np.minimum}[op](total, term)
    return np.asarray(total).astype(dtype)


def slice_axis(array, axis, begin, end):
    return array.take(np.arange(begin, end), axis)


class CollectiveCases:
    """One graph per rank, in which every member's result of every collective is a graph output.

    `value_seed` changes the operands' elements, but no shape, range or group. With `use_inputs` the operands are graph
    inputs, listed in `feeds`, instead of constants. With `exact_sums` floats are multiples of 2**-10, so that their
    float32 sums are the same in any order.
    """

    def __init__(self, rank_count, value_seed=0, use_inputs=False, exact_sums=False):
        self.rank_count, self.use_inputs, self.exact_sums = rank_count, use_inputs, exact_sums
        self.shape_rng = np.random.default_rng(rank_count)
        self.value_rng = np.random.default_rng([rank_count, value_seed, 1])
        self.graphs, self.collective_count = [Graph() for _ in range(rank_count)], 0
        self.input_ports, self.feeds, self.output_ports, self.expected = [], {}, [], []

    def draw_tensor(self, shape, dtype):
        if dtype in INTEGERS:
            return self.value_rng.integers(0, 2 if dtype is bool else 256, shape).astype(dtype)
        values = self.value_rng.normal(size=shape)
        if self.exact_sums:
            values = np.round(values * 1024) / 1024
        return np.where(self.value_rng.random(shape) < 0.02, np.nan, values).astype(dtype)

    def draw_uneven_tensors(self, shape, axis, dtype, count):
        """Returns `count` tensors with 0 to 3 positions along `axis`."""
        sizes = self.shape_rng.integers(4, size=count)
        return [self.draw_tensor([*shape[:axis], size, *shape[axis + 1 :]], dtype) for size in sizes]

    def draw_ranges(self, size, count):
        return [np.sort(self.shape_rng.integers(0, size + 1, 2)) for _ in range(count)]

    def add_input(self, rank, array):
        name = f"x{len(self.feeds)}"
        self.graphs[rank].inputs.append(declare(name, array.dtype, array.shape))
        self.input_ports.append(port(name, array.dtype.type, list(array.shape), [on(rank)]))
        self.feeds[name] = array
        return name

    def add_member(self, kind, rank, group, operands, expected, **attributes):
        name = f"y{len(self.output_ports)}"
        if self.use_inputs and operands:
            operands = [self.add_input(rank, operands[0]), *operands[1:]]
        self.graphs[rank].collective(kind, *operands, id=self.collective_count, group=group, out=name, **attributes)
        if expected is not None:
            self.graphs[rank].outputs.append(declare(name, expected.dtype))
            self.output_ports.append(port(name, None, layout=[on(rank)]))
            label = f"{kind} {self.collective_count} {attributes} of {expected.dtype} on rank {rank} of {group}"
            self.expected.append((label, expected))

    def add_collective(self, kind, group, operands, expected, **attributes):
        """`expected` and each entry of `operands` have one element per member of `group`."""
        for member, rank in enumerate(group):
            self.add_member(kind, rank, group, [column[member] for column in operands], expected[member], **attributes)
        self.collective_count += 1

    def add_reductions(self, group, shape, axis, dtype, ops=("sum", "max", "min")):
        for op in ops:
            xs, ranges = [self.draw_tensor(shape, dtype) for _ in group], self.draw_ranges(shape[axis], len(group))
            total = reduce_tensors(op, xs)
            self.add_collective("AllReduce", group, [xs], [total] * len(group), op=op)
            shards = [slice_axis(total, axis, *bounds) for bounds in ranges]
            self.add_collective("ReduceScatter", group, [xs, ranges], shards, op=op, axis=axis)

    def add_transfers(self, group, shape, axis, dtype):
        xs = self.draw_uneven_tensors(shape, axis, dtype, len(group))
        gathered = np.concatenate(xs, axis)
        self.add_collective("AllGather", group, [xs], [gathered] * len(group), axis=axis - len(shape))
        split_axis = (axis + self.shape_rng.integers(1, len(shape))) % len(shape)
        ranges = self.draw_ranges(shape[split_axis], len(group))
        shards = [slice_axis(gathered, split_axis, *bounds) for bounds in ranges]
        self.add_collective("AllToAll", group, [xs, ranges], shards, split_axis=split_axis, concat_axis=axis)
        if len(group) > 1:
            sender, receiver = self.shape_rng.permutation(len(group))[:2]
            self.add_member("Send", group[sender], group, [xs[0]], None, peer=receiver)
            self.add_member("Recv", group[receiver], group, [], xs[0], peer=sender, dtype=element_type(dtype))
            self.collective_count += 1

    def add_halo_exchange(self, group, shape, axis, dtype, accumulate):
        xs = self.draw_uneven_tensors(shape, axis, dtype, len(group))
        bounds = np.cumsum([0] + [x.shape[axis] for x in xs])
        starts = self.shape_rng.integers(-1, 4, len(group)) if accumulate else bounds
        ranges, results = [], []
        for member, (begin, end) in enumerate(np.array(self.draw_ranges(bounds[-1] + 4, len(group))) - 2):
            needed = self.draw_ranges(bounds[-1], 1)[0]
            result = np.zeros([end - begin, *np.delete(shape, axis)], dtype)
            for position in range(max(begin, needed[0]), min(end, needed[1])):
                terms = [x.take(position - s, axis) for x, s in zip(xs, starts) if 0 <= position - s < x.shape[axis]]
                result[position - begin] = reduce_tensors("sum", terms) if terms else 0
            ranges.append(np.array([starts[member], begin, end, *needed]))
            results.append(np.moveaxis(result, 0, axis))
        self.add_collective("HaloExchange", group, [xs, ranges], results, axis=axis, accumulate=accumulate)

    def add_every_operator(self, group, shape, axis, dtype):
        self.add_reductions(group, shape, axis, dtype)
        self.add_transfers(group, shape, axis, dtype)
        for accumulate in (0, 1):
            self.add_halo_exchange(group, shape, axis, dtype, accumulate)

    def add_small_cases(self, dtypes):
        """Adds every operator for each of `dtypes`, cycling through full, strided, partial and one-member groups."""
        count = self.rank_count
        all_ranks, strided = range(count), range(1 if count > 3 else 0, count, 2)
        groups = [all_ranks, strided, range(max(count - 3, 0), count), all_ranks, all_ranks[:3][-1:]]
        for index, dtype in enumerate(dtypes):
            shape = self.shape_rng.integers(index % 4 != 3, 5, 3)
            self.add_every_operator(groups[index % len(groups)], shape, index % 3, dtype)
        self.add_transfers(all_ranks, [2, 3], 1, ml_dtypes.float8_e4m3fn)
        self.add_reductions(all_ranks, [3, 0], 0, np.float32)
        scalars = [self.draw_tensor([], np.float32) for _ in all_ranks]
        self.add_collective("AllReduce", all_ranks, [scalars], [reduce_tensors("sum", scalars)] * count, op="sum")

    def write_directory(self, directory, **manifest_fields):
        return write_folder(directory, self.graphs, self.input_ports, self.output_ports, **manifest_fields)

    def check_outputs(self, outputs):
        for output, (label, expected) in zip(outputs, self.expected, strict=True):
            assert (output.dtype, output.shape) == (expected.dtype, expected.shape), label
            assert np.array_equal(output.astype(float), expected.astype(float), equal_nan=True), label
