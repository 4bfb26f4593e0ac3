"""What each part runs. Only a part's own process imports torch, so that no other holds the GPU."""

import gc
from functools import partial
from pathlib import Path
from typing import Any

from vlmprune.apps.bench.gpu.record import PartRecord
from vlmprune.apps.bench.gpu.supervisor import Step, run_steps
from vlmprune.errors import UnsupportedError

CHECKOUT = Path(__file__).resolve().parents[4]
TESTS = CHECKOUT / "tests" / "conformance" / "test_cuda.py"
# The most telling come first. Compiling 32 layers is slow, so each plan has a part to itself.
PARTS = {
    "tests": "the CUDA tests, but for those of graphs",
    "first-token": "each token method on LLaVA-NeXT-7B, against its FLOP ratio",
    "pages": "a page on Qwen3-VL-8B and Qwen3.5-9B, against the FLOP ratio of encoder and decoder together",
    "decoding": "each cache method on a ragged batch of 8, against its limit",
    "graph-tests": "the tests of CUDA graphs",
    "compiled-snapkv": "compiled decoding over requests of four lengths, on a bounded cache",
    "compiled-fastv": "the same with a token method alone",
    "compiled-h2o": "the same with a method that scores at each step",
    "compiled-stock": "the same for the stock model, on a static cache",
    "prefill": "the first token under each cache and vision method",
    "shapes": "the first token on LLaVA-1.5 and OneVision, in ragged batches, and on 64 frames",
}
TEST_SELECTIONS = {"tests": "not graphs", "graph-tests": "graphs"}


def work(is_rehearsal: bool, record: PartRecord) -> None:
    import torch

    from vlmprune.apps.bench.gpu.steps import Rig
    from vlmprune.io.loading.devices import describe_machine

    if not is_rehearsal and not torch.cuda.is_available():
        raise UnsupportedError("there is no CUDA GPU; --rehearse runs every part on the CPU, at a tiny size")
    gc.freeze()  # or each collection would go through all that has been imported
    rig = Rig(torch.device("cpu" if is_rehearsal else "cuda"), is_rehearsal)
    machine = describe_machine(rig.device, rig.dtype)
    record.check_setup({"hardware": machine["hardware"], "dtype": machine["dtype"]})
    if record.name in TEST_SELECTIONS:
        from vlmprune.apps.bench.gpu.testing import run_tests

        run_tests(record, TESTS, TEST_SELECTIONS[record.name], is_rehearsal)
    else:
        run_steps(record, _steps(record.name, rig))


def _steps(part: str, rig: Any) -> dict[str, Step]:
    from vlmprune.methods import METHODS

    def names(*stages: str) -> list[str]:
        return [name for stage in stages for name, method in METHODS.items() if method.stage == stage]

    if part == "first-token":
        return {name: partial(rig.first_token, name) for name in names("tokens", "auto")}
    if part == "pages":
        return {
            f"{name}, {shape}": partial(rig.first_token, name, shape)
            for shape in ("qwen3-vl", "qwen3.5")
            for name in ("pixelprune", "ink", "auto")
        }
    if part == "decoding":
        return {name: partial(rig.decoding, name) for name in (*names("cache"), "stock")}
    if part == "prefill":
        return {name: partial(rig.first_token, name) for name in names("cache", "vision")}
    if part == "shapes":
        requests = [("llava-next", 4), ("onevision", 1), ("onevision", 4), ("llava-1.5", 1), ("llava-1.5", 4)]
        steps: dict[str, Step] = {
            f"{name}, {shape}, batch {batch}": partial(rig.first_token, name, shape, batch)
            for shape, batch in requests
            for name in ("fastv", "auto", "lookm")
        }
        return {**steps, "auto, llava-1.5, 64 frames": partial(rig.first_token, "auto", "llava-1.5", 1, 64)}
    method = part.removeprefix("compiled-")
    return {method: partial(rig.compiled, method)}
