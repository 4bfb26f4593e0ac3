"""`python -m vlmprune.bench`: the figures in docs/benchmarks.md."""

import argparse

import torch
import transformers

from vlmprune.bench.suites import SUITES
from vlmprune.bench.synthetic import Shape
from vlmprune.cli.arguments import add_device_arguments, positive
from vlmprune.cli.output import table
from vlmprune.errors import VLMPruneError
from vlmprune.loading import pick_device, pick_dtype


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vlmprune.bench", allow_abbrev=False)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument(
        "--width", type=int, choices=[64, 512, 1024, 2048, 4096], default=512, help="4096 is 7B's"
    )
    parser.add_argument("--rounds", type=positive, default=7, help="short trials get three times as many")
    add_device_arguments(parser)
    arguments = parser.parse_args()
    try:
        device = pick_device(arguments.device)
        shape = Shape(arguments.width, device, pick_dtype(arguments.dtype, device))
    except VLMPruneError as error:
        parser.error(str(error))
    if device.type not in ("cpu", "cuda"):
        parser.error(f"peak memory cannot be measured on {device.type}: pass --device cpu or cuda")
    print(
        f"width {shape.width}, {device}, {shape.dtype}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    for title, rows in SUITES[arguments.suite](shape, arguments.rounds):
        print(f"\n{title}\n{table(rows)}", flush=True)


if __name__ == "__main__":
    main()
