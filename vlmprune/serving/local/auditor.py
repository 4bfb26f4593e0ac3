"""Choosing the answers that are checked against the unpruned model, and counting those that differ."""

import hashlib
import logging
from collections import deque
from dataclasses import replace
from typing import Any

from vlmprune.engine.hf.batching import Batcher
from vlmprune.errors import first_line
from vlmprune.measure.audit import AuditTally, is_audited
from vlmprune.serving.local.job import Job
from vlmprune.serving.local.metrics import Metrics

MOST_WAITING = 16  # each holds its request's pixels, so on a busy server further audits are skipped
IDLE_SECONDS = 0.5  # since the last request, before an audit starts
LOG = logging.getLogger("uvicorn.error")


class Auditor:
    def __init__(self, share: float, metrics: Metrics) -> None:
        self.share, self.metrics, self.tally, self.skipped = share, metrics, AuditTally(), 0
        self.waiting: deque[tuple[Job, list[int]]] = deque()  # with the tokens that were served

    def choose(self, job: Job) -> None:
        """Keep the inputs of a job that is to be audited. A sampled answer never is: it differs anyway."""
        identity = hashlib.sha256(job.key.tokens.tobytes()).hexdigest()
        if not job.sampling["do_sample"] and is_audited(self.share, identity):
            job.audit_inputs = job.inputs

    def offer(self, job: Job) -> None:
        if job.audit_inputs is None:
            return
        if len(self.waiting) >= MOST_WAITING:
            self._skip()
        else:
            own = replace(job, inputs=job.audit_inputs, notify=lambda job: None, choices=[], continuations=[])
            self.waiting.append((own, job.choices[0].tokens))

    def next_job(self, batcher: Batcher) -> Job:
        """The same request, with the answer that was served as its prediction."""
        job, served = self.waiting[0]
        drafters = batcher.drafters(served, 1)
        return replace(
            job, prediction=served, drafters=drafters, choices=[], continuations=[], deltas=[], notes=[]
        )

    def record(self, job: Job) -> None:
        if job.error is not None:
            self._skip()
            LOG.error("The audit of request %s failed: %s", job.name, first_line(job.error))
        else:
            served, unpruned = map(job.decoder.text, (job.prediction, job.choices[0].tokens))
            self.tally.add(served, unpruned)
            result = "same" if served == unpruned else "changed"
            self.metrics.audits.labels(result).inc()
            LOG.info(
                "Audit of request %s: %s. %s", job.name, result, self.tally
            )  # the answers are the client's
        self.waiting.popleft()

    def _skip(self) -> None:
        self.skipped += 1
        self.metrics.audits.labels("skipped").inc()

    def summary(self) -> dict[str, Any]:
        return self.tally.to_dict() | {"waiting": len(self.waiting), "skipped": self.skipped}
