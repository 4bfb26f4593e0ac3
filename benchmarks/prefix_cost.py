"""What it costs to compress an image before its question is known. Needs the eval extra.

python benchmarks/prefix_cost.py questions.jsonl --limit 40
"""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch

from vlmprune import VLMPruneWarning, image_prefix, open_picture, pruned
from vlmprune.apps.cli.arguments import DEFAULT_MODEL
from vlmprune.apps.evaluate.tasks.metrics import METRICS
from vlmprune.apps.evaluate.tasks.rows import read_rows
from vlmprune.io.loading import Checkpoint
from vlmprune.measure.encoder_cache import DiskEncoderCache
from vlmprune.measure.keys import model_fingerprint

PROMPT = (
    "Answer with as few words as possible. Give a number as digits, with no unit and no full stop.\n"
    "Question: "
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--limit", type=int, default=50)
    parser.add_argument("--budget", type=int, default=180)
    parser.add_argument("--cache-dir", type=Path, default=Path("vlmprune-eval/encoded"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", VLMPruneWarning)
    checkpoint = Checkpoint.open(DEFAULT_MODEL, longest_edge=1024)
    model = checkpoint.load(torch.device("cpu"), torch.float32)
    features = DiskEncoderCache(checkpoint.family(model), [], arguments.cache_dir, model_fingerprint(model))

    scores = defaultdict(list)
    for row in read_rows(arguments.questions, limit=arguments.limit)[: arguments.limit]:
        inputs = checkpoint.inputs([open_picture(path) for path in row.images], PROMPT + row.question)
        for method in ("snapkv", "lookm"):
            with features.replaying(inputs), pruned(model, method, budget=arguments.budget):
                for when, cache in (
                    ("with the question", None),
                    ("before it", image_prefix(model, **inputs)),
                ):
                    tokens = model.generate(**inputs, past_key_values=cache, max_new_tokens=16)
                    answer = checkpoint.processor.decode(
                        tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
                    )
                    scores[method, when].append(METRICS[row.metric].score(answer, row.answers))
    for (method, when), values in scores.items():
        print(f"{method}, compressed {when}: {100 * fmean(values):.0f}")


if __name__ == "__main__":
    main()
