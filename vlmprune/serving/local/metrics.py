"""What `/metrics` shows to Prometheus."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from vlmprune.serving.local.job import Job

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter(
            "requests", "Chat requests by HTTP status; 499 is a disconnect", "status"
        )
        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token")
        self.duration = self._histogram("request_duration_seconds", "From arrival to the last token")
        self.batch_size = self._histogram(
            "batch_size", "Answers in each decode step", (1, 2, 4, 8, 16, 32, 64)
        )
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in the prompts that were answered")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens whose work was reused")
        self.completion_tokens = self._counter("completion_tokens", "Tokens in the answers")
        self.image_tokens = self._counter("image_tokens", "Image tokens before pruning")
        self.removed_tokens = self._counter("image_tokens_removed", "Image tokens that the plan removed")
        self.drafted_tokens = self._counter("drafted_tokens", "Drafted tokens that the model checked")
        self.accepted_tokens = self._counter("accepted_tokens", "Drafted tokens that the model accepted")
        self.audits = self._counter("audits", "Audits by their result", "result")
        for result in ("same", "changed", "skipped"):
            self.audits.labels(result)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="vlmprune", registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
        return Histogram(name, meaning, namespace="vlmprune", registry=self.registry, buckets=buckets)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(name, meaning, namespace="vlmprune", registry=self.registry).set_function(read)

    def count(self, job: Job) -> None:
        """Add a job whose answers have all ended."""
        report = job.report
        assert report is not None and report.drafts is not None
        self.duration.observe(time.monotonic() - job.arrival)
        self.prompt_tokens.inc(job.prompt_tokens)
        self.cached_tokens.inc(job.cached_tokens)
        self.completion_tokens.inc(sum(len(x.tokens) for x in job.choices))
        self.image_tokens.inc(report.image_tokens_in)
        self.removed_tokens.inc(report.image_tokens_in - report.image_tokens_out)
        self.drafted_tokens.inc(report.drafts.accepted_tokens + report.drafts.rejected_tokens)
        self.accepted_tokens.inc(report.drafts.accepted_tokens)
