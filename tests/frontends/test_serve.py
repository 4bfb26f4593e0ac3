"""`vlmprune serve`, through the openai client. Every server here is the test's own, on loopback."""

import base64
import io
import random
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest
from PIL import Image
from support.processors import tiny_processor
from support.server import serving
from support.tiny import save_checkpoint, tiny_model
from support.videos import write_video

from vlmprune import last_report, prune
from vlmprune.apps.cli import main
from vlmprune.io.answers import Decoder
from vlmprune.serving.local.auditor import Auditor

pytestmark = [pytest.mark.xdist_group("serve"), pytest.mark.slow]
PLAN = {"method": "sparsevlm+h2o", "keep": 4, "budget": 14}


@cache
def picture(number):
    return Image.effect_mandelbrot((300, 200), (-2 + number / 9, -1, 1, 1 - number / 11), 9 + number).convert(
        "RGB"
    )


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_url(content, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def asking(url, text="w1 w2", kind="image_url"):
    return [{"role": "user", "content": [{"type": kind, kind: {"url": url}}, {"type": "text", "text": text}]}]


@cache
def expected(number, tokens=12):
    model, processor = prune(tiny_model(), **PLAN), tiny_processor()
    inputs = processor(
        text=f"user <image> w{number} w2 assistant", images=picture(number), return_tensors="pt"
    )
    answer = model.generate(**inputs, max_new_tokens=tokens)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(answer, skip_special_tokens=True), last_report(model)


@contextmanager
def started(folder, *flags):
    name = save_checkpoint(folder / "model")
    plan = [word for key, value in PLAN.items() for word in (f"--{key}", str(value))]
    with (
        open(folder / "log", "w") as log,
        serving(
            [sys.executable, "-m", "vlmprune", "serve", name, *plan, "--max-request-mb", "1", *flags],
            stdout=log,
            stderr=log,
        ) as address,
    ):
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0, timeout=120)
        process = next(x for x in psutil.Process().children() if name in x.cmdline())

        def ask(messages, **settings):
            return client.chat.completions.create(
                **{"model": name, "messages": messages, "max_tokens": 12, **settings}
            )

        yield SimpleNamespace(
            ask=ask, client=client, address=address, name=name, process=process, folder=folder
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with started(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def website():
    """It notes the paths that were asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/away" else 200)
            self.send_header("Location", f"http://localhost:{site.server_port}/elsewhere")
            self.end_headers()
            self.wfile.write(bytes(10**6 + 1) if self.path == "/huge" else encoded(picture(1)))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}", asked
        site.shutdown()


MALFORMED = [
    ({"messages": []}, "one message or more"),
    ({"messages": [{"content": "w1"}]}, "must have a role"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "must have a type"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": 3}]}]}, "image_url.url"),
    ({"messages": asking("data:image/png;base64,@@")}, "not valid base64"),
    ({"messages": asking(data_url(encoded(picture(0))[:200]))}, r"messages\[0\].content\[0\]"),
    ({"messages": asking(data_url(b"text"), kind="video_url")}, r"messages\[0\].content\[0\]"),
    ({"messages": [{"role": "user", "content": "<image>"}]}, "remove <image>"),
    ({"messages": [{"role": "user", "content": "w1 " * 3000}]}, "the model's limit"),
    ({"model": "another"}, "pinned to"),
    ({"max_tokens": 0}, "max_tokens must be"),
    ({"temperature": "hot"}, "temperature must be"),
    ({"n": 2}, "does not support n"),
    ({"stop": [3]}, "stop must be"),
    ({"extra_body": {"generation_config": '{"pruning": {"config": "plan.yaml"}}'}}, "generation_config"),
]


def one_request(server, number):
    which, kind = number % 8, random.Random(number).choice(["whole", "whole", "stream", "dropped", "bad"])
    messages, (answer, report) = asking(data_url(encoded(picture(which))), f"w{which} w2"), expected(which)
    if kind == "bad":
        settings, message = MALFORMED[number % len(MALFORMED)]
        with pytest.raises(openai.BadRequestError, match=message):
            server.ask(**{"messages": messages, **settings})
    elif kind == "dropped":
        with server.ask(messages, stream=True, max_tokens=1500) as stream:
            assert answer.startswith(
                next(x for chunk in stream if (x := chunk.choices[0].delta.content)).split()[0]
            )
    else:
        if kind == "stream":
            *chunks, last = server.ask(messages, stream=True, stream_options={"include_usage": True})
            text, usage = "".join(x.choices[0].delta.content or "" for x in chunks), last.usage
        else:
            response = server.ask(messages)
            text, usage = response.choices[0].message.content, response.usage
        assert text == answer and (usage.prompt_tokens, usage.completion_tokens) == (20, 12)
        assert (usage.pruning["image_tokens_out"], usage.pruning["cache_bytes"]) == (4, report.cache_bytes)
    return kind


def test_200_requests_with_some_dropped_and_some_malformed_get_right_answers_in_flat_memory(server):
    assert len({expected(number)[0] for number in range(8)}) > 4
    sizes, kinds = [], []
    with ThreadPoolExecutor(4) as clients:
        for first in range(0, 200, 50):
            kinds += clients.map(lambda number: one_request(server, number), range(first, first + 50))
            sizes.append(server.process.memory_info().rss)
    assert min(map(kinds.count, ("whole", "stream", "dropped", "bad"))) > 20
    assert sizes[-1] - sizes[0] < 10 * 10**6  # the 150 decoded images alone would be 27 MB
    assert "Traceback" not in (server.folder / "log").read_text()


@pytest.mark.parametrize(("settings", "message"), MALFORMED, ids=[x for _, x in MALFORMED])
def test_a_malformed_request_is_named(server, settings, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        server.ask(**{"messages": [{"role": "user", "content": "w1"}], **settings})
    assert "vlmprune-serve-" not in str(raised.value)


def test_each_request_has_its_own_usage_and_settings(server):
    write_video(server.folder / "clip.mp4", 9)
    clip = asking(data_url((server.folder / "clip.mp4").read_bytes(), "video/mp4"), kind="video_url")
    with ThreadPoolExecutor(3) as clients:
        found = list(
            clients.map(
                server.ask,
                [clip, [{"role": "user", "content": "w1"}], asking(data_url(encoded(picture(0), "JPEG")))],
            )
        )
    assert [x.usage.pruning["image_tokens_in"] for x in found] == [128, 0, 16]
    assert "no image" in found[1].usage.pruning["notes"][0]
    text = [{"role": "user", "content": "w1"}]
    sampled = [server.ask(text, temperature=1.5, seed=x).choices[0].message.content for x in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    long = [{"role": "user", "content": "w1 " * 2040}]
    assert server.ask(long, max_tokens=10**9).usage.total_tokens == 2048


def test_it_serves_one_model_on_loopback_and_nothing_else(server):
    assert [x.id for x in server.client.models.list()] == [server.name]
    assert {x.laddr.ip for x in server.process.net_connections() if x.status == "LISTEN"} == {"127.0.0.1"}
    for route in ("load_model", "reset", "v1/responses", "v1/completions", "v1/audio/transcriptions"):
        assert httpx.post(f"{server.address}/{route}", json={"model": "another"}).status_code == 404
    assert httpx.get(f"{server.address}/health").json() == {"status": "ok"}


def test_a_request_past_the_limit_is_refused_with_or_without_a_length(server):
    for content in (bytes(10**6 + 1), iter([bytes(10**5)] * 11)):
        response = httpx.post(f"{server.address}/v1/chat/completions", content=content)
        assert response.status_code == 413 and "1,000,000 bytes" in response.text


def test_by_default_a_client_reaches_no_url_and_no_file(server, website):
    (address, asked), path = website, server.folder / "1.png"
    picture(1).save(path)
    for url, flag in [
        (f"{address}/1.png", "--allow-host"),
        (str(path), "--allow-folder"),
        (path.as_uri(), "--allow-folder"),
    ]:
        with pytest.raises(openai.BadRequestError, match=flag):
            server.ask(asking(url))
    write_video(server.folder / "secret.mp4", 9)
    playlist = f"ffconcat version 1.0\nfile '{server.folder / 'secret.mp4'}'\n"
    stream = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}/a.ts\n#EXT-X-ENDLIST\n"
    for content in (playlist, stream):
        with pytest.raises(openai.BadRequestError):
            server.ask(asking(data_url(content.encode(), "video/mp4"), kind="video_url"))
    assert not asked


def test_flags_allow_one_host_and_one_folder(tmp_path, website):
    (address, asked), shared = website, tmp_path / "my pictures"
    shared.mkdir()
    for path in (shared / "1.png", tmp_path / "secret.png"):
        picture(1).save(path)
    (shared / "link.png").symlink_to(tmp_path / "secret.png")
    with started(tmp_path, "--allow-host", "127.0.0.1", "--allow-folder", str(shared)) as server:
        for url in (f"{address}/1.png", "1.png", (shared / "1.png").as_uri()):
            assert server.ask(asking(url)).choices[0].message.content == expected(1)[0]
        refused = {f"{address}/away": "no URL from that host", f"{address}/huge": "larger than the limit"}
        refused |= dict.fromkeys(
            ["../secret.png", "link.png", str(tmp_path / "secret.png"), "2.png"], "no file in the folder"
        )
        for url, message in refused.items():
            with pytest.raises(openai.BadRequestError, match=message):
                server.ask(asking(url))
    assert asked == ["/1.png", "/away", "/huge"]


def test_a_port_in_use_is_named_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "nowhere", "--method", "fastv", "--port", str(taken.getsockname()[1])]) == 2
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_audits_wait_for_idle_time_and_change_no_answer(tmp_path):
    stock, changed = tiny_model(), 0
    with started(tmp_path, "--audit", "1") as server:
        server.ask(asking(data_url(encoded(picture(0)))), temperature=1)  # a sample is not audited
        for number in range(3):
            reply = server.ask(asking(data_url(encoded(picture(number))), f"w{number} w2"))
            assert reply.choices[0].message.content == expected(number)[0]
            inputs = tiny_processor()(
                text=f"user <image> w{number} w2 assistant", images=picture(number), return_tensors="pt"
            )
            unpruned = stock.generate(**inputs, max_new_tokens=12)[0, -12:]
            changed += tiny_processor().decode(unpruned, skip_special_tokens=True) != expected(number)[0]
        for _ in range(600):
            if not (summary := httpx.get(f"{server.address}/audit").json())["waiting"]:
                break
            time.sleep(0.1)
    assert (summary["audited"], summary["changed"], summary["skipped"]) == (3, changed, 0)
    assert changed > 0 and expected(0)[0] not in (tmp_path / "log").read_text()


def test_a_request_interrupts_an_audit_which_then_starts_again():
    model, processor, started_audits = prune(tiny_model(), "exact"), tiny_processor(), []
    inputs = processor(text="user <image> w1 assistant", images=picture(0), return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=5)[0, -5:].tolist()
    auditor, request = Auditor(model, Decoder(processor, model.generation_config), 1.0), ExitStack()

    def on_encoder(*_):
        started_audits.append(1)
        if len(started_audits) == 1:
            request.enter_context(auditor.serving())

    model.model.vision_tower.register_forward_pre_hook(on_encoder)
    auditor.offer("a", {**inputs, "max_new_tokens": 5}, answer)
    while not started_audits:
        time.sleep(0.01)
    time.sleep(0.3)
    assert auditor.summary()["audited"] == 0
    request.close()
    auditor._jobs.join()
    assert (len(started_audits), auditor.tally.audited, auditor.tally.changed) == (2, 1, 0)
