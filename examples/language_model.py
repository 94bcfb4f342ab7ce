"""Train a character language model through fxcast, then in float32, and compare the two.

Both runs start from the same weights and see the same batches.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import fxcast

LENGTH, BATCH, SIZE, LAYERS = 32, 32, 256, 2


class CellLoop(nn.Module):
    """Stacked cells, called once a step. fxcast rolls the loop up into one op a layer."""

    def __init__(self, cell):
        super().__init__()
        self.cells = nn.ModuleList(cell(SIZE, SIZE) for _ in range(LAYERS))

    def forward(self, input):
        states, outputs = [None] * LAYERS, []
        for hidden in input:
            for layer, cell in enumerate(self.cells):
                states[layer] = state = cell(hidden, states[layer])
                hidden = state[0] if isinstance(state, tuple) else state
            outputs.append(hidden)
        return torch.stack(outputs), states


# Each model, and the training steps that take it about two minutes on two cores.
MODELS = {
    "sru": (lambda: fxcast.nn.SRU(SIZE, SIZE, LAYERS), 1200),
    "lstm-cell": (lambda: CellLoop(nn.LSTMCell), 400),
    "gru-cell": (lambda: CellLoop(nn.GRUCell), 500),
    "lstm": (lambda: nn.LSTM(SIZE, SIZE, LAYERS), 500),
    "gru": (lambda: nn.GRU(SIZE, SIZE, LAYERS), 600),
}


class LanguageModel(nn.Module):
    def __init__(self, recurrent, characters):
        super().__init__()
        self.embedding = nn.Embedding(characters, SIZE)
        self.recurrent = recurrent
        self.decoder = nn.Linear(SIZE, characters)

    def forward(self, window):
        """The loss of predicting each next character of `window[LENGTH + 1, BATCH]`."""
        hidden, _ = self.recurrent(self.embedding(window[:-1]))
        return F.cross_entropy(self.decoder(hidden).flatten(0, 1), window[1:].flatten())


def train(model, text, steps, label):
    """Return the mean loss of the last tenth of the steps, and the median seconds a step."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    generator = torch.Generator().manual_seed(0)
    losses, seconds = [], []
    for _ in (progress := tqdm(range(steps), desc=label)):
        starts = torch.randint(len(text) - LENGTH, (BATCH,), generator=generator)
        window = text[starts + torch.arange(LENGTH + 1)[:, None]]
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(window)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return statistics.fmean(losses[-max(steps // 10, 1) :]), statistics.median(seconds)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="sru")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    parser.add_argument("--steps", type=int, help="default: about two minutes on two cores")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--compiler", default="inductor", help="aot_eager starts sooner")
    args = parser.parse_args(argv)
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    try:
        text = args.text.read_text("utf-8", "replace") if args.text else "".join(topics.values())
    except OSError as error:
        parser.error(f"cannot read {args.text}: {error.strerror}")
    if len(text) <= LENGTH:
        parser.error(f"{args.text} has {len(text)} characters; training needs {LENGTH + 1} or more")
    return args, text


def main(argv=None):
    args, text = parse_arguments(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True  # On a GPU, time the routes and keep the fastest.
    ids = {character: index for index, character in enumerate(sorted(set(text)))}
    text = torch.tensor([ids[character] for character in text], device=device)
    build, default_steps = MODELS[args.model]
    steps = args.steps or default_steps

    torch.manual_seed(0)
    model = LanguageModel(build(), len(ids))
    baseline = copy.deepcopy(model).to(device)
    options = {"dtype": args.dtype, "compiler": args.compiler}
    mixed = torch.compile(model.to(device), backend="fxcast", options=options, fullgraph=True)

    print(f"Training {args.model} on {len(text):,} characters ({device}). The first step compiles.")
    results = {
        f"fxcast {args.dtype}": train(mixed, text, steps, "fxcast"),
        "eager float32": train(baseline, text, steps, "float32"),
    }
    print(fxcast.report())
    print(f"\n{'':16}{'loss':>8}{'ms a step':>12}")
    for name, (loss, seconds) in results.items():
        print(f"{name:16}{loss:8.4f}{seconds * 1000:12.1f}")


if __name__ == "__main__":
    main()
