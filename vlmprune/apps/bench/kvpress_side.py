"""Runs in kvpress's own environment, so it imports nothing from vlmprune. JSON in, and JSON out."""

import json
import random
import sys
import time
from contextlib import nullcontext, redirect_stdout
from copy import deepcopy
from typing import Any

import torch


def measure(job: dict[str, Any]) -> dict[str, dict[str, list[float]]]:
    import kvpress
    from transformers import AutoConfig, AutoModelForCausalLM

    device, ratio = torch.device(job["device"]), 1 - job["share"]
    with device:
        config = AutoConfig.for_model(**job["decoder"])
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, job["dtype"])).eval()
        ids = torch.randint(config.vocab_size, (1, job["tokens"]))
    presses = {
        "stock": None,
        "short": None,
        "SnapKV": kvpress.SnapKVPress(ratio, window_size=32),
        "StreamingLLM": kvpress.StreamingLLMPress(ratio),
        **({"ObservedAttention": kvpress.ObservedAttentionPress(ratio)} if job["eager"] else {}),
    }
    caches = {}

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def prefill(name: str) -> float:
        press = presses[name]
        model.set_attn_implementation("eager" if name == "ObservedAttention" else "sdpa")
        with nullcontext() if press is None else press(model):
            began = now()
            prompt = ids[:, : int(job["tokens"] * job["share"])] if name == "short" else ids
            caches[name] = model(prompt, use_cache=True, logits_to_keep=1).past_key_values
            return now() - began

    def decode(name: str) -> float:
        model.set_attn_implementation("sdpa")
        cache, marks = deepcopy(caches[name]), []
        for step in range(job["decode_tokens"] + 1):
            model(ids[:, :1], past_key_values=cache, position_ids=ids.new_tensor([[job["tokens"] + step]]))
            marks.append(now())
        return (marks[-1] - marks[0]) / (len(marks) - 1)

    results: dict[str, dict[str, list[float]]] = {}
    for trial, rounds in ((prefill, job["rounds"]), (decode, job["decode_rounds"])):
        seconds: dict[str, list[float]] = {name: [] for name in presses}
        for _ in range(rounds + 1):
            for name in random.sample(list(presses), len(presses)):
                seconds[name].append(trial(name))
        results[trial.__name__] = {name: values[1:] for name, values in seconds.items()}
    return results


if __name__ == "__main__":
    with torch.no_grad(), redirect_stdout(sys.stderr):
        measured = measure(json.load(sys.stdin))
    json.dump(measured, sys.stdout)
