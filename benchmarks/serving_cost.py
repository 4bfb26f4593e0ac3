"""Requests a second from `vllm serve` under a plan, beside a stock server. Run it where vLLM is installed.

python benchmarks/serving_cost.py photos/ --shape llava-1.5-cpu --plan '{"method": "divprune", "keep": 0.5}'
python benchmarks/serving_cost.py photos/ --model HuggingFaceTB/SmolVLM-256M-Instruct -- --max-model-len 2048

What follows `--` goes to both servers. They take turns, on the same images, and neither sees one twice.
"""

import argparse
import base64
import json
import mimetypes
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import openai

from vlmprune.apps.cli.arguments import DEFAULT_MODEL

QUESTION = "What is in this picture?"
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
NO_STATISTICS = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
TEMPLATE = (  # vLLM passes the parts as they are only to a template that loops over them so
    "{% for message in messages %}{% for x in message['content'] %}"
    "{{ x.text if x.type == 'text' else '<image>' }} {% endfor %}{% endfor %}"
)


def save_shape(name: str, folder: str) -> None:
    """A config and a processor, for which vLLM makes up the weights."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    from vlmprune.apps.bench.shapes import IMAGE_ID, SHAPES

    config = SHAPES[name].config()
    config.architectures, config.text_config.max_position_embeddings = ["LlavaForConditionalGeneration"], 4096
    config.save_pretrained(folder)
    words = ["<image>" if i == IMAGE_ID else f"w{i}" for i in range(config.text_config.vocab_size)]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="w3"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(["<image>"])
    side, patch = config.vision_config.image_size, config.vision_config.patch_size
    images = transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    transformers.LlavaProcessor(images, tokenizer, patch, "default", TEMPLATE).save_pretrained(folder)


@contextmanager
def server(model: str, flags: list[str]) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = Path(sys.executable).with_name("vllm")
    command = [program, "serve", model, "--host", "127.0.0.1", "--port", str(port), *flags]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen(command, env=os.environ | LOOPBACK | NO_STATISTICS, stdout=sys.stderr) as process:
        try:
            while not _answers(client):
                if process.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(1)
            yield client
        finally:
            process.terminate()


def _answers(client: openai.OpenAI) -> bool:
    try:
        return bool(client.models.list())
    except openai.APIConnectionError:
        return False


def ask(client: openai.OpenAI, model: str, tokens: int, path: Path) -> tuple[float, int]:
    """The seconds to the first token, and the prompt's tokens."""
    url = f"data:{mimetypes.guess_type(path)[0]};base64,{base64.b64encode(path.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    began = time.perf_counter()
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": content}],
        max_tokens=tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True, "skip_special_tokens": False},
    )
    chunks = [(time.perf_counter() - began, chunk) for chunk in stream]
    first = next(t for t, x in chunks if x.choices and x.choices[0].delta.content)
    return first, chunks[-1][1].usage.prompt_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of distinct JPEG or PNG files")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--shape", choices=["llava-1.5-cpu", "llava-1.5-7b"], help="in place of a model")
    parser.add_argument("--plan", type=json.loads, default={"method": "auto"})
    for name, default in {"clients": 8, "requests": 16, "rounds": 3, "tokens": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    paths = sorted(x for x in given.photos.iterdir() if x.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(paths) < (needed := 2 + given.rounds * given.requests):
        parser.error(f"this needs {needed} images, and {given.photos} has {len(paths)}")

    with ExitStack() as stack:
        if given.shape:
            given.model, flags = (
                stack.enter_context(tempfile.TemporaryDirectory()),
                [*flags, "--load-format=dummy"],
            )
            save_shape(given.shape, given.model)
        arms = {"stock": flags, "pruned": [*flags, "--hf-overrides", json.dumps({"vlmprune": given.plan})]}
        clients = stack.enter_context(ThreadPoolExecutor(given.clients))
        started = clients.map(stack.enter_context, [server(given.model, own) for own in arms.values()])
        askers = {
            name: partial(ask, x, given.model, given.tokens) for name, x in zip(arms, started, strict=True)
        }
        seconds, found = {name: [] for name in arms}, {name: [] for name in arms}
        for asker in askers.values():
            list(clients.map(asker, paths[:2]))
        for number, first in enumerate(range(2, needed, given.requests)):
            for name in sorted(arms, reverse=number % 2):
                began = time.perf_counter()
                found[name] += clients.map(askers[name], paths[first : first + given.requests])
                seconds[name].append(time.perf_counter() - began)

    print("| Server | Prompt tokens | Requests a second | First token, median | 95th percentile |")
    print("|---|---|---|---|---|")
    for name in arms:
        waits, tokens = np.array(found[name]).T
        median, high = np.percentile(waits, [50, 95])
        rate = len(waits) / sum(seconds[name])
        print(f"| {name} | {tokens.mean():.0f} | {rate:.3f} | {median:.2f} s | {high:.2f} s |")
    ratios = ", ".join(f"{x:.2f}" for x in np.divide(seconds["stock"], seconds["pruned"]))
    print(f"\n{sum(seconds['stock']) / sum(seconds['pruned']):.2f} times stock's rate; by round, {ratios}")


if __name__ == "__main__":
    main()
