"""A real `vllm serve`, on two tensor-parallel ranks, through the openai client."""

import base64
import io
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from support.pages import blocks, command_lines
from support.served import BANNED, TOKENS, assert_same, checkpoint, on_transformers, requests
from support.server import serving

pytestmark = pytest.mark.filterwarnings("ignore::vlmprune.VLMPruneWarning")
VLLM = Path(sys.executable).with_name("vllm")
SMALL = ["--enforce-eager", "--dtype=float32", "--kv-cache-memory-bytes=100000000"]
PLAN = {"method": "visionzip", "keep": 0.5, "per": "image"}


def part(given):
    if isinstance(given, str):
        return {"type": "text", "text": given}
    given.save(file := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder, log = checkpoint("next-vicuna"), tmp_path_factory.mktemp("vllm") / "log"
    command = [VLLM, "serve", folder, "--host=127.0.0.1", *SMALL, "--tensor-parallel-size=2"]
    command += ["--trust-request-mm-kwargs", "--hf-overrides", json.dumps({"vlmprune": PLAN})]
    settings = {"env": os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, "seconds": 900}
    with log.open("w") as file, serving(command, stdout=file, stderr=file, **settings) as address:
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0, timeout=300)
        assert "under visionzip(k=0, keep=0.5, positions=original, per=image)" in log.read_text()

        def ask(parts, plan=None):
            own = {} if plan is None else {"mm_processor_kwargs": {"vlmprune": plan}}
            response = client.chat.completions.create(
                model=folder,
                messages=[{"role": "user", "content": list(map(part, parts))}],
                max_tokens=TOKENS,
                temperature=0,
                logprobs=True,
                logit_bias=BANNED,
                extra_body={"return_token_ids": True, **own},
            )
            (choice,) = response.choices
            return (
                choice.token_ids,
                [x.logprob for x in choice.logprobs.content],
                response.usage.prompt_tokens,
            )

        yield ask


def test_concurrent_requests_under_the_servers_plan_and_their_own(ask):
    asked = [(parts, own) for parts in requests(0) for own in (None, {"keep": 0.25}, {"method": "ink+novel"})]
    with ThreadPoolExecutor(6) as clients:
        answers = list(clients.map(lambda x: ask(*x), asked))
    for found, (parts, own) in zip(answers, asked, strict=True):
        assert_same(found, on_transformers(checkpoint("next-vicuna"), PLAN | (own or {}), parts))


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("fastv", "cuts within the decoder"),
        ({"keep": -1}, "keep"),
        ({"method": "os.system"}, "unknown method"),
        ({"config": "vlmprune.yaml"}, "cannot name a config"),
        (7, "method must be a name"),
    ],
)
def test_a_bad_plan_gets_a_400_and_the_server_lives_on(ask, plan, message):
    parts = requests(0)[2]
    with pytest.raises(openai.BadRequestError, match=message):
        ask(parts, plan)
    assert_same(ask(parts), on_transformers(checkpoint("next-vicuna"), PLAN, parts))


def test_the_command_in_the_guide():
    ((_, _, text),) = blocks("docs/guides/vllm.md")
    folder, parts = checkpoint("llava"), requests(0)[0]
    _, (_, *arguments) = command_lines(text.replace("llava-hf/llava-1.5-7b-hf", folder))
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with serving([VLLM, *arguments, *SMALL], seconds=900, env=environment) as address:
        response = openai.OpenAI(base_url=f"{address}/v1", api_key="none").chat.completions.create(
            model=folder, messages=[{"role": "user", "content": list(map(part, parts))}], max_tokens=1
        )
    plan = {"method": "divprune", "keep": 0.5, "per": "image"}
    assert response.usage.prompt_tokens == on_transformers(folder, plan, parts)[2]
