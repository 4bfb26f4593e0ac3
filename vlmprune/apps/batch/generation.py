"""Generating the answers of one batch: of several pages, or of several prompts about one page."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any

from vlmprune.api import CACHE_KEYWORD, last_report, prompt_prefix, pruned
from vlmprune.apps.batch.job import Job
from vlmprune.apps.batch.loader import Loader, Opened
from vlmprune.errors import InputError, first_line, warn
from vlmprune.io.answers import Answer, Decoder
from vlmprune.io.chat import placed
from vlmprune.io.loading.devices import is_out_of_memory
from vlmprune.io.schema import Constraint, parsed
from vlmprune.io.stopping import Stopping
from vlmprune.measure.audit import is_audited
from vlmprune.measure.encoder_cache import EncoderCache
from vlmprune.measure.unmatched import unmatched_passages
from vlmprune.models import family_of
from vlmprune.report import Report


class Generator:
    def __init__(self, model: Any, job: Job, loader: Loader, decoder: Decoder, schema_tokenizer: Any) -> None:
        self.model, self.job, self.loader, self.decoder = model, job, loader, decoder
        self.schema_tokenizer = schema_tokenizer
        self.family = family_of(model)(model, loader.checkpoint.processor)

    def answer_pages(self, pages: Sequence[Opened], inputs: Any) -> None:
        with self._under_plan():
            self._answer(pages, inputs)
        self._audit(pages)

    def answer_prompts(self, questions: Sequence[Opened], inputs: Any) -> None:
        """`inputs` are for the first. Only work that no prompt can affect is shared, so no answer changes."""
        model, plan, features = self.model, self.job.plan, EncoderCache(self.family)
        others = (self.loader.inputs_like(inputs, questions[0], question) for question in questions[1:])
        requests = [inputs, *(placed(x, model.device, model.dtype) for x in others)]
        shared = self._shared_length(requests)
        with nullcontext() if shared else features.replaying(inputs, plan), self._under_plan():
            prefix = prompt_prefix(model, inputs, shared) if shared else None
            for question, request in zip(questions, requests, strict=True):
                if prefix is None:
                    self._answer([question], request)
                else:
                    text = {
                        x: value for x, value in request.items() if x.endswith(("_ids", "attention_mask"))
                    }
                    text.pop("pixel_attention_mask", None)
                    self._answer([question], text, prefix.report, **{CACHE_KEYWORD: prefix.fork()})
        del prefix, requests  # to free their memory
        self._audit(questions)

    def _shared_length(self, requests: Sequence[Any]) -> int:
        """The tokens at the start of these prompts that are prefilled once for all of them, or 0."""
        if self.job.plan is None:
            return 0
        first, *_ = prompts = [x["input_ids"][0].tolist() for x in requests]
        images_end = self.family.prefix_length(requests[0])
        end = self.job.plan.shared_length(first, images_end, self.family.token_ids.values())
        return end if all(len(x) > end and x[:end] == first[:end] for x in prompts) else 0

    def _under_plan(self) -> AbstractContextManager[Any]:
        plan, processor = self.job.plan, self.loader.checkpoint.processor
        return nullcontext() if plan is None else pruned(self.model, plan.methods, processor=processor)

    def _answer(
        self, pages: Sequence[Opened], inputs: Any, prefix: Report | None = None, **settings: Any
    ) -> None:
        """If the images came from a shared prefix, `prefix` is its report."""
        plan, page_prompt = self.job.plan, self.loader.checkpoint.page_prompt
        if plan is not None and not plan.evicts_while_decoding and any(page.text for page in pages):
            settings["prediction"] = [page.text for page in pages]
        answers = self._generate(inputs, **settings)
        for page, answer, work in zip(pages, answers, self._work(inputs, prefix), strict=True):
            page.result, page.tokens = answer.to_dict() | work, answer.tokens
            page.result["flags"] += ["blank"] * page.is_blank
            if self.job.schema is not None:
                page.result |= {} if answer.flags else parsed(answer.text)
            elif page.layer and (
                found := unmatched_passages(answer.text, page.layer, page.page.prompt, page_prompt)
            ):
                page.result["flags"].append("unmatched")
                page.result["unmatched"] = found

    def _generate(self, inputs: Any, **settings: Any) -> list[Answer]:
        job, (rows, width) = self.job, inputs["input_ids"].shape
        stopping = Stopping(self.decoder, self.model.config, inputs, job.max_new_tokens, job.stops_loops)
        if job.schema is not None:
            constraint = Constraint(job.schema, self.schema_tokenizer, rows, width, stopping.stopped)
            settings |= {"logits_processor": [constraint], "num_beams": 1}
        settings |= {"do_sample": False, "return_dict_in_generate": False}
        answers = stopping.answers(self.model.generate(**inputs, **stopping.settings(), **settings))
        if job.schema is None:
            return answers
        # A schema leaves no room for reasoning, even if the template has opened one.
        return [replace(x, text=self.decoder.text(x.tokens), reasoning="") for x in answers]

    def _audit(self, pages: Sequence[Opened]) -> None:
        for page in pages:
            if not is_audited(self.job.audit, page.sha256, page.page.number, page.page.prompt):
                continue
            try:
                unpruned = self._unpruned_answer(page)
            except (InputError, RuntimeError, MemoryError) as error:  # it may fit in memory only when pruned
                if not isinstance(error, InputError) and not is_out_of_memory(error):
                    raise
                page.warnings.append(f"its audit failed: {first_line(error)}")
                warn(f"{page.page.file}, page {page.page.number}: {page.warnings[-1]}")
            else:
                page.result["audit"] = {"same": unpruned == page.result["answer"], "answer": unpruned}

    def _unpruned_answer(self, page: Opened) -> str:
        """The plan's answer is the prediction, so a few passes suffice if the two agree."""
        model = self.model
        inputs = placed(self.loader.inputs([page]), model.device, model.dtype)
        with pruned(model, "exact", processor=self.loader.checkpoint.processor):
            return self._generate(inputs, prediction=[list(page.tokens)])[0].text

    def _work(self, inputs: Any, prefix: Report | None) -> list[dict[str, Any]]:
        """For each row: its image tokens before and after the plan, the encoder's work, and any notes."""
        if self.job.plan is None:
            marks = set(self.family.token_ids.values())
            counts = [sum(token in marks for token in row) for row in inputs["input_ids"].tolist()]
            return [{"image_tokens_in": count, "image_tokens_out": count} for count in counts]
        report = prefix or last_report(self.model)
        notes = list(report.notes)
        if report.reason:
            warn(f"the plan removed nothing from a batch: {report.reason}")
            notes.append(f"the plan removed nothing: {report.reason}")
        return [
            {
                "image_tokens_in": sum(image.tokens for image in row.images),
                "image_tokens_out": sum(len(image.kept_indices) for image in row.images),
                **({"encoder": asdict(row.encoder)} if row.encoder else {}),
                **({"notes": notes} if notes else {}),
            }
            for row in report.rows
        ]
