"""From NaN to a policy file: flan-t5-small in float16.

    python examples/calibrate.py --output policy.json

Needs `transformers`, and downloads the model (310 MB).
"""

import argparse
import time

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import fxcast

CALIBRATION = ("Summarize: the cat sat on the mat.", "A cat sat.")
HELD_OUT = ("Is this review positive? The film was a waste of time.", "No, it is negative.")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--output", default="policy.json", help="where to save the policy")
    options = parser.parse_args(argv)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(options.model).eval()

    def batch(prompt, answer):
        return {**tokenizer(prompt, text_target=answer, return_tensors="pt"), "use_cache": False}

    print("1. What does float16 break?\n")
    print(fxcast.compare(model, batch(*CALIBRATION)))

    print("\n2. Calibrate on that prompt.\n", flush=True)
    start = time.perf_counter()
    fxcast.calibrate(model, [batch(*CALIBRATION)]).save(options.output)
    print(f"Saved {options.output} after {time.perf_counter() - start:.0f} s:")
    with open(options.output, encoding="utf-8") as file:
        print(file.read())

    print("3. Use the policy on another prompt.\n")
    policy = fxcast.Policy.load(options.output)
    # "eager" keeps every rounding, as a GPU's half kernels do. Leave it out to use Inductor.
    settings = {"policy": policy, "compiler": "eager"}
    compiled = torch.compile(model, backend="fxcast", options=settings)
    with torch.no_grad():
        expected, actual = (run(**batch(*HELD_OUT)).logits for run in (model, compiled))
    print(f"error of the logits: {(actual - expected).norm() / expected.norm():.1e}")
    print(f"matmul FLOPs in half: {fxcast.report().half_flops_share:.1%}")


if __name__ == "__main__":
    main()
