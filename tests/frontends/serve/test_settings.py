"""Each field of a request that shapes its answer, against a plain loop over the stock model."""

import json
from collections import Counter

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from support.documents import write_pdf
from support.processors import tiny_processor
from support.scheduling import Stepped, as_messages, content, data_url, picture, response, solo
from support.spelling import END, save_spelling_checkpoint
from support.tiny import tiny_model
from support.zoo import FIRST_WORD

from vlmprune.errors import InputError
from vlmprune.io.answers import Decoder
from vlmprune.serving.local.text import TextStream

TURNS = [["w1 w34 w51 w22"]]
TAGS = ("<text>", "</text>", "<think>", "</think>")


def server_with(**defaults):
    model = tiny_model()
    model.generation_config.update(**defaults)
    return Stepped(model, tiny_processor())


@pytest.fixture(scope="module")
def spelling(tmp_path_factory):
    folder = save_spelling_checkpoint(tmp_path_factory.mktemp("spelling"), TAGS)
    processor = hf.AutoProcessor.from_pretrained(folder)
    return Stepped(hf.AutoModelForImageTextToText.from_pretrained(folder), processor)


def tokens_of(job, choice=0):
    response(job)
    return job.choices[choice].tokens


@pytest.mark.parametrize(("frequency", "presence"), [(2, 0), (0, 2), (-0.3, 0.7), (0.4, -1)])
def test_penalties_count_only_the_answer_and_logprobs_are_the_models_own(frequency, presence):
    biases = {40: 1.5, 41: -100}
    fields = {"frequency_penalty": frequency, "presence_penalty": presence, "logit_bias": biases}
    job = server_with().answer(TURNS, max_tokens=40, logprobs=True, top_logprobs=3, **fields)
    model, processor, answer = tiny_model(), tiny_processor(), []
    prompt = processor(text="user w1 w34 w51 w22 assistant")["input_ids"][0]
    for entry in response(job)["choices"][0]["logprobs"]["content"]:
        logits = model(torch.tensor([prompt + answer])).logits[0, -1]
        counts, scores = Counter(answer), logits.tolist()
        answer.append(
            max(
                range(FIRST_WORD, len(scores)),
                key=lambda x: scores[x] + biases.get(x, 0) - frequency * counts[x] - presence * (x in counts),
            )
        )
        logprobs = logits.log_softmax(dim=0)
        assert entry["token"].strip() == processor.decode(answer[-1:]).strip()
        assert bytes(entry["bytes"]).decode() == entry["token"]
        found = [x["logprob"] for x in (entry, *entry["top_logprobs"])]
        wanted = [float(logprobs[answer[-1]]), *logprobs.topk(3).values.tolist()]
        assert found == pytest.approx(wanted, abs=1e-4)
    assert tokens_of(job) == answer and len(answer) == 40


def test_the_checkpoints_settings_apply_until_the_request_gives_its_own():
    server = server_with(do_sample=True, temperature=0.01, top_k=1, repetition_penalty=1.8)
    model, processor = tiny_model(), tiny_processor()
    plain, penalised = (solo(model, processor, TURNS, 30, repetition_penalty=x)[0] for x in (1.0, 1.8))
    assert tokens_of(server.answer(TURNS, max_tokens=30)) == penalised != plain
    greedy = [{"temperature": 1e-40}, {"temperature": 0, "top_k": 9}]
    greedy += [{"temperature": 2, name: value} for name, value in (("top_k", 1), ("top_p", 0), ("min_p", 1))]
    for fields in greedy:
        assert tokens_of(server.answer(TURNS, max_tokens=30, repetition_penalty=1, **fields)) == plain, fields
    assert tokens_of(server.answer(TURNS, max_tokens=30, temperature=2, top_k=-1, seed=0)) != penalised


def test_samples_follow_the_models_distribution():
    server, (_, logits) = server_with(), solo(tiny_model(), tiny_processor(), TURNS, 1)
    top = logits[0][FIRST_WORD:].div(0.5).topk(4)
    jobs = [server.answer(TURNS, max_tokens=1, temperature=0.5, top_k=4, n=100, seed=x) for x in range(4)]
    counts = Counter(choice.tokens[0] - FIRST_WORD for job in jobs for choice in job.choices)
    assert set(counts) == set(top.indices.tolist())
    assert [counts[x] / 400 for x in top.indices.tolist()] == pytest.approx(
        top.values.softmax(dim=0), abs=0.08
    )


def test_a_seed_gives_the_same_samples_in_any_batch_and_with_any_prediction():
    server, fields = server_with(), {"max_tokens": 40, "temperature": 1.0, "n": 2, "seed": -1}
    first = server.answer(TURNS, **fields)
    assert tokens_of(first, 0) != tokens_of(first, 1)
    others = [server.submit([[picture(x), "w3"]], max_tokens=25, temperature=1.0) for x in (0, 0)]
    again = server.answer(TURNS, prediction={"type": "content", "content": content(first)}, **fields)
    assert [tokens_of(again, x) for x in (0, 1)] == [tokens_of(first, x) for x in (0, 1)]
    assert again.report.drafts.accepted_tokens > 20 and tokens_of(others[0]) != tokens_of(others[1])


def test_usage_counts_the_predictions_tokens_that_the_answer_has_and_lacks():
    server, settings = server_with(), {"max_tokens": 40, "frequency_penalty": 2}
    plain = server.answer(TURNS, **settings)
    words = content(plain).split()
    unused = next(f"w{x}" for x in range(60) if f"w{x}" not in words)
    parts = [{"type": "text", "text": " ".join(x) + " "} for x in (words[:20], [unused] * 3, words[22:])]
    job = server.answer(TURNS, prediction={"type": "content", "content": parts}, **settings)
    details = [response(x)["usage"]["completion_tokens_details"] for x in (plain, job)]
    counts = [(x["accepted_prediction_tokens"], x["rejected_prediction_tokens"]) for x in details]
    assert content(job) == content(plain) and counts == [(0, 0), (len(words) - 2, 3)]
    assert job.report.drafts.passes < 20


@pytest.mark.parametrize("kind", ["image_url", "file"])
def test_a_pdfs_text_layer_is_its_prediction(tmp_path, kind):
    server = server_with()
    write_pdf(tmp_path / "a.pdf", ["BT /F 12 Tf 10 50 Td (w1 w2 w3 w4 w5) Tj ET"])
    url = data_url((tmp_path / "a.pdf").read_bytes(), "application/pdf")
    part = {"type": kind, kind: {"file_data" if kind == "file" else "url": url}}
    job = server.answer([], messages=[{"role": "user", "content": [part]}], max_tokens=4)
    assert job.uses_prediction and server.runner.processor.decode(job.prediction) == "w1 w2 w3 w4 w5"


def test_low_detail_shrinks_the_image_first():
    server, small = server_with(), (large := picture(0, (1600, 1200))).copy()
    small.thumbnail((512, 512))
    keys = []
    for image, detail in ((large, "low"), (small, "high"), (large, "auto")):
        (message,) = as_messages([[image]])
        message["content"][0]["image_url"]["detail"] = detail
        keys.append(server.answer([], messages=[message], max_tokens=1).key.visuals)
    assert keys[0] == keys[1] != keys[2]


def test_answers_under_different_schemas_share_a_batch_and_forced_tokens_are_drafts(spelling):
    def formatted(name):
        schema = {"type": "object", "properties": {name: {"enum": ["rice", "tea"]}}, "required": [name]}
        return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}

    names = ["the_first_item", "another_name"]
    jobs = [spelling.submit([["a"]], response_format=formatted(x), temperature=1.5) for x in names]
    free = spelling.answer([["a"]], response_format={"type": "json_object"}, max_tokens=1)
    for job, name in zip(jobs, names, strict=True):
        assert json.loads(content(job)) in ({name: "rice"}, {name: "tea"})
        assert (
            response(job)["choices"][0]["finish_reason"] == "stop" and job.report.drafts.accepted_tokens > 8
        )
    assert content(free) == "{"
    with pytest.raises(InputError, match="cannot be enforced"):
        spelling.submit(
            [["a"]], response_format={"type": "json_schema", "json_schema": {"schema": {"type": 3}}}
        )


@pytest.mark.parametrize("value", [END, "<text>", "é <pad> 日"])
def test_a_schemas_text_that_spells_a_special_token_is_written_as_text(spelling, value):
    job = spelling.answer(
        [["a"]], response_format={"type": "json_schema", "json_schema": {"schema": {"const": value}}}
    )
    assert json.loads(content(job)) == value


@pytest.mark.parametrize(("skips", "text"), [(None, "<text>" * 2), (False, "<text>" * 2), (True, "")])
def test_a_page_readers_markup_survives_unless_the_request_drops_it(spelling, skips, text):
    bias = {spelling.runner.processor.tokenizer.convert_tokens_to_ids("<text>"): 100}
    assert content(spelling.answer([["a"]], max_tokens=2, logit_bias=bias, skip_special_tokens=skips)) == text


def test_an_answer_ends_at_an_end_token_in_a_loop_or_with_the_context(spelling):
    def ending(token, prompt="a", **fields):
        bias = {spelling.runner.processor.tokenizer.convert_tokens_to_ids(token): 100}
        job = spelling.answer([[prompt]], logit_bias=bias, **fields)
        return response(job)["choices"][0]["finish_reason"], len(tokens_of(job)), job.prompt_tokens

    assert ending(END)[:2] == ("stop", 1) and ending(END, ignore_eos=True, max_tokens=3)[:2] == ("length", 3)
    assert ending("x")[:2] == ("length", 400)
    assert sum(ending("x", "a" * 2000, max_completion_tokens=10**12)[1:]) == 2048


PIECES = st.sampled_from(
    ["a", "b", "ab", " ", "\n", "é", "日本", "<think>", "</think>", "<text>", "<pad>", "<"]
)


@given(
    st.lists(PIECES, min_size=1, max_size=14),
    st.lists(st.sampled_from(["a", "ab", "b a", "\n", "é日", "aba", " "]), max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_a_stream_of_tokens_gives_the_text_that_the_whole_answer_would(spelling, pieces, stops, opens, keeps):
    processor = spelling.runner.processor
    decoder, encode = Decoder(processor, spelling.runner.model.generation_config), processor.tokenizer.encode
    prompt, tokens = encode("a<think>" if opens else "a"), encode("".join(pieces))
    stream, sent = TextStream(decoder, prompt, stops, keeps), []
    for count, token in enumerate(tokens, 1):
        sent.append(stream.add(token, is_last=count == len(tokens)))
        if stream.has_stopped:
            break
    reasoning, text = decoder.split(tokens, prompt)
    trailing = "".join(pieces).replace("<pad>", "")
    spaced = text + trailing[len(trailing.rstrip()) :] if text else ""  # a stop string may be the last space
    if found := [(spaced.index(x) + len(x), spaced.index(x)) for x in stops if x in spaced]:
        text = spaced[: min(found)[0 if keeps else 1]]
    assert tuple(map("".join, zip(*sent, strict=True))) == (reasoning, text)
    assert stream.has_stopped == bool(found)


@pytest.mark.parametrize("name", ["min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"])
def test_a_temperature_replaces_the_checkpoints_rarer_sampling_settings_too(name):
    servers = server_with(), server_with(do_sample=True, **{name: 0.5})
    plain, own = (tokens_of(x.answer(TURNS, max_tokens=40, temperature=1, seed=0)) for x in servers)
    assert own == plain


def test_the_bytes_of_logprobs_join_to_characters_that_span_tokens(spelling):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "é 日"}}}
    job = spelling.answer([["a"]], response_format=schema, logprobs=True)
    entries = response(job)["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(x["bytes"]) for x in entries).decode() == content(job) == '"é 日"'


def test_thinking_is_refused_with_a_schema_which_leaves_no_room_for_it(spelling):
    fields = {"response_format": {"type": "json_object"}, "max_tokens": 1}
    with pytest.raises(InputError, match="cannot be combined with enable_thinking"):
        spelling.submit([["a"]], chat_template_kwargs={"enable_thinking": True}, **fields)
    assert content(spelling.answer([["a"]], chat_template_kwargs={"enable_thinking": False}, **fields)) == "{"
