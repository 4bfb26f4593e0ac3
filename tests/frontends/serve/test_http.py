"""`vlmprune serve`, through the openai client. Every server here is the test's own, on loopback."""

import json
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
from prometheus_client.parser import text_string_to_metric_families
from support.processors import tiny_processor
from support.scheduling import data_url, encoded, picture
from support.server import serving
from support.tiny import save_checkpoint, tiny_model
from support.videos import write_video

from vlmprune import last_report, prune
from vlmprune.apps.cli import main

pytestmark = [pytest.mark.xdist_group("serve"), pytest.mark.slow]
PLAN = {"method": "sparsevlm+h2o", "keep": 4, "budget": 14}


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
    ({"messages": []}, "messages: .*at least 1 item"),
    ({"messages": [{"content": "w1"}]}, r"messages\[0\].role: Field required"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "'input_audio'.*does not match"),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": 3}]}]},
        r"content\[0\].image_url: ",
    ),
    ({"messages": asking("data:image/png;base64,@@")}, "not valid base64"),
    ({"messages": asking(data_url(encoded(picture(0))[:200]))}, r"messages\[0\].content\[0\]"),
    ({"messages": asking(data_url(b"text"), kind="video_url")}, r"messages\[0\].content\[0\]"),
    ({"messages": [{"role": "user", "content": "<image>"}]}, "remove <image>"),
    ({"messages": [{"role": "user", "content": "w1 " * 3000}]}, "the model's limit"),
    ({"model": "another"}, "pinned to"),
    ({"max_tokens": 0}, "max_tokens: .*greater than or equal to 1"),
    ({"temperature": "hot"}, "temperature: .*valid number"),
    ({"n": 0}, "n: .*greater than or equal to 1"),
    ({"tool_choice": "required"}, "does not support tools"),
    ({"logit_bias": {"96": 1}}, "token ids from 0 to 95"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"response_format": {"type": "json_schema"}}, "json_schema must be given"),
    ({"extra_body": {"best_of": 2}}, "best_of: this server does not support"),
    ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "reserved"),
    ({"stop": [3]}, r"stop\[0\]: .*valid string"),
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


def metrics_of(server):
    families = text_string_to_metric_families(httpx.get(f"{server.address}/metrics").text)
    return {"".join([x.name, *x.labels.values()]): x.value for family in families for x in family.samples}


def wait_until(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it did not happen")


def test_a_stream_is_the_whole_response_in_pieces_and_ends_with_done(server):
    messages = asking(data_url(encoded(picture(2))))
    settings = {"n": 3, "temperature": 1, "seed": 5, "logprobs": True, "top_logprobs": 2, "max_tokens": 30}
    settings["stop"] = [" ".join(server.ask(messages, **settings).choices[1].message.content.split()[5:8])]
    whole = server.ask(messages, **settings)
    with server.client.chat.completions.stream(
        model=server.name, messages=messages, stream_options={"include_usage": True}, **settings
    ) as stream:
        stream.until_done()
        joined = stream.current_completion_snapshot
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert [x.finish_reason for x in whole.choices] == ["length", "stop", "length"]
    assert len(whole.choices[1].message.content.split()) == 5
    for one, other in zip(whole.choices, joined.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (other.message.content, other.finish_reason)
        assert [x.token for x in one.logprobs.content] == [x.token for x in other.logprobs.content]
    written = sum(len(x.logprobs.content) for x in whole.choices)
    assert whole.usage.completion_tokens == joined.usage.completion_tokens == written
    body = {"messages": messages, "stream": True, "max_tokens": 3}
    *events, last, _ = httpx.post(f"{server.address}/v1/chat/completions", json=body).text.split("\n\n")
    chunks = [openai.types.chat.ChatCompletionChunk.model_validate_json(x[6:]) for x in events]
    assert last == "data: [DONE]" and chunks[0].choices[0].delta.role == "assistant"
    assert all(len(x.choices) == 1 and x.usage is None for x in chunks)


@pytest.mark.parametrize(
    ("body", "message", "field"),
    [
        (b"{", "must be a JSON object", None),
        (b"[]", "must be a JSON object", None),
        (b"[" * 5000, "must be a JSON object", None),
        (b"[" + b"0," * 499_999 + b"]", "must be a JSON object", None),
        (b"," * 500_001, "too long", None),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "must be a JSON object", None),
        (b'{"messages": [{"role": "user", "content": "w1"}], "stream": "false"}', "boolean", "stream"),
        (b'{"messages": [{"role": "user", "content": "w1"}], "top_p": NaN}', "top_p", "top_p"),
    ],
    ids=range(8),
)
def test_a_bad_body_gets_an_error_in_openais_shape(server, body, message, field):
    response = httpx.post(f"{server.address}/v1/chat/completions", content=body)
    error = openai.types.ErrorObject.model_validate(response.json()["error"])
    assert response.status_code == 400 and message in error.message and error.param == field


@pytest.mark.parametrize("streams", [False, True])
def test_a_disconnect_stops_the_work(server, streams):
    before = metrics_of(server)
    body = {"messages": [{"role": "user", "content": "w1"}], "n": 8, "ignore_eos": True, "stream": streams}
    content = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", int(server.address.rpartition(":")[2]))) as client:
        client.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(content)
        )
        client.sendall(content)
        wait_until(lambda: metrics_of(server)["vlmprune_running_requests"])
    wait_until(lambda: not metrics_of(server)["vlmprune_running_requests"])
    after = metrics_of(server)
    assert after["vlmprune_completion_tokens_total"] == before["vlmprune_completion_tokens_total"]
    assert after["vlmprune_requests_total499"] == before.get("vlmprune_requests_total499", 0) + 1


def test_idle_connections_are_closed_and_block_nobody(server):
    with ExitStack() as stack:
        address = "127.0.0.1", int(server.address.rpartition(":")[2])
        idle = [stack.enter_context(socket.create_connection(address, timeout=60)) for _ in range(300)]
        idle[0].sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost:")
        assert httpx.get(f"{server.address}/health").status_code == 200
        assert server.ask(asking(data_url(encoded(picture(1))))).choices[0].message.content == expected(1)[0]
        assert all(x.recv(1) == b"" for x in idle)


def test_metrics_count_what_the_usage_says(server):
    before, messages = metrics_of(server), asking(data_url(encoded(picture(8))))
    usages = [server.ask(messages).usage for _ in range(2)]
    gained = {name: value - before.get(name, 0) for name, value in metrics_of(server).items()}
    assert [x.prompt_tokens_details.cached_tokens for x in usages] == [0, 16]
    counts = {"cached_tokens_total": 16, "image_tokens_removed_total": 24, "completion_tokens_total": 24}
    counts |= {"requests_total200": 2, "time_to_first_token_seconds_count": 2, "queue_length": 0}
    assert {name: gained[f"vlmprune_{name}"] for name in counts} == counts


def test_a_full_queue_is_refused_with_a_time_to_retry_and_sigterm_drains(tmp_path):
    long = {
        "messages": [{"role": "user", "content": "w1"}],
        "max_tokens": 700,
        "extra_body": {"ignore_eos": True},
    }
    with (
        started(tmp_path, "--max-batch", "1", "--max-queue", "1") as server,
        ThreadPoolExecutor(2) as clients,
    ):
        accepted = [clients.submit(server.ask, **long) for _ in range(2)]
        wait_until(
            lambda: (x := metrics_of(server))["vlmprune_queue_length"] and x["vlmprune_running_requests"]
        )
        with pytest.raises(openai.APIStatusError, match="queue is full") as raised:
            server.ask(**long)
        assert raised.value.status_code == 503 and int(raised.value.response.headers["retry-after"]) > 0
        server.process.terminate()
        assert [x.result().usage.completion_tokens for x in accepted] == [700, 700]
        wait_until(lambda: server.process.status() == psutil.STATUS_ZOMBIE)
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_message_from_the_clients_helpers_can_be_sent_back(server):
    first = [{"role": "user", "content": "w1"}]
    with server.client.chat.completions.stream(model=server.name, messages=first, max_tokens=3) as stream:
        whole = stream.until_done().current_completion_snapshot.choices[0].message
    plain = {"role": "assistant", "content": whole.content}
    answers = {server.ask([*first, x, *first]).choices[0].message.content for x in (whole, plain)}
    assert "parsed" in whole.to_dict() and len(answers) == 1
