"""Activations that the backward pass computes again, so that they need not be kept until then.

The forward pass is cut into blocks, and the backward pass reads copies of their nodes. Masks and
batch statistics are functions of a step's inputs, so a copy gives what its original did.

The runtime would merge a copy with its original, or run it too soon. So the copies of a block take
their inputs through a Reshape that waits for the backward pass of the block after it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np

from onnxcustom.analysis.sizes import InputSizes
from onnxcustom.graph import Function, Node, Value
from onnxcustom.graph.builder import nodes_of, with_bodies
from onnxcustom.graph.rewriting import consumers, rebuild, rewrite
from onnxcustom.graph.tensors import cast
from onnxcustom.graph.traits import FLOAT_PRODUCTS, NBITS, PRIMITIVES, may_be_random
from onnxcustom.graph.types import Symbol, product
from onnxcustom.passes.memory.control_dependency import make_control_token, wait_for
from onnxcustom.passes.simplify import simplify

LOSS = "loss"
"""Names the output that holds the whole objective. What that depends on is the forward pass."""
_LENGTH = 128
"""A guess at a size that a tensor has twice, as attention's scores have the length of a text."""


def with_blocks_again(step: Function) -> Function:
    """The step, keeping only what passes from one block to another."""
    return _computing_again(step, only_cheap=False)


def with_arithmetic_again(step: Function) -> Function:
    """A step on 4-bit matrices, without the activations that follow elementwise from others.

    Those are a third of a decoder's, and far larger than its weights, but cost little to compute.
    """
    is_packed = any(node.kind == NBITS for node in nodes_of([step.outputs[LOSS]]))
    return _computing_again(step, only_cheap=True) if is_packed else step


def _computing_again(step: Function, *, only_cheap: bool) -> Function:
    measure = InputSizes(step.inputs.values()).measure
    step = step.rewritten(lambda outputs: simplify(rewrite(outputs, measure)))
    results = list(step.outputs.values())
    forward, readers = _latest_order(step.outputs[LOSS]), consumers(results)
    made = {y: node for node in forward for y in node.outputs}
    ahead, given = set(forward), set(results)
    kept = {y for y in made if y in given or not ahead.issuperset(readers.get(y, ()))}
    block_of = _blocks(forward, kept)
    last = max(block_of.values(), default=0)
    dropped: dict[Value, int] = {}

    def is_cheap(node: Node) -> bool:
        at_hand = (x in kept or x in dropped or x not in made or _size(x) <= 1 for x in node.inputs)
        return node.kind in PRIMITIVES and all(at_hand)

    for node in forward:
        block = block_of[node]
        if block < last and _can_repeat(node) and (not only_cheap or is_cheap(node)):
            for y in node.outputs:
                is_local = all(block_of.get(user, block) == block for user in readers.get(y, ()))
                # The gradients of all blocks may read indices, such as those of packed tokens.
                is_index = y in kept and not y.type.is_float
                if is_local and _size(y) and not is_index and y not in given:
                    dropped[y] = block
    backward = [node for node in nodes_of(results) if node not in ahead]
    new = _with_copies(backward, dropped, step.outputs[LOSS])
    return step.rewritten(lambda old: [new.get(y, y) for y in old])


def _latest_order(loss: Value) -> list[Node]:
    """The nodes, each as late as may be. A mask or a filter then stands beside its reader."""
    layers: dict[Node, int] = {}
    """The most layers on a path to each node."""
    for node in nodes_of([loss]):
        is_layer = bool(node.bodies or node.operator.domain) or node.kind in FLOAT_PRODUCTS
        layers[node] = is_layer + max((layers[x.node] for x in node.inputs if x.node), default=0)
    order: dict[Node, None] = {}
    pending = [loss.node] if loss.node else []
    while pending:
        missing = [x.node for x in pending[-1].inputs if x.node and x.node not in order]
        if missing:
            pending.append(max(missing, key=layers.__getitem__))
        else:
            order[pending.pop()] = None
    return list(order)


def _size(x: Value) -> int:
    """The elements for each row or token. What does not grow with the batch counts as none."""
    if x.type.container or x.type.dtype is None:
        return 0
    if x.type.shape is None:
        return _LENGTH
    if not isinstance(count := product(x.shape), Symbol):
        return 0
    return count.coefficient * int(_LENGTH ** (len(count.factors) - len(set(count.factors))))


def _can_repeat(node: Node) -> bool:
    is_plain = not any(x.type.container for x in node.inputs)
    return is_plain and not any(may_be_random(inner.kind) for inner in with_bodies([node]))


def _blocks(forward: Sequence[Node], kept: set[Value]) -> dict[Node, int]:
    """Numbers the blocks. They end where little passes on, and balance that against their size."""
    place = {node: i for i, node in enumerate(forward)}
    ends = {x: i for i, node in enumerate(forward) for x in node.inputs if x.node is not None}
    passing: Counter[int] = Counter()
    for x, end in ends.items():
        assert x.node is not None
        passing[place[x.node]] += _size(x)
        passing[end] -= _size(x)
    across = np.cumsum([passing[i] for i in range(len(forward))])
    held = np.cumsum([sum(_size(y) for y in node.outputs if y in kept) for node in forward])

    def cuts_for(room: float) -> list[int]:
        cuts, start, before = [], 0, 0
        while held[-1] - before > room:
            low, high = np.searchsorted(held, [before + room / 2, before + room], side="right")
            low = min(max(low, start), len(held) - 1)
            window = across[low : max(high, low + 1)]
            cuts.append(low + len(window) - 1 - int(np.argmin(window[::-1])))
            start, before = cuts[-1] + 1, held[cuts[-1]]
        return cuts

    def peak(cuts: list[int]) -> int:
        # A block's gradients take about as much again as its activations.
        return int(across[cuts].sum() + 2 * np.diff([0, *held[cuts], held[-1]]).max())

    if not forward or not held[-1]:
        return dict.fromkeys(forward, 0)
    shares = (1.25**k for k in range(math.ceil(math.log(len(forward), 1.25))))
    cuts = min((cuts_for(held[-1] / share) for share in shares), key=peak, default=[])
    return dict(zip(forward, np.searchsorted(cuts, range(len(forward))).tolist()))


def _with_copies(
    backward: Sequence[Node], dropped: Mapping[Value, int], loss: Value
) -> dict[Value, Value]:
    """What replaces each value of the backward pass, once that reads no `dropped` one."""
    turn: dict[Value, float] = dict(dropped)
    """The first block whose copies a value needs. The backward pass goes from the last one."""
    groups: dict[float, list[Node]] = {}
    for node in backward:
        block = min((turn.get(x, math.inf) for x in node.inputs), default=math.inf)
        turn.update(dict.fromkeys(node.outputs, block))
        groups.setdefault(block, []).append(node)
    new: dict[Value, Value] = {}
    done = [loss, *_ends(groups.pop(math.inf, []), only_running=True)]
    for block in sorted(groups, reverse=True):
        nodes = groups[block]
        wanted = [x for node in nodes for x in node.inputs if x in dropped and x not in new]
        new |= _copies(wanted, dropped, cast(make_control_token(*done), np.int64))
        for node in nodes:
            new.update(zip(node.outputs, rebuild(node, new)))
        done = [new[y] for y in _ends(nodes)] or done
    return new


def _ends(nodes: Sequence[Node], *, only_running: bool = False) -> list[Value]:
    """The float results of some nodes that none of them reads."""
    read = {x for node in nodes for x in node.inputs}
    ends = [y for node in nodes for y in node.outputs if y not in read and y.type.is_float]
    return [y for y in ends if not only_running or _size(y) > 1]


def _copies(
    wanted: Sequence[Value], dropped: Mapping[Value, int], token: Value
) -> dict[Value, Value]:
    """Copies of some dropped values, from those that are kept. They wait for the token."""
    sources = {x for y in dropped if y.node for x in y.node.inputs if x not in dropped}
    new: dict[Value, Value] = {}
    wait = cache(partial(wait_for, token=token))
    for node in nodes_of(wanted, stop=sources):
        waiting = {}
        if not any(x in new for x in node.inputs):
            first = max((x for x in node.inputs if x.const is None), key=_size, default=node.input)
            waiting[first] = wait(first)
        outputs = rebuild(node, {x: new[x] for x in node.inputs if x in new} | waiting)
        new.update((y, copy) for y, copy in zip(node.outputs, outputs) if y in dropped)
    return new
