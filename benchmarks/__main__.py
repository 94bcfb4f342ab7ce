"""Time fxcast against its fastest peers, or show the results of earlier runs."""

import argparse
import gc
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import chart, machine, placement, results, rows, tables
from benchmarks.results import Result
from benchmarks.timing import FULL, QUICK, WARM_UP, Effort


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help="names or globs, such as 'gru-*'; by default every row")
    add("--list", action="store_true", help="print the names of the rows, and stop")
    add("--device", choices=list(rows.ROWS), default="cpu")
    add("--quick", action="store_true", help="check that the rows run and agree, without Inductor")
    add("--warm-up", action="store_true", help="the same with Inductor, to fill its disk cache")
    add("--max-latency", type=float, metavar="NS", help="time only while two cores are this close")
    add("--json", type=Path, metavar="FILE", help="add each result to this file once it is known")
    add("--load", type=Path, metavar="FILE", action="append", help="run nothing; may be repeated")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios, as .svg or .png")
    add("--docs", type=Path, metavar="FILE", help="replace the tables of this Markdown page")
    return parser


def _measure(row: rows.Row, device: str, effort: Effort) -> Result:
    torch.compiler.reset()
    gc.collect()
    torch.manual_seed(0)
    description = machine.describe(device)
    result: Result = {"name": row.name, "device": device, "machine": description, "notes": []}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Running SRU on CPU")
            # torch never flattens a bfloat16 model.
            warnings.filterwarnings("ignore", "RNN module weights are not", module="torch")
            result |= row.measure(device, effort)
    except machine.Unsupported as error:
        result["notes"] = [f"skipped: {error}"]
    except ImportError as error:
        result["notes"] = [f"skipped: {error}. Install the `benchmarks` extra"]
    except Exception as error:
        tqdm.write(traceback.format_exc(), file=sys.stderr)
        result |= {"failed": True, "notes": [f"failed: {error!r:.300}"]}
    if effort.max_latency is not None:
        result["machine"] += f", cores within {effort.max_latency:g} ns"
    if effort.rounds < FULL.rounds:
        result["machine"] += ", unrepeated (these times mean nothing)"
    return result


def _run(args: argparse.Namespace) -> Iterator[Result]:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no CUDA device. Leave out --device to time the CPU")
    table = rows.ROWS[args.device]
    chosen = rows.select([row.name for row in table], args.rows)
    effort = QUICK if args.quick else WARM_UP if args.warm_up else FULL
    if args.max_latency is not None:
        effort = effort._replace(max_latency=args.max_latency)
        placement.wait_for(args.max_latency)  # Or every row would wait in vain.
    if args.json:
        results.save(args.json, [])  # A bad path should fail before the first row, not after it.
    with tqdm([row for row in table if row.name in chosen], unit="row") as progress:
        for row in progress:
            progress.set_description(row.name)
            result = _measure(row, args.device, effort)
            progress.write(tables.line(result), file=sys.stderr)
            yield result


def _loaded(args: argparse.Namespace) -> list[Result]:
    merged = results.merge(result for path in args.load for result in results.load(path))
    chosen = rows.select([result["name"] for result in merged], args.rows)
    return [result for result in merged if result["name"] in chosen]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a row failed or fell back. A missed target is a result, not a failure."""
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args.list:
        print("\n".join(row.name for row in rows.ROWS[args.device]))
        return 0
    found = []
    try:
        for result in _loaded(args) if args.load else _run(args):
            found.append(result)
            if args.json:
                results.save(args.json, [result])
        print(tables.markdown(found))
        if args.docs:
            tables.update_page(args.docs, found)
        if args.chart:
            chart.draw(args.chart, found)
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    return int(any(result.get("failed") for result in found))


if __name__ == "__main__":
    sys.exit(main())
