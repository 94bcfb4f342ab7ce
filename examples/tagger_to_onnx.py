"""Train a tagger that puts the spaces back into text, and run it on ONNX Runtime.

A packed bidirectional LSTM tags each letter that ends a word. The text is Python's help topics.
The ONNX file has half weights, and takes any length and batch.

Needs `onnx`, `onnxscript` and `onnxruntime`.
"""

import argparse
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import onnxruntime
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from tqdm import tqdm

import fxcast

BATCH, HELD_OUT, PADDING = 32, 256, -100


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(26, 64)
        self.lstm = nn.LSTM(64, 192, bidirectional=True)
        self.head = nn.Linear(2 * 192, 2)

    def forward(self, letters, lengths):
        packed = pack_padded_sequence(self.embedding(letters), lengths, enforce_sorted=False)
        hidden, _ = pad_packed_sequence(self.lstm(packed)[0], total_length=letters.shape[0])
        return self.head(hidden)


def load_lines():
    """Each as a list of words, shuffled."""
    lines = "".join(topics.values()).lower().splitlines()
    words = sorted({tuple(re.findall("[a-z]+", line)[:8]) for line in lines})
    random.Random(0).shuffle(words)
    return [line for line in words if len(line) >= 3]


def collate(lines):
    letters = [torch.tensor([ord(x) - ord("a") for x in "".join(line)]) for line in lines]
    tags = [
        torch.tensor([int(place == len(word) - 1) for word in line for place in range(len(word))])
        for line in lines
    ]
    lengths = torch.tensor([len(line) for line in letters])
    return pad_sequence(letters), lengths, pad_sequence(tags, padding_value=PADDING)


def train(model, lines, steps, compiler):
    options = {"compiler": compiler}
    compiled = torch.compile(model, backend="fxcast", options=options, fullgraph=True, dynamic=True)
    optimizer, sampler = torch.optim.Adam(model.parameters(), lr=1e-2), random.Random(0)
    for _ in tqdm(range(steps)):
        letters, lengths, tags = collate(sampler.sample(lines, BATCH))
        optimizer.zero_grad()
        F.cross_entropy(compiled(letters, lengths).flatten(0, 1), tags.flatten()).backward()
        optimizer.step()


def save_as_onnx(model, example, path):
    length, batch = Dim("length"), Dim("batch")
    shapes = {"letters": {0: length, 1: batch}, "lengths": {0: batch}}
    program = fxcast.export(model.eval(), example, dynamic_shapes=shapes, kernels=False)
    torch.onnx.export(program, f=path, dynamic_shapes=shapes, external_data=False, verbose=False)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--compiler", default="inductor", help='"eager" starts much sooner')
    parser.add_argument("--output", type=Path, default=Path("tagger.onnx"))
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    model, lines = Tagger(), load_lines()
    train(model, lines[HELD_OUT:], args.steps, args.compiler)
    save_as_onnx(model, collate(lines[:2])[:2], args.output)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    print(f"{args.output}: {args.output.stat().st_size:,} bytes; float32 weights: {weights:,}")

    letters, lengths, tags = collate(lines[:HELD_OUT])
    session = onnxruntime.InferenceSession(args.output)
    (scores,) = session.run(None, {"letters": letters.numpy(), "lengths": lengths.numpy()})
    found = torch.from_numpy(scores).argmax(-1)
    for name, guess in (("PyTorch", model(letters, lengths).argmax(-1)), ("ONNX Runtime", found)):
        print(f"Accuracy in {name}: {(guess == tags)[tags != PADDING].float().mean():.2%}")
    for index, line in enumerate(lines[:3]):
        tagged = zip("".join(line), found[:, index].tolist(), strict=False)
        print("".join(letter + " " * ends_word for letter, ends_word in tagged))


if __name__ == "__main__":
    main()
