"""What a task will need, checked before any generation: lmms-eval asks for some of it only afterwards."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from huggingface_hub import get_token

from vlmprune.errors import InputError

JAVA_METRICS = re.compile(r"_(Bleu_\d|METEOR|ROUGE_L|CIDEr|SPICE)$")
JUDGE_METRICS = re.compile(r"gpt|judge", re.IGNORECASE)


def metric_names(metric_list: Sequence[Mapping[str, Any]] | None) -> list[str]:
    return [getattr(item["metric"], "__name__", str(item["metric"])) for item in metric_list or []]


def check_scoring(task: str, metric_list: Sequence[Mapping[str, Any]] | None) -> None:
    names = metric_names(metric_list)
    if any(map(JAVA_METRICS.search, names)) and shutil.which("java") is None:
        raise InputError(f"task {task} scores captions with Java, and `java` is not on the PATH")
    key = "AZURE_API_KEY" if os.environ.get("API_TYPE") == "azure" else "OPENAI_API_KEY"
    if any(map(JUDGE_METRICS.search, names)) and not os.environ.get(key):
        raise InputError(f"task {task} is scored by a judge model: set {key}")


def check_login(task: str, config: Mapping[str, Any]) -> None:
    if (config.get("dataset_kwargs") or {}).get("token") is True and get_token() is None:
        raise InputError(
            f"task {task} needs a Hugging Face login for its data: run `hf auth login`, or set HF_TOKEN"
        )
