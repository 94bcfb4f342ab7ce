"""Train a handwritten LayerNorm-LSTM on batches of varying length, through fxcast and in float32.

The model is plain PyTorch, with a Python loop over time. fxcast compiles that loop once, as a scan,
and the one graph serves every length. The task is to predict the next letter of Python's help.
"""

import argparse
import copy
import random
import statistics
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import fxcast

SHORTEST, LONGEST, BATCH, SIZE, ASCII = 16, 96, 16, 128, 128


class LayerNormLSTM(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.from_input = nn.Linear(size, 4 * size)
        self.from_hidden = nn.Linear(size, 4 * size, bias=False)
        self.gate_norm, self.cell_norm = nn.LayerNorm(4 * size), nn.LayerNorm(size)

    def forward(self, inputs):
        hidden, cell, outputs = torch.zeros_like(inputs[0]), torch.zeros_like(inputs[0]), []
        for input in inputs:
            gates = self.gate_norm(self.from_input(input) + self.from_hidden(hidden))
            admit, forget, candidate, emit = gates.chunk(4, dim=1)
            cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            hidden = emit.sigmoid() * self.cell_norm(cell).tanh()
            outputs.append(hidden)
        return torch.stack(outputs)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.decoder = nn.Embedding(ASCII, SIZE), nn.Linear(SIZE, ASCII)
        self.recurrent = LayerNormLSTM(SIZE)

    def forward(self, letters):
        return self.decoder(self.recurrent(self.embedding(letters)))


def train(model, text, steps, label):
    """Return the mean loss of the last tenth of the steps, and the median seconds a step."""
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    sampler, losses, seconds = random.Random(0), [], []
    for _ in (progress := tqdm(range(steps), desc=label)):
        length = sampler.randint(SHORTEST, LONGEST)
        starts = sampler.sample(range(len(text) - length), BATCH)
        window = torch.stack([text[start : start + length + 1] for start in starts], dim=1)
        letters, following = window[:-1].clone(), window[1:]
        # Without this hint, Dynamo compiles once for the first length, and again for all others.
        torch._dynamo.maybe_mark_dynamic(letters, 0)
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(letters).flatten(0, 1), following.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(length=length, loss=f"{losses[-1]:.3f}", refresh=False)
    return statistics.fmean(losses[-max(steps // 10, 1) :]), statistics.median(seconds)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--compiler", default="inductor", help="aot_eager starts sooner")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")), device=device)

    torch.manual_seed(0)
    model = LanguageModel().to(device)
    baseline = copy.deepcopy(model)
    options = {"compiler": args.compiler}
    mixed = torch.compile(model, backend="fxcast", options=options, fullgraph=True)

    print(f"Training on {SHORTEST} to {LONGEST} letters a row ({device}). The first step compiles.")
    results = {
        "fxcast float16": train(mixed, text, args.steps, "fxcast"),
        "eager float32": train(baseline, text, args.steps, "float32"),
    }
    print(fxcast.report())
    print(f"\n{'':16}{'loss':>8}{'ms a step':>12}")
    for name, (loss, seconds) in results.items():
        print(f"{name:16}{loss:8.4f}{seconds * 1000:12.1f}")


if __name__ == "__main__":
    main()
