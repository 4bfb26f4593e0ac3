"""The server without its HTTP layer and its thread, so that a test decides when each request arrives."""

import base64
import io
import json
from functools import cache

from PIL import Image

from vlmprune.io.chat import Turn, chat_inputs
from vlmprune.models import family_of
from vlmprune.plan.plan import plan_for_call
from vlmprune.serving.local.auditor import Auditor
from vlmprune.serving.local.media import Media
from vlmprune.serving.local.metrics import Metrics
from vlmprune.serving.local.prepare import Preparer
from vlmprune.serving.local.responses import Reply
from vlmprune.serving.local.runner import Runner
from vlmprune.serving.local.scheduler import Scheduler


@cache
def picture(number, size=(300, 200)):
    extent = -2 + number / 9, -1, 1, 1 - number / 11
    return Image.effect_mandelbrot(size, extent, 9 + number).convert("RGB")


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_url(content, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def as_messages(turns):
    """The user and the assistant take turns. Each turn is a list of texts and images."""

    def part(x):
        if isinstance(x, str):
            return {"type": "text", "text": x}
        return {"type": "image_url", "image_url": {"url": data_url(encoded(x))}}

    return [{"role": ("user", "assistant")[i % 2], "content": [*map(part, x)]} for i, x in enumerate(turns)]


def solo(model, processor, turns, tokens, **settings):
    """The oracle: `generate` on the whole conversation. It returns the answer's tokens and raw logits."""
    chat = tuple(Turn(("user", "assistant")[i % 2], tuple(x)) for i, x in enumerate(turns))
    inputs = chat_inputs(processor, model.config, [chat])
    output = model.generate(
        **inputs, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **settings
    )
    return output.sequences[0, inputs["input_ids"].shape[1] :].tolist(), [x[0] for x in output.logits]


class Stepped:
    def __init__(self, model, processor, plan="exact", answers=16, memory=10**9, reuse=10**8, audit=0):
        family = family_of(model)
        plan = plan_for_call(plan).fitted(family, len(family(model).decoder.layers), model.config)
        self.runner, metrics = Runner(model, processor, plan, reuse), Metrics()
        self.scheduler = Scheduler(self.runner, metrics, Auditor(audit, metrics), answers, memory)
        self.preparer = Preparer(self.runner, Media(10**7, 4), "tiny")

    def submit(self, turns, api_key="", **fields):
        body = bytearray(json.dumps({"messages": as_messages(turns), **fields}).encode())
        job = self.preparer.job(self.preparer.check(body), "job", api_key)
        self.scheduler.submit(job)
        return job

    def advance(self, steps=10**6):
        for _ in range(steps):
            if not self.scheduler.waiting and not self.scheduler.running:
                break
            self.scheduler.advance()

    def answer(self, turns, **fields):
        job = self.submit(turns, **fields)
        self.advance()
        return job


def response(job):
    if job.error is not None:
        raise job.error
    return Reply(job, "tiny", shows_pruning=True).whole(job.deltas)


def content(job, choice=0):
    return response(job)["choices"][choice]["message"]["content"]
