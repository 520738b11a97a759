"""Gradients through sequences and optionals, against finite differences."""

import numpy as np
import onnx
import pytest
import torch

from onnxcustom import gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.testing import check_gradient

from support import check, normal, parse, run

NUMBERS = {"zero": 0, "one": 1, "two": 2, "last": -1, "back": -2, "lengths": np.array([1, 3])}
PAIR = "s = SequenceConstruct(a, b)"
STACK = "ConcatFromSequence<axis=-1, new_axis=1>"


@pytest.mark.parametrize(
    "split",
    ["(x)", "<axis=1, keepdims=0>(x)", "<axis=-1>(x, two)", "<axis=1>(x, lengths)", "(x, two)"],
)
@pytest.mark.parametrize("first", ["zero", "last"])
def test_split_then_pick(split, first):
    body = f"""s = SplitToSequence{split}  a = SequenceAt(s, {first})  b = SequenceAt(s, one)
        p = Sin(a)  q = ReduceSum(b)  y = Mul(p, q)"""
    check(body, x=(3, 4), **NUMBERS)


@pytest.mark.parametrize(
    "body",
    [
        f"{PAIR}  y = ConcatFromSequence<axis=1>(s)",
        f"{PAIR}  y = {STACK}(s)",
        f"{PAIR}  y = SequenceAt(s, last)",
        f"e = SequenceEmpty<dtype=11>()  s = SequenceInsert(e, a)  y = {STACK}(s)",
        *(
            f"{PAIR}  c = Mul(a, b)  t = SequenceInsert(s, c, {position})  y = {STACK}(t)"
            for position in ("zero", "one", "two", "last", "back")
        ),
        *(
            f"{PAIR}  t = SequenceErase(s{position})  y = {STACK}(t)"
            for position in ("", ", zero", ", back")
        ),
        "s = SplitToSequence<axis=1>(a, lengths)  y = ConcatFromSequence<axis=-1>(s)",
        f"s = SplitToSequence<keepdims=0>(a)  y = {STACK}(s)",
        f"""{PAIR}  t = SequenceMap(s, b) <body = f (double[] e, double[] k) => (double[] o) {{
            o = Mul(e, k) }}>  y = {STACK}(t)""",
        "o = Optional(a)  p = OptionalGetElement(o)  q = OptionalGetElement(o)  y = Mul(p, q)",
    ],
)
def test_building_and_joining(body):
    check(body, a=(3, 4), b=(3, 4), **NUMBERS)


@pytest.mark.parametrize("start", ["SequenceEmpty<dtype=1>()", "SequenceConstruct(w)"])
@pytest.mark.parametrize("join", ["<axis=0>", "<axis=1, new_axis=1>"])
def test_loop_that_appends(start, join):
    text = f"""g (float[T, 3] x) => (float[] y) <int64 last = {{-1}}> {{
        e = {start}  rows = SplitToSequence<keepdims=0>(x)  n = SequenceLength(rows)
        h, s = Loop(n, "", w, e) <body = b (int64 i, bool go, float[3] h0, seq(float[]) s0)
            => (bool on, float[3] h1, seq(float[]) s1) {{
            on = Identity(go)  r = SequenceAt(rows, i)  p = Mul(h0, r)  h1 = Tanh(p)
            s1 = SequenceInsert(s0, h1) }}>
        j = ConcatFromSequence{join}(s)  k = Gather(j, last)  y = Mul(j, k) }}"""
    model = parse(text, w=normal(3))
    check_gradient(model, {"x": normal(4, 3)}, ["x", "w"])
    onnx.checker.check_model(gradient(model, ["x", "w"]), full_check=True)


@pytest.mark.parametrize("condition", [True, False])
def test_sequences_into_and_out_of_subgraphs(condition):
    text = """g (float[2, 3] x, bool c) => (float[] y) <int64 two = {2}> {
        first = SequenceConstruct(x, w)
        s = If(c) <then_branch = t () => (seq(float[]) a) { a = SequenceInsert(first, x) },
                   else_branch = e () => (seq(float[]) b) { b = SequenceConstruct(w, w) }>
        y = Loop(two, "") <body = b (int64 i, bool go) => (bool on, float[] o) {
            on = Identity(go)  r = SequenceAt(s, i)  o = ReduceSumSquare(r) }> }"""
    feeds = {"x": normal(2, 3), "c": np.array(condition)}
    check_gradient(parse(text, w=normal(4, 3)), feeds, ["x", "w"])


@pytest.mark.parametrize(
    "nodes",
    [
        """o = Optional(x)  y = If(c) <
            then_branch = t () => (float[3] a) { e = OptionalGetElement(o)  a = Sin(e) },
            else_branch = e () => (float[3] b) { b = Neg(x) }>""",
        """o = If(c) <
            then_branch = t () => (optional(float[3]) a) { s = Sin(x)  a = Optional(s) },
            else_branch = e () => (optional(float[3]) b) { b = Optional<type=float[3]>() }>
        y = OptionalGetElement(o)""",
    ],
    ids=["into", "out of"],
)
def test_optionals_and_subgraphs(nodes):
    model = parse(f"g (float[3] x, bool c) => (float[3] y) {{ {nodes} }}")
    check_gradient(model, {"x": normal(3), "c": np.array(True)})


def test_loop_that_reads_the_sequence_it_builds_is_refused():
    text = """g (float[3] x, int64 n) => (float[] y) {
        e = SequenceConstruct(x)
        [grow] s = Loop(n, "", e) <body = b (int64 i, bool go, seq(float[]) s0)
            => (bool on, seq(float[]) s1) {
            on = Identity(go)  r = SequenceAt(s0, i)  h = Tanh(r)  s1 = SequenceInsert(s0, h) }>
        y = ConcatFromSequence<axis=0>(s) }"""
    with pytest.raises(UnsupportedModelError, match=r"'grow'.*sequence"):
        gradient(parse(text), "x")


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(3, 3)

    def forward(self, x):
        h, outputs = torch.zeros_like(x[0]), []
        for row in x.unbind(0):
            h = torch.tanh(self.cell(h) + row)
            if h.sum() > 0:
                h = h * row
            outputs.append(h)
        return torch.stack(outputs)


@pytest.mark.filterwarnings("ignore")
def test_scripted_loop_against_pytorch(tmp_path):
    torch.manual_seed(0)
    module, path = Scripted(), tmp_path / "model.onnx"
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "T", 1: "N"}}}
    torch.onnx.export(torch.jit.script(module), (torch.ones(2, 2, 3),), path, dynamo=False, **names)
    x, g = normal(5, 4, 3), normal(5, 4, 3, seed=1)
    module(torch.tensor(x)).backward(torch.tensor(g))
    found = run(gradient(path), {"x": x, "y_grad": g})
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(found[f"{name}_grad"], weight.grad, atol=1e-5)
