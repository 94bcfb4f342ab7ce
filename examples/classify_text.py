"""Tell prose from code, a line at a time, with a packed bidirectional LSTM.

The prose is Python's help topics and the code is from its standard library. Only the letters of a
line are kept, so punctuation gives nothing away. One compiled graph serves every batch, whatever
its lengths, and one more serves evaluation.
"""

import argparse
import ast
import importlib
import inspect
import random
import re
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from tqdm import tqdm

import fxcast

ALPHABET = " abcdefghijklmnopqrstuvwxyz"
MODULES = ["argparse", "difflib", "inspect", "logging", "mailbox", "pickle", "tarfile", "zipfile"]
BATCH, HELD_OUT = 32, 512


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(ALPHABET), 32)
        self.lstm = nn.LSTM(32, 96, bidirectional=True)
        self.head = nn.Linear(2 * 96, 2)

    def forward(self, letters, lengths):
        packed = pack_padded_sequence(self.embedding(letters), lengths, enforce_sorted=False)
        _, (hidden, _) = self.lstm(packed)
        return self.head(torch.cat([hidden[0], hidden[1]], dim=1))


def clean(lines):
    words = {" ".join(re.findall("[a-z]+", line.lower()))[:80] for line in lines}
    return sorted(line for line in words if len(line) >= 10)


def load_examples():
    """As many lines of prose (label 0) as of code (label 1), shuffled."""
    prose = clean(line for line in "".join(topics.values()).splitlines() if line[:1].isalpha())
    sources = (inspect.getsource(importlib.import_module(name)) for name in MODULES)
    # Unparsing drops the comments, and the pattern drops the docstrings.
    source = re.sub(r'(?s)""".*?"""', "", "\n".join(ast.unparse(ast.parse(s)) for s in sources))
    code, shuffler = clean(source.splitlines()), random.Random(0)
    count = min(len(prose), len(code))
    examples = [(line, 0) for line in shuffler.sample(prose, count)]
    examples += [(line, 1) for line in shuffler.sample(code, count)]
    shuffler.shuffle(examples)
    return examples


def collate(examples, device):
    lines = [torch.tensor([ALPHABET.index(letter) for letter in line]) for line, _ in examples]
    lengths = torch.tensor([len(line) for line in lines])
    labels = torch.tensor([label for _, label in examples], device=device)
    letters = pad_sequence(lines).to(device)
    torch._dynamo.maybe_mark_dynamic(letters, 0)
    return letters, lengths, labels


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--compiler", default="inductor", help="aot_eager starts sooner")
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    examples = load_examples()
    held_out, training = examples[:HELD_OUT], examples[HELD_OUT:]

    torch.manual_seed(0)
    options = {"compiler": args.compiler}
    model = torch.compile(
        Classifier().to(device), backend="fxcast", options=options, fullgraph=True
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    sampler = random.Random(0)
    for _ in (progress := tqdm(range(args.steps))):
        letters, lengths, labels = collate(sampler.sample(training, BATCH), device)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(letters, lengths), labels)
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    print(fxcast.report())

    with torch.no_grad():
        letters, lengths, labels = collate(held_out, device)
        accuracy = (model(letters, lengths).argmax(1) == labels).float().mean()
    print(f"\nAccuracy on {HELD_OUT} held-out lines: {accuracy:.1%}")


if __name__ == "__main__":
    main()
