"""Exact k nearest neighbours, leaving out each query's own event.

A k-d tree that sixteen nearby queries walk together. Each keeps its best k in sorted order
through minima and maxima alone, which spares the mispredicted branches of a heap.
"""

import numpy as np

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.hemispheres import lanes
from coffea_abcdnn.hemispheres.compiled import compiled
from coffea_abcdnn.hemispheres.lanes import WIDTH

__all__ = ["NONE", "Tree"]

NONE = -1
_LEAF = 16  # points, at most
_TOGETHER = 4  # queries walk together only within a subtree of this height
_LOW = 0xFFFFFFFF
_UNFILLED = np.iinfo(np.int64).max


class Tree:
    """A search over (n, d) float32 `points`, which reports their `labels`. Ties go to the earlier point.

    `owners` are (n, 2) uint32, and a query brings one or more such pairs side by side. A point that
    shares either number with a pair is not that query's neighbour.
    """

    def __init__(self, points: Array, labels: Array, owners: Array) -> None:
        self.labels = labels.astype(np.int32)
        self.depth = ((max(len(points), 1) - 1) // _LEAF).bit_length()
        self.order, self.boxes, self.axes = _build(points, self.depth)
        self.points, self.owners = points.take(self.order, axis=0), owners.take(self.order, axis=0)

    def query(self, points: Array, owners: Array, rows: Array, labels: Array, squares: Array) -> None:
        """Fill these `rows` of the (any, k) `labels` and squared distances, nearest first, padded with NONE."""
        leaves, turn = _by_leaf(points, self.boxes, self.axes, self.depth)
        tree = (self.points, self.owners, self.order, self.boxes, self.axes, self.labels)
        _search(tree, self.depth, points, owners, leaves, turn, rows, labels, squares.view(np.int32))


@compiled
def _start(node: int, level: int, size: int) -> int:
    """Nodes are numbered as in a heap, from 1. Those of one level share the points equally."""
    return ((node - (1 << level)) * size) >> level


@compiled
def _select(values: Array, order: Array, low: int, high: int, nth: int) -> None:
    """Quickselect, with a partition that does not branch on the values."""
    while high - low > 1:
        a, b, c = values[low], values[(low + high) >> 1], values[high - 1]
        pivot = max(min(a, b), min(max(a, b), c))
        cut = _partition(values, order, low, high, pivot)
        if cut == low:  # the pivot is the least value: set aside all that equal it
            cut = _partition(values, order, low, high, np.nextafter(pivot, np.float32(np.inf)))
            if nth < cut:
                return
        if nth == cut:
            return
        low, high = (low, cut) if nth < cut else (cut, high)


@compiled
def _partition(values: Array, order: Array, low: int, high: int, pivot: float) -> int:
    cut = np.uint64(low)  # unsigned indices need no check for wrapping
    for at in range(np.uint64(low), np.uint64(high)):
        value, index = values[at], order[at]
        values[at], order[at] = values[cut], order[cut]
        values[cut], order[cut] = value, index
        cut += np.uint64(value < pivot)
    return int(np.int64(cut))


@compiled
def _build(points: Array, depth: int) -> tuple[Array, Array, Array]:
    """The points' order, each node's box as (nodes, d, 2), and the axis along which it is cut."""
    size, dimensions = points.shape
    order, values = np.arange(size, dtype=np.uint32), np.empty(size, np.float32)
    boxes, axes = np.empty((2 << depth, dimensions, 2), np.float32), np.zeros(1 << depth, np.uint8)
    for level in range(depth + 1):
        for node in range(1 << level, 2 << level):
            low, high = _start(node, level, size), _start(node + 1, level, size)
            # Sixteen points show the widest axis well enough. In a leaf they are all of it.
            stride, widest, chosen = max((high - low) // _LEAF, 1), np.float32(-1), 0
            for axis in range(dimensions):
                least, most = np.float32(np.inf), np.float32(-np.inf)
                for at in range(low, high, stride):
                    least, most = min(least, points[order[at], axis]), max(most, points[order[at], axis])
                boxes[node, axis, 0], boxes[node, axis, 1] = least, most
                if most - least > widest:
                    widest, chosen = most - least, axis
            if level < depth:
                axes[node] = chosen
                for at in range(low, high):
                    values[at] = points[order[at], chosen]
                _select(values, order, low, high, _start(2 * node + 1, level + 1, size))
    for node in range((1 << depth) - 1, 0, -1):
        for axis in range(dimensions):
            boxes[node, axis, 0] = min(boxes[2 * node, axis, 0], boxes[2 * node + 1, axis, 0])
            boxes[node, axis, 1] = max(boxes[2 * node, axis, 1], boxes[2 * node + 1, axis, 1])
    return order, boxes, axes


@compiled
def _by_leaf(points: Array, boxes: Array, axes: Array, depth: int) -> tuple[Array, Array]:
    """Each query's leaf, and the queries in the order of their leaves."""
    leaves = np.ones(len(points), np.uint32)
    for _ in range(depth):  # level by level, so that no step waits for the one before
        for query in range(len(points)):
            node = leaves[query]
            leaves[query] = 2 * node + (points[query, axes[node]] >= boxes[2 * node + 1, axes[node], 0])
    ends, turn = np.zeros((2 << depth) + 1, np.int64), np.empty(len(points), np.uint32)
    for leaf in leaves:
        ends[leaf + 1] += 1
    for at in range(1, len(ends)):
        ends[at] += ends[at - 1]
    for query, leaf in enumerate(leaves):
        turn[ends[leaf]] = query
        ends[leaf] += 1
    return leaves, turn


@compiled
def _search(
    tree: tuple[Array, ...],
    depth: int,
    queries: Array,
    owners: Array,
    leaves: Array,
    turn: Array,
    rows: Array,
    found: Array,
    bits: Array,
) -> None:
    labels, k = tree[5], found.shape[1]
    block, banned = np.empty((queries.shape[1], WIDTH), np.float32), np.empty((owners.shape[1], WIDTH), np.uint32)
    best, stack = np.empty((k, WIDTH), np.int64), np.empty(2 * depth + 2, np.int64)
    first = 0
    while first < len(queries):
        count, subtree = 1, leaves[turn[first]] >> _TOGETHER
        while count < min(WIDTH, len(queries) - first) and leaves[turn[first + count]] >> _TOGETHER == subtree:
            count += 1
        for lane in range(WIDTH):
            query = turn[first + min(lane, count - 1)]
            for part in range(len(banned)):
                banned[part, lane] = owners[query, part]
            for axis in range(len(block)):
                block[axis, lane] = queries[query, axis]
        _walk(tree, depth, leaves[turn[first + count // 2]], block, banned, best, stack)
        for lane in range(count):
            row = rows[turn[first + lane]]
            for rank in range(k):
                key = best[rank, lane]
                found[row, rank] = NONE if key == _UNFILLED else labels[key & _LOW]
                bits[row, rank] = key >> 32
        first += count


@compiled
def _walk(
    tree: tuple[Array, ...], depth: int, home: int, block: Array, banned: Array, best: Array, stack: Array
) -> None:
    """Fill `best` for one block of queries, working outward from the leaf `home`."""
    points, owners, order, boxes, axes, _ = tree
    zero, unfilled, last = lanes.splat(np.float32(0)), lanes.splat(_UNFILLED), len(best) - 1
    for rank in range(len(best)):
        lanes.store(best, rank, unfilled)
    for level in range(depth):
        stack[level] = (home >> (depth - 1 - level)) ^ 1
    stack[depth], top = home, depth + 1
    while top:
        top -= 1
        node, reach = stack[top], zero
        for axis in range(len(block)):
            query = lanes.load(block, axis)
            low, high = lanes.splat(boxes[node, axis, 0]), lanes.splat(boxes[node, axis, 1])
            reach = lanes.add(
                reach, lanes.square(lanes.subtract(query, lanes.minimum(lanes.maximum(query, low), high)))
            )
        if not lanes.any_less(lanes.pack(reach, 0), lanes.load(best, last)):
            continue
        if node < len(axes):
            nearer = 2 * node + (block[axes[node], WIDTH // 2] >= boxes[2 * node + 1, axes[node], 0])
            stack[top], stack[top + 1] = nearer ^ 1, nearer
            top += 2
            continue
        for at in range(_start(node, depth, len(points)), _start(node + 1, depth, len(points))):
            distance = zero
            for axis in range(len(block)):
                gap = lanes.subtract(lanes.load(block, axis), lanes.splat(points[at, axis]))
                distance = lanes.add(distance, lanes.square(gap))
            key = lanes.pack(distance, order[at])
            if lanes.any_less(key, lanes.load(best, last)):
                for part in range(len(banned)):
                    key = lanes.unless_equal(key, lanes.load(banned, part), lanes.splat(owners[at, part & 1]), unfilled)
                for rank in range(len(best)):
                    held = lanes.load(best, rank)
                    lanes.store(best, rank, lanes.minimum(held, key))
                    key = lanes.maximum(held, key)
