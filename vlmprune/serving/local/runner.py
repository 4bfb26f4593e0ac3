"""Running one job on the model: its prompt, with any work that can be reused, and the end of its answers."""

from dataclasses import replace
from functools import cached_property
from statistics import mean
from typing import Any

from torch import Tensor

from vlmprune.api import prompt_prefix, prune
from vlmprune.engine.hf.batching import Batcher, Continuation
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.errors import collecting_warnings
from vlmprune.io.answers import end_tokens
from vlmprune.io.chat import placed
from vlmprune.io.schema import Constraint, schema_tokenizer
from vlmprune.methods import Exact
from vlmprune.models import family_of
from vlmprune.models.layers import ATTENTION, describe_layers
from vlmprune.plan.plan import Plan
from vlmprune.report import DraftReport, Report
from vlmprune.serving.local.job import Choice, Job
from vlmprune.serving.local.reuse import LEAST_NEW, Prefix, Reuse
from vlmprune.serving.local.sampling import Adjustments, Processor, Sampler


class Runner:
    def __init__(self, model: Any, processor: Any, plan: Plan | None, reuse_bytes: int) -> None:
        """The `model` is stock, and from now on follows the `plan`, which must be fitted to it.

        With no plan it runs as under `exact`, but never drafts from an answer's own text.
        """
        self.has_plan, plan = plan is not None, plan or Plan(exact=Exact())
        self.model, self.processor, self.plan = model, processor, plan
        self.family = family_of(model)(model, processor)
        self.reuse = Reuse(self.family, plan, reuse_bytes)
        prune(model, "exact", processor=processor)  # this attaches the hooks that an audit needs as well
        prune(model, plan.methods, processor=processor)
        self.ends = end_tokens(processor.tokenizer, model.generation_config)
        self.batcher = Batcher(model, self.ends)
        self.reuse.keeps_caches &= reuse_bytes > 0 and not self.batcher.mixes_tokens
        layers = describe_layers(self.family.decoder)
        self._can_crop = not any(x.slides or x.is_recurrent for x in layers)
        attentions = {
            x: self.family.decoder.layers[x.index].get_submodule(ATTENTION) for x in layers if x.has_keys
        }
        widths = [x.query_width // getattr(own, "num_key_value_groups", 1) for x, own in attentions.items()]
        self.bytes_per_token: int = 2 * sum(widths) * model.dtype.itemsize

    @cached_property
    def schema_tokenizer(self) -> Any:
        return schema_tokenizer(self.processor.tokenizer, self.family.vocabulary_size, self.ends)

    def start(self, job: Job, is_audit: bool = False) -> None:
        """Run the prompt, and choose the first token of each answer. An audit runs the unpruned model."""
        inputs = placed(type(job.inputs)({**job.inputs}), self.model.device, self.model.dtype)
        with collecting_warnings() as warnings:
            if is_audit:
                cache, logits = self.batcher.prefill(inputs, None, pruning="exact")
                job.report = cache.last_report
            else:
                cache, logits = self._prefill(job, inputs)
        job.notes += warnings
        if (obstacle := self.batcher.draft_obstacle(cache)) and job.prediction:
            job.notes.append(
                f"the prediction was not used, and tokens were decoded one at a time: {obstacle}"
            )
        job.uses_prediction = bool(job.prediction) and not obstacle
        drafts = not obstacle and bool(job.prediction or job.schema or (self.has_plan and self.plan.exact))
        for number, own in enumerate([cache, *(cache.fork() for _ in job.drafters[1:])]):
            self._add_choice(job, number, own, drafts).take(logits)

    def _add_choice(self, job: Job, number: int, cache: PrunedCache, drafts: bool) -> Continuation:
        request, forced = job.request, None
        processors: list[Processor] = []
        if job.biases or request.frequency_penalty or request.presence_penalty:
            processors.append(Adjustments(request, job.biases, job.prompt_tokens))
        if job.schema is not None:
            constraint = Constraint(job.schema, self.schema_tokenizer, 1, job.prompt_tokens)
            processors.append(constraint)
            forced = constraint.forced_tokens
        seed = None if request.seed is None else request.seed + number * 0x9E3779B97F4A7C15
        settings = job.sampling | {"max_new_tokens": job.limit}
        choice = Choice(job, number, Sampler(self.model, job.inputs["input_ids"], settings, processors, seed))
        job.choices.append(choice)
        job.continuations.append(
            Continuation(cache, choice, job.limit, job.drafters[number] if drafts else None, forced)
        )
        return job.continuations[-1]

    def _prefill(self, job: Job, inputs: Any) -> tuple[PrunedCache, Tensor]:
        key, reuse = job.key, self.reuse
        prefix = reuse.longest_prefix(key)
        start = 0 if prefix is None else len(prefix.tokens)
        with self.batcher.encoding():
            features, job.cached_tokens = reuse.features(key, inputs, start)
        job.cached_tokens += start
        # Such a cache cannot be cropped back to its images for another question, so it is copied there.
        is_split = reuse.keeps_caches and not self._can_crop and prefix is None
        end = self.plan.shared_length(
            inputs["input_ids"][0].tolist(), key.images_end, self.family.token_ids.values()
        )
        with reuse.replaying(features):
            if is_split and 0 < end <= job.prompt_tokens - LEAST_NEW:
                cache = prompt_prefix(self.model, inputs, end)
                assert cache.last_report is not None
                prefix = Prefix(key, key.tokens[:end], cache, cache.last_report)
                reuse.keep(key, (), cache.fork(), prefix.report)
            cache, logits = self.batcher.prefill(inputs, None if prefix is None else prefix.cache)
        job.report = cache.last_report if prefix is None else self._whole_report(job, cache, prefix)
        return cache, logits

    def _whole_report(self, job: Job, cache: PrunedCache, prefix: Prefix) -> Report:
        """What the plan has done to the whole prompt, and not only to the part that was not stored."""
        state, images = cache.state, int((job.key.tokens < 0).sum())
        seen = [state.tokens_seen(x.index)[0] for x in state.layers]
        return replace(
            prefix.report,
            image_tokens_in=images,
            image_tokens_out=images - len(state.rows[0].gone),
            image_tokens_layer_average=mean(seen) - (state.columns - images),
            flops=sum(x.flops(tokens) for x, tokens in zip(state.layers, seen, strict=True)),
            stock_flops=sum(x.flops(state.columns) for x in state.layers),
        )

    def finish(self, job: Job) -> None:
        """Complete the report of a job whose answers have all ended, and keep its first cache."""
        first = job.continuations[0]
        cache, drafts = self.batcher.close(first), [vars(x.drafts()).values() for x in job.continuations]
        report, last = job.report, cache.last_report
        assert report is not None and last is not None
        self.reuse.keep(job.key, first.answer, cache, report)
        job.report = replace(
            last if self.plan.compressor else report,  # an eviction while decoding changes the notes
            cache_bytes=last.cache_bytes,
            stock_cache_bytes=last.stock_cache_bytes,
            drafts=DraftReport(*map(sum, zip(*drafts, strict=True))),
        )
