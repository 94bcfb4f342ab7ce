"""Random loops, as source code. Most can be rolled, and many have something that gets in the way.

`python -m tests.capture.loops.programs FIRST LAST` compares those seeds with eager code.
"""

import collections
import gc
import linecache
import random
import sys
import textwrap
import traceback
import warnings

import torch

from tests.capture.loops.helpers import Captured, Cell, Lowered, Spike, check, observe

LENGTHS = (5, 8)
PRELUDE = """
T = x.size(0)
h = {h}
c, total = {c}, {total}
first_h, first_total, y = h, total, None
outputs = {outputs}
same, others = outputs, []
out, n, rate, gain = {out}, 0, 1.0, 0.5
pair, table = [x[0].cos(), x[1]], {{"a": x[0], "n": 0}}
same_pair = pair
cell.state = x[0].sin()
numbers, rows = iter(range(100)), iter(x)
def bump(value):
    nonlocal rate
    rate = rate * 0.5
    return value * rate
"""
FIRSTS = {
    "h": ["torch.zeros_like(x[0])", "x[0]", "x[0].clone()", "x.new_ones(3, 4)", "x[1].t().t()"],
    "c": ["h", "x[1] * 2", "x[0, :1]", "0.5", "x.new_zeros(3, 4)", "x[2]"],
    "total": ["0", "x.new_zeros(())", "x[0].sum()"],
    "outputs": ["[]", "[]", "[h]", "[x[0] * 3, x[1] * 3]"],
    "out": ["torch.zeros_like(x)", "x.clone()", "x.sin()", "x.new_ones(3, T, 4).transpose(0, 1)"],
}
HEADERS = [
    "for t in range(T):\n    s = x[t]",
    "for t in range(1, T):\n    s = x[t] - x[t - 1]",
    "for t in range(T - 1):\n    s = x[t + 1]",
    "for t in range(T - 1, -1, -1):\n    s = x[t]",
    "for t in range(-T, 0):\n    s = x[t]",
    "for t in range(0, T, 2):\n    s = x[t]",
    "for t in reversed(range(T)):\n    s = x.transpose(0, 1)[:, t]",
    "for t, s in enumerate(x):",
    "for t, s in enumerate(reversed(x.unbind())):",
    "for t, s in zip(range(T), x[1:]):",
    "for t, s in enumerate(x.split(1)):\n    s = s[0]",
    "steps = enumerate(x)\nfor t, s in steps:",
    "steps = list(range(T))\nfor t in steps:\n    s = x[t]",
    "t = -1\nwhile t < T - 1:\n    t += 1\n    s = x[t]",
    "t = T\nwhile t > 1:\n    t -= 2\n    s = x[t]",
]
USUAL = [
    "h = cell(s, h)",
    "h = cell(s, h)",
    "h = cell(s + c, h)",
    "c = c * 0.5 + h",
    "h, c = (h + c).tanh(), h",
    "y = h.sin()",
    "y = h",
    "c = s",
    "h = Spike.apply(h) * s + h / 2",
    "h = h + torch.rand_like(h)",
    "h = h.detach() + s",
    "h = h * (t < torch.arange(4) + 2)",
    "h = h + t / 7 - 0.1 * n",
    "total = total + h.mean()",
    "total += s.mean()",
    "outputs.append(h)",
    "outputs.append(h.cos())",
    "outputs += [h]",
    "same.append(s)",
    "others.append(h * s)",
    "others.insert(0, h)",
    "h = h + others[0] / 2 if others else h",
    "s = s + others[-1] / 2 if others else s",
    "for k in range(4):\n    h = (h + (t + k) / 8).tanh()",
    "out[t] = h",
    "out[t] += s",
    "out[t, 0] = s[1]",
    "n += 1",
    "pair[0] = (pair[0] + s).tanh()",
    "pair = [pair[1] * s, pair[0].sin()]",
    "table['a'] = table['a'] / 2 + s",
    "cell.state = cell(s, cell.state)",
    "cell.calls += 1",
    "if t == 0:\n    h = h + 1",
    "if t == T - 1:\n    y = h * 2",
    "if t:\n    h = h * 0.9",
    "h = h + outputs[-1] if outputs else h",
    "others = others + [h * s]",
    "others = [h] + others",
    "out[t] = out[t - 1] / 2 + s",
    "out[t] = h + out[t - 1]\nh = h.sin()",
    "gain *= 0.9\nh = h * gain",
    "h = h + gain\ngain += 1 / T",
    "h = h * (1 / T) + x[max(t - 1, 0)]",
    "outputs.append(h.sin().exp() * s)",
    "others.append(s / (h.square() + 1))",
    "c = (h.square() + 1).sqrt()",
    "total += (h.cos() + 2).log().mean()",
]
AWKWARD = [
    "h += s",
    "c.add_(s)\nout[t] = c",
    "out[t] = c\nc.add_(s)",
    "for u in rows:\n    out.add_(u)",
    "cell.counts['n'] += 1",
    "cell.recent.append(h.detach())",
    "h.mul_(0.5)",
    "c += 1",
    "s.mul_(0.5)",
    "x[t] = h.detach()",
    "h = h + out[t - 1]",
    "h = h + out.mean(0)",
    "out[0] = h",
    "y = out[t - 1]\nout[t] = s",
    "c = out[t - 1]\nout[t] = h",
    "out[t - 1] += out[t]",
    "outputs.append(out[t - 1])\nout[t] = h",
    "outputs = outputs + [h]",
    "gain = 0.5 * gain + 1",
    "h = out[t]",
    "h = h + first_h",
    "h = h + first_total",
    "h = h + same_pair[0]",
    "pair.reverse()",
    "h = h * len(outputs)",
    "outputs.append(h)\nh = h + outputs[0]",
    "outputs = [h]",
    "outputs.append(h)\noutputs.pop(0)",
    "outputs.append(h)\nh = h * 2\nh += 1",
    "others.append(t)",
    "cell.log.append(t)",
    "cell.log.append(h.detach())",
    "cell.flag = not cell.flag\nh = -h if cell.flag else h",
    "table[t] = h",
    "table['n'] += 2",
    "n = 2 * n + 1",
    "n = t",
    "h = bump(h)",
    "h = h + next(numbers)",
    "h = h + random.random()",
    "if t == 3:\n    break",
    "if t > 6:\n    h = h * 2",
    "if n == 2:\n    h = -h",
    "if t % 2:\n    continue",
    "if t < T - 1:\n    outputs.append(h)",
    "if t == T - 1:\n    break",
    "if t == 4:\n    return h",
    "if h.sum() > 3:\n    break",
    "if h is first_h:\n    h = h + 5",
    "if h is c:\n    h = h + 5",
    "h = h + (1 if h.requires_grad else 2)",
    "with torch.no_grad():\n    c = c + x[t]",
    "with torch.no_grad():\n    out[t] = h",
    "for u in range(T):\n    h = h / 2 + x[u]",
    "for u in range(2):\n    outputs.append(h + u)",
    "for u in range(t):\n    h = h / 2",
    "for u in x:\n    others.append(u + h)",
    "try:\n    h = h + x.unbind()[t + 1]\nexcept IndexError:\n    h = -h",
    "h = h + x[: t + 1].sum(0)",
    "h = h.float().double()",
    "torch._dynamo.graph_break()",
]
AFTERWARDS = [
    "h += 1",
    "h.mul_(2)",
    "h.data.mul_(2)",
    "x.add_(1)",
    "s.zero_()",
    "out.mul_(2)",
    "first_h.add_(1)",
    "if outputs:\n    outputs[-1].add_(1)",
    "if outputs:\n    outputs[0].add_(1)",
    "outputs.append(h)",
    "outputs.reverse()",
    "for o in outputs:\n    h = h / 2 + o",
    "for o in outputs:\n    o.mul_(2)",
    "for s in x:\n    h = cell(s, h)\n    outputs.append(h)",
    "n += len(list(steps)) if 'steps' in locals() else 0",
    "torch._dynamo.graph_break()",
    "torch._dynamo.graph_break()\nh.add_(1)",
    "torch._dynamo.graph_break()\nfor o in outputs + others:\n    o.add_(1)",
    "outputs = [h, *outputs]",
    "if len(outputs) > 2:\n    h = h + outputs.pop()\n    del outputs[0]",
    "outputs, others = outputs[1:], others[:-1]",
    "if len(others) > 2:\n    h, others = h + others[1] * others[-2], []",
    "if len(outputs) > 2:\n    h = h + torch.stack(outputs[::-1][1:]).mean(0)\noutputs = same = []",
]
RETURNED = [
    *["h", "c", "total", "y", "t", "s", "n", "out", "rate", "first_h", "first_total"],
    *["pair", "same_pair", "table", "pair is same_pair", "h is y", "len(same)", "next(numbers)"],
    *["torch.stack(outputs) if outputs else None", "torch.cat(same, 1) if same else None"] * 3,
    *["outputs[-1] if outputs else None", "outputs", "others", "same is outputs", "gain"],
]


def source_of(seed):
    choose = random.Random(seed)
    body = choose.choices(USUAL, k=choose.randint(2, 5))
    body += choose.choices(AWKWARD, k=choose.choice([0, 0, 1, 1, 2]))
    choose.shuffle(body)
    afterwards = choose.choices(AFTERWARDS, k=choose.choice([0, 0, 1, 2]))
    used = "\n".join([*body, *afterwards])
    returned = ["h", *choose.sample(RETURNED, 6), "out"]
    if "others.append(t)" not in used:
        returned.append("torch.stack(others) if others else None")
    prelude = PRELUDE.format(**{name: choose.choice(x) for name, x in FIRSTS.items()})
    lines = [prelude, choose.choice(HEADERS), textwrap.indent("\n".join(body), "    "), *afterwards]
    lines.append(f"return {', '.join(returned)}")
    return "def program(cell, x):" + textwrap.indent("\n".join(lines), "    ") + "\n"


def _model():
    cell = Cell()
    cell.calls, cell.flag, cell.log = 0, False, []
    cell.counts, cell.recent = collections.defaultdict(int), collections.deque(maxlen=2)
    return cell


def _runs(program, seed, has_gradients):
    """On the values that `_loops_in` will draw, since a branch may depend on them."""
    torch.manual_seed(seed)
    model = _model().double()
    try:
        for length in LENGTHS:
            observe(program, model, torch.randn(length, 3, 4, dtype=torch.float64), has_gradients)
    except (RuntimeError, IndexError, AttributeError):
        return False
    return True


def _loops_in(program, seed, has_gradients):
    torch._dynamo.reset()
    torch.manual_seed(seed)
    captured, is_dynamic = Lowered() if seed % 2 else Captured(), seed % 5 > 0
    # Another length tells nothing new of a graph that has the first one fixed.
    lengths = (x for x in LENGTHS if x == LENGTHS[0] or (is_dynamic and captured.loops))
    return check(program, _model(), lengths, has_gradients, is_dynamic, captured).loops


def _defined(source, file):
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {"__name__": __name__, "torch": torch, "random": random, "Spike": Spike}
    exec(compile(source, file, "exec"), scope)
    return scope["program"]


def compare(seed):
    """How many loops were rolled. None if eager code refuses the program."""
    source = source_of(seed)
    # Eager gradients are wrong after a write to a saved tensor, which `.data` hides from autograd.
    watched = _defined(source.replace(".data.", ".detach()."), f"<watched loop {seed}>")
    for has_gradients in (True, False)[seed % 4 == 0 :]:
        if _runs(watched, seed, has_gradients):
            return _loops_in(_defined(source, f"<loop {seed}>"), seed, has_gradients)
    return None


def main(first, last):
    warnings.simplefilter("ignore")
    gc.set_threshold(50_000, 20, 20)
    counts = collections.Counter()
    for seed in range(first, last):
        try:
            loops = compare(seed)
            counts["invalid" if loops is None else "rolled" if loops else "unrolled"] += 1
        except Exception:
            counts["failed"] += 1
            print(f"Seed {seed}:\n{source_of(seed)}{traceback.format_exc(limit=-2)}", flush=True)
        if seed % 100 == 99 or seed == last - 1:
            print(f"Up to seed {seed}: {dict(counts)}", flush=True)
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
