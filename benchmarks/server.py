"""Measure `vlmprune serve` from the outside, as its clients see it. Each part starts its own servers.

python -m benchmarks.server throughput photos/    # 1 and 8 clients, beside `transformers serve`
python -m benchmarks.server reuse page.png        # the first token of a chat's first and second turns
python -m benchmarks.server limits                # oversized requests, under a memory cap of 4 GB
python -m benchmarks.server soak                  # 2,000 mixed requests
python -m benchmarks.server docling report.pdf    # docling as the client; it must be installed
"""

import argparse
import base64
import io
import json
import random
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
from PIL import Image

SMOLVLM, GRANITE = "HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-docling-258M"
MEGABYTE = 10**6


class Server:
    def __init__(self, process: psutil.Process, port: int, model: str) -> None:
        self.process, self.model, self.address = process, model, f"http://127.0.0.1:{port}"
        self.client = httpx.Client(base_url=self.address, timeout=1200)

    def post(self, messages: list[Any], **fields: Any) -> httpx.Response:
        body = {"model": self.model, "messages": messages, **fields}
        return self.client.post("/v1/chat/completions", json=body)

    def megabytes(self) -> float:
        return self.process.memory_info().rss / MEGABYTE


@contextmanager
def started(model: str, *flags: str, program: str = "vlmprune", cap: int = 0) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        Path(sys.executable).with_name(program),
        "serve",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*command, *flags], stdout=log, stderr=log) as process,
    ):
        server = Server(psutil.Process(process.pid), port, model)
        try:
            if cap:
                resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if server.client.get("/health").is_success:
                        break
                time.sleep(0.5)
            else:
                log.seek(0)
                sys.exit(f"{program} serve did not start:\n{log.read().decode()[-2000:]}")
            yield server
        finally:
            for child in server.process.children(recursive=True) if process.poll() is None else ():
                child.kill()
            process.kill()


def user(*parts: str | bytes) -> dict[str, Any]:
    """Bytes are an image or a PDF."""

    def part(x: str | bytes) -> dict[str, Any]:
        if isinstance(x, str):
            return {"type": "text", "text": x}
        return {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(x).decode()}"},
        }

    return {"role": "user", "content": [part(x) for x in parts]}


def png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def throughput(given: argparse.Namespace) -> None:
    """Each request has its own photo, of one tile. Answers are sampled, so drafts gain next to nothing."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    photos = sorted(x for x in given.path.iterdir() if x.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(photos) < (needed := 2 + 9 * given.rounds):
        raise SystemExit(f"{given.rounds} rounds need {needed} photos, and {given.path} has {len(photos)}")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processor = AutoProcessor.from_pretrained(given.model, do_image_splitting=False)
        model = AutoModelForImageTextToText.from_pretrained(given.model, dtype="float32")
        model.generation_config.min_new_tokens = given.tokens  # both servers then write equally much
        model.save_pretrained(folder), processor.save_pretrained(folder)
        del model
        servers = {
            "vlmprune": stack.enter_context(started(folder, "--dtype", "float32")),
            "transformers": stack.enter_context(
                started(folder, "--dtype", "float32", program="transformers")
            ),
        }

        def rate(server: Server, clients: int, first: int, tokens: int = given.tokens) -> float:
            def ask(path: Path) -> int:
                message = user(png(Image.open(path)), "Describe this picture in great detail.")
                response = server.post([message], max_tokens=tokens, temperature=1.0)
                return int(response.raise_for_status().json()["usage"]["completion_tokens"])

            with ThreadPoolExecutor(clients) as pool:
                began = time.perf_counter()
                return sum(pool.map(ask, photos[first : first + clients])) / (time.perf_counter() - began)

        rates: dict[tuple[str, int], list[float]] = {}
        for server in servers.values():
            rate(server, 2, 0, tokens=8)
        for number in range(given.rounds):
            for name in sorted(servers, reverse=number % 2):
                for clients, first in ((1, 2 + 9 * number), (8, 3 + 9 * number)):
                    rates.setdefault((name, clients), []).append(rate(servers[name], clients, first))
    for (name, clients), own in rates.items():
        rounds = ", ".join(f"{x:.1f}" for x in own)
        print(f"{name} serve, {clients} client(s): {median(own):.1f} tokens a second ({rounds})")
    ours = median(rates["vlmprune", 8])
    print(f"8 clients get {ours / median(rates['vlmprune', 1]):.2f} times one client's tokens a second,")
    print(f"and {ours / median(rates['transformers', 8]):.2f} times those of transformers serve.")


def reuse(given: argparse.Namespace) -> None:
    page = given.path.read_bytes()
    with started(given.model, *given.flags) as server:

        def first_token(messages: list[Any], salt: str) -> tuple[float, Any]:
            began = time.perf_counter()
            response = server.post(messages, max_tokens=1, cache_salt=salt).raise_for_status()
            return time.perf_counter() - began, response.json()["usage"]

        first_token([user(page, "Hello.")], "warm-up")
        for salt in map(str, range(given.rounds)):  # a new salt hides the earlier rounds' work
            chat = [user(page, "What is this page about?")]
            cold, _ = first_token(chat, salt)
            said = server.post(chat, max_tokens=32, cache_salt=salt).json()["choices"][0]["message"]
            warm, usage = first_token([*chat, said, user("What is its first heading?")], salt)
            print(
                f"first turn {cold:.2f} s, second turn {warm:.3f} s: {cold / warm:.1f} times as fast, with "
                f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']} tokens reused"
            )


def blank_pdf(pages: int, width: int, height: int) -> bytes:
    import pypdfium2

    document = pypdfium2.PdfDocument.new()
    for _ in range(pages):
        document.new_page(width, height)
    document.save(file := io.BytesIO())
    return file.getvalue()


def limits(given: argparse.Namespace) -> None:
    oversized = {
        "40 images of 81 megapixels": user(*[png(Image.new("1", (9000, 9000)))] * 40),
        "a PDF of 64 pages": user(blank_pdf(64, 612, 792)),
        "a PDF of 40 huge pages": user(blank_pdf(40, 14400, 14400)),
        "30 MB of text": user("some text " * 3_000_000),
    }
    with started(given.model, *given.flags, cap=4 * 10**9) as server, ThreadPoolExecutor(1) as pool:
        statuses, is_over = Counter[int](), threading.Event()

        def keep_asking() -> None:
            while not is_over.is_set():
                statuses[server.post([user("Hello.")], max_tokens=4).status_code] += 1

        server.post([user("Hello.")], max_tokens=4)
        pool.submit(keep_asking)
        for name, message in oversized.items():
            body = json.dumps({"messages": [message]}).encode()
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # this resets the peak
            before, began = server.megabytes(), time.perf_counter()
            response = server.client.post("/v1/chat/completions", content=body)
            seconds, status = (
                time.perf_counter() - began,
                Path(f"/proc/{server.process.pid}/status").read_text(),
            )
            growth = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / MEGABYTE - before
            print(f"{name}: status {response.status_code} in {seconds:.2f} s, {growth:.0f} MB of growth")
            print(f"    {response.json()['error']['message']}")
            time.sleep(0.5)
        is_over.set()
    print(f"Small requests meanwhile, by status: {dict(statuses)}")


def soak(given: argparse.Namespace) -> None:
    """A twentieth of the requests are abandoned, and a twentieth are malformed."""
    faults: Sequence[dict[str, Any]] = (
        {"stream": "false"},
        {"temperature": 9},
        {"stop": [1]},
        {"logit_bias": {"x": 1}},
        {"messages": [user(b"not an image")]},
        {"messages": [user(png(Image.effect_noise((64, 64), 50))[:300])]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
    )
    settings: Sequence[dict[str, Any]] = (
        {},
        {"stream": True},
        {"temperature": 1.0, "n": 2, "top_k": 20},
        {"logprobs": True, "top_logprobs": 3, "frequency_penalty": 1},
        {"prediction": {"type": "content", "content": "The picture shows"}, "stop": ["."]},
        {"response_format": {"type": "json_object"}},
    )

    def one(server: Server, number: int) -> int | str:
        draw = random.Random(number)
        shade = draw.randrange(given.images)
        image = [png(Image.new("RGB", (64, 48), (shade % 256, shade // 256, 99)))] * (draw.random() < 0.3)
        body = {"messages": [user(*image, f"Say something about {draw.randrange(500)}.")]}
        body |= {"max_tokens": draw.randint(1, 8), **draw.choice(settings)}
        if number % 20 == 0:
            body |= {"max_tokens": 500, "ignore_eos": True, "stream": False}
            with suppress(httpx.TimeoutException):
                server.client.post("/v1/chat/completions", json=body, timeout=draw.uniform(0.01, 0.5))
            return "abandoned"
        body |= draw.choice(faults) if number % 20 == 10 else {}
        return server.client.post("/v1/chat/completions", json=body).status_code

    with started(given.model, *given.flags) as server, ThreadPoolExecutor(8) as pool:
        statuses, step = Counter[int | str](), given.requests // 10
        for first in range(0, given.requests, step):
            statuses.update(pool.map(lambda number: one(server, number), range(first, first + step)))
            print(f"{first + step} requests: {server.megabytes():.0f} MB; {dict(statuses)}", flush=True)


def docling(given: argparse.Namespace) -> None:
    with started(GRANITE, *given.flags) as server:
        script = Path(__file__).with_name("docling_client.py")
        subprocess.run(
            [given.python, script, given.path, f"{server.address}/v1/chat/completions"], check=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {x.__name__: x for x in (throughput, reuse, limits, soak, docling)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--python", default=sys.executable, help="the Python that has docling")
    for name, default in {"rounds": 3, "tokens": 200, "requests": 2000, "images": 1000}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    given, flags = parser.parse_known_args()
    given.flags = flags  # these go to `vlmprune serve`
    if given.path is None and given.part not in ("limits", "soak"):
        parser.error(f"{given.part} needs a path")
    parts[given.part](given)


if __name__ == "__main__":
    main()
