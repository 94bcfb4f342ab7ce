"""Decode text one token at a time. Each weight is cast to half once, however long the text.

    python examples/decode.py "The best way to learn" --tokens 30

Needs `transformers`, and downloads distilgpt2 (350 MB).
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxcast


@torch.inference_mode()
def decode(model, tokens, steps):
    """Extend `tokens` with the likeliest token, `steps` times."""
    unseen, past = tokens, None
    for _ in range(steps):
        output = model(unseen, past_key_values=past, use_cache=True)
        unseen, past = output.logits[:, -1:].argmax(-1), output.past_key_values
        tokens = torch.cat([tokens, unseen], dim=1)
    return tokens


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The best way to learn")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    parser.add_argument("--compiler", default="inductor", help='"eager" starts much sooner')
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
    model = torch.compile(model, backend="fxcast", options={"compiler": args.compiler})

    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids.to(device)
    print(tokenizer.decode(decode(model, prompt, args.tokens)[0]))
    print(fxcast.report())


if __name__ == "__main__":
    main()
