"""Assembling the server around a loaded model."""

from typing import Any

import psutil
import torch

from vlmprune.plan.plan import Plan
from vlmprune.serving.local.app import build_app
from vlmprune.serving.local.auditor import Auditor
from vlmprune.serving.local.connections import Admission
from vlmprune.serving.local.media import Media
from vlmprune.serving.local.metrics import Metrics
from vlmprune.serving.local.prepare import Preparer
from vlmprune.serving.local.runner import Runner
from vlmprune.serving.local.scheduler import Scheduler

MEGABYTE = 10**6
CPU_REUSE_MB = 512


def server_for(
    model: Any,
    processor: Any,
    plan: Plan | None,
    name: str,
    media: Media,
    *,
    audit: float,
    max_batch: int,
    max_queue: int,
    cache_mb: int | None,
    reuse_mb: int | None,
) -> Any:
    """The ASGI app. The keywords are the options of `vlmprune serve`. The `plan` must be fitted."""
    is_cuda = model.device.type == "cuda"
    free = (
        torch.cuda.mem_get_info(model.device)[0] if is_cuda else psutil.virtual_memory().available
    ) // MEGABYTE
    if reuse_mb is None:
        reuse_mb = free // 8 if is_cuda else min(free // 8, CPU_REUSE_MB)
    runner = Runner(model, processor, plan, reuse_mb * MEGABYTE)
    metrics = Metrics()
    scheduler = Scheduler(
        runner, metrics, Auditor(audit, metrics), max_batch, (cache_mb or free // 2) * MEGABYTE
    )
    admission = Admission(max_batch + max_queue, media.most_bytes)
    return build_app(Preparer(runner, media, name), scheduler, admission)
