"""The `vlmprune` model of lmms-eval."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from lmms_eval.api.instance import GenerationResult
from lmms_eval.api.model import lmms
from lmms_eval.models.model_utils.gen_metrics import log_metrics
from tqdm import tqdm

from vlmprune.api import plan_of, prune
from vlmprune.apps.evaluate.extra import failing_the_run, showing_our_warnings
from vlmprune.apps.evaluate.requests import Prompting, Question, respond
from vlmprune.apps.evaluate.tasks.preflight import check_scoring
from vlmprune.errors import OptionError
from vlmprune.io.load_options import LOAD_OPTIONS, LoadOptions
from vlmprune.io.loading import Checkpoint
from vlmprune.io.loading.processes import join_processes
from vlmprune.io.video import DEFAULT_FRAMES, frame_count
from vlmprune.measure.meter import Meter, check_sizable
from vlmprune.measure.responder import Likelihood, ModelResponder
from vlmprune.plan.options import NO_METHOD, switch, whole_number
from vlmprune.plan.plan import make_plan
from vlmprune.plan.plugins import load_plugin
from vlmprune.plan.saved import find_saved_plan


class _Pair(tuple[float, bool], GenerationResult):
    """lmms-eval 0.7 turns a plain pair into a string, but passes on a result's `text` as it is."""

    def __init__(self, pair: Likelihood) -> None:
        self.text, self.token_counts = tuple(pair), None


class VLMPrune(lmms):
    def __init__(
        self,
        pretrained: Any = None,
        method: str | None = None,
        config: str | None = None,
        longest_edge: int | None = None,
        frames: int = DEFAULT_FRAMES,
        dtype: str = "auto",
        device_map: str | None = None,
        device: str | None = None,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        processor: Any = None,
        plugin: str | None = None,
        tokens: int | None = None,
        system_prompt: str | None = None,
        doc_to_text: bool = False,
        **options: Any,
    ) -> None:
        """`pretrained` is a name, or else a loaded model that comes with its `processor` and its plan.

        Each argument can be given in `--model_args`. `options` are the methods' own, and those of
        `LoadOptions`. With no `method`, the plan saved with the model is used. `tokens` solves `keep` for
        each request, so that it has this many image tokens, averaged over layers.

        Generation, multi-round and log-likelihood tasks work. A likelihood is the answer's mean loss, and
        only the prompt decides which tokens are kept. A task's `stop_sequences`, `seed` and
        `skip_special_tokens` are followed. With several processes, the reported costs are the first one's.
        """
        super().__init__()
        with failing_the_run(), showing_our_warnings():
            size = int(batch_size) if str(batch_size).isdecimal() else batch_size
            self.batch_size = whole_number("batch_size", size, least=1)
            self.frames = frame_count(frames)
            self.prompting = Prompting.of(self.frames, system_prompt, switch("doc_to_text", doc_to_text))
            tokens = None if tokens is None else whole_number("tokens", tokens, least=1)
            if plugin is not None:
                load_plugin(str(plugin))
            if pretrained is None:
                raise OptionError("name the model in --model_args, as pretrained=ID")
            loading = _take_load_options(options)
            if processor is not None and (given := loading.given()):
                raise OptionError(
                    f"{next(iter(given))} is for loading a model by name, and this one is already loaded"
                )
            if processor is None:
                if method is None and config is None and (config := find_saved_plan(str(pretrained))):
                    _say(f"using the plan saved with {pretrained}: {make_plan(None, config, options)}")
                stock = method == NO_METHOD and not options and config is None
                plan = None if stock else make_plan(method, config, options)
                if tokens is not None:
                    check_sizable(plan, options)
                _, target = join_processes(device or "auto")
                checkpoint = Checkpoint.open(str(pretrained), longest_edge, loading)
                checkpoint.processor = self.prompting.templated(checkpoint.processor)
                if plan is not None:
                    checkpoint.check(plan)
                pretrained, processor = (
                    checkpoint.load(target, checkpoint.dtype_for(dtype, target), device_map),
                    checkpoint.processor,
                )
                if plan is not None:
                    prune(pretrained, plan.methods, processor=processor)
            else:
                processor = self.prompting.templated(processor)
                if tokens is not None:
                    check_sizable(plan_of(pretrained), options)
        # Not an attribute of its own: after a run, lmms-eval deletes those that are modules.
        self.meter = Meter(pretrained, tokens)
        self.responder = ModelResponder(pretrained, processor, self.meter)
        self.device = pretrained.device

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return self._respond(requests)

    def generate_until_multi_round(self, requests: Sequence[Any]) -> list[list[str]]:
        return self._respond(requests)

    def loglikelihood(self, requests: Sequence[Any]) -> list[Likelihood]:
        return [_Pair(pair) for pair in self._respond(requests)]

    def _respond(self, requests: Sequence[Any]) -> list[Any]:
        responses: list[Any] = []
        with (
            failing_the_run(),
            showing_our_warnings(),
            tqdm(total=len(requests), disable=self.rank != 0, desc="vlmprune") as progress,
        ):
            self._check_scoring(requests)
            for task, own in groupby(requests, lambda x: x.task_name):
                began = time.perf_counter()
                for batch in self._batches(own):
                    responses += respond(
                        [Question(x, self.task_dict, self.prompting) for x in batch], self.responder
                    )
                    progress.update(len(batch))
                self._log_costs(task, time.perf_counter() - began)
        if cut := self.responder.cut_answers:
            _say(f"{cut} answer(s) reached their task's max_new_tokens, and were cut")
        self.responder.cut_answers = 0
        return responses

    def _batches(self, requests: Iterable[Any]) -> Iterator[list[Any]]:
        for _, group in groupby(requests, self._batch_key):
            alike = list(group)
            yield from (alike[i : i + self.batch_size] for i in range(0, len(alike), self.batch_size))

    def _log_costs(self, task: str, seconds: float) -> None:
        """lmms-eval prints these under its scores, and saves them as the results' `throughput`."""
        generated, costs = self.meter.take()
        log_metrics(
            seconds, generated, generated / seconds, {f"{task}_{name}": x for name, x in costs.items()}
        )
        average, target = costs.get("image_tokens_layer_average", 0), self.meter.tokens
        if target is not None and abs(average - target) > 1:
            _say(
                f"{task} ran at {average:.0f} image tokens, not {target}: some requests have fewer "
                "image tokens than that, or already exceed that average in the layers before k"
            )

    def _batch_key(self, request: Any) -> object:
        return None if request.request_type == "loglikelihood" else Question(request, self.task_dict).settings

    def _check_scoring(self, requests: Sequence[Any]) -> None:
        for request in {request.task_name: request for request in requests}.values():
            if (task := Question(request, self.task_dict).task) is not None:
                check_scoring(request.task_name, task.config.metric_list)


def _take_load_options(options: dict[str, Any]) -> LoadOptions:
    taken = {name: options.pop(name, None) for name in LOAD_OPTIONS}
    flash = options.pop("use_flash_attention_2", False)  # as several of lmms-eval's own models spell it
    if not isinstance(flash, bool):
        raise OptionError(f"use_flash_attention_2 must be true or false, not {flash!r}")
    if flash and taken["attn_implementation"] not in (None, "flash_attention_2"):
        raise OptionError("give attn_implementation or use_flash_attention_2, not both")
    return LoadOptions.among(taken | ({"attn_implementation": "flash_attention_2"} if flash else {}))


def _say(text: str) -> None:
    print(f"vlmprune: {text}", file=sys.stderr)
