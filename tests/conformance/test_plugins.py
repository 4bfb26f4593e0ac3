"""A user's own methods: what they are given, how they become known, and how their faults are named."""

import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from support.cache_oracle import CacheOracle
from support.masking_oracle import MaskingOracle, assert_turn_matches
from support.plugins import EXAMPLES
from support.pretend import Pretend, put
from support.tiny import (
    CACHE,
    assert_close,
    batch,
    generate,
    held_positions,
    kept_positions,
    keyed_layers,
    prompt,
    tiny_model,
)
from transformers import CompileConfig

from vlmprune import (
    CacheMethod,
    TokenMethod,
    VLMPruneError,
    VLMPruneWarning,
    last_report,
    prune,
    register_method,
)
from vlmprune.measure.keys import plan_key
from vlmprune.plan import plugins
from vlmprune.plan.plan import make_plan
from vlmprune.plan.plugins import load_plugin

pytestmark = pytest.mark.newest_only
COMPILED = {"compile_config": CompileConfig(True, backend="eager", mode=None)}


@pytest.fixture
def examples(tmp_path):
    (tmp_path / "mine.py").write_text("\n".join(EXAMPLES.values()))
    load_plugin(tmp_path / "mine.py")
    return tmp_path / "mine.py"


def test_the_examples_are_short():
    assert all(len(program.splitlines()) < 30 for program in EXAMPLES.values())


def test_the_merging_example_equals_the_oracle(examples):
    request, oracle = prompt("llava", 3, "image", "image", 4), MaskingOracle("llava", 2)
    model = prune(tiny_model(), "fold", keep=6, weight=0.25)
    output = generate(model, batch(prompt("llava", 9, "image", 30, seed=1), request), 4)
    kept = oracle.fastv(request, 6)

    def fold(hidden):
        members, folded = {i: [] for i in kept}, hidden.clone()
        for i in request.image_positions:
            members[max(kept, key=lambda j: torch.cosine_similarity(hidden[i], hidden[j], dim=0))].append(i)
        for i, own in members.items():
            folded[i] = 0.75 * hidden[i] + 0.25 * hidden[own].mean(dim=0)
        return folded

    oracle.rewrites[2] = fold
    assert kept_positions(model, 1) == kept
    assert_turn_matches(oracle, request, output, row=1)


class KeyNormOracle(CacheOracle):
    def _keynorm(self, entries, *_):
        return [(entry.kind != "image", -float(entry.key.norm())) for entry in entries]


@pytest.mark.parametrize(
    ("variant", "settings"),
    [("llava", {}), ("llava", COMPILED), ("next-mistral", {}), ("qwen2.5-vl", {})],
    ids=str,
)
def test_the_cache_example_after_the_encoder_example_equals_the_oracle(examples, variant, settings):
    """Not on a family that normalises its keys, whose lengths would all tie."""
    torch.compiler.reset()
    model, request = (
        prune(tiny_model(variant), "salient+keynorm", keep=0.5, budget=18),
        prompt(variant, 3, "image", "image", 4),
    )
    settings = {**settings, "no_repeat_ngram_size": 1}  # a word's keys in the first layer would tie too
    output = generate(model, batch(prompt(variant, 20, "image", 2, seed=1), request), 16, **settings)
    dropped = set(request.image_positions) - set(kept_positions(model, 1))
    oracle = KeyNormOracle(variant, "keynorm", 18, cut=0, dropped=dropped)
    oracle.feed(request)
    logits = oracle.feed(prompt(variant) + output.sequences[1, -16:-1].tolist(), answer=True, chunks=[1] * 15)
    assert_close(torch.stack(output.logits[1:])[:, 1], torch.stack(list(logits.values())))
    for number, layer in keyed_layers(output[CACHE]).items():
        assert held_positions(layer, 1) == oracle.positions(number)


@pytest.mark.parametrize(
    ("variant", "settings"), [("llava", {}), ("llava", COMPILED), ("gemma3", {})], ids=str
)
def test_positions_count_dropped_tokens_and_values_follow_their_keys(variant, settings):
    class Thirds(CacheMethod):
        def score(self, entries):
            assert (
                entries.values.shape == entries.keys.shape
                and entries.keys.shape[:3] == entries.positions.shape
            )
            return entries.positions + 1000 * (entries.positions % 3 == 0)

    class Oracle(CacheOracle):
        def _thirds(self, entries, *_):
            return [(entry.position % 3 == 0, entry.position) for entry in entries]

    torch.compiler.reset()
    model = prune(tiny_model(variant), ["fastv", Thirds()], k=2, keep=5, budget=12, schedule="pyramid")
    for seed in range(2):  # the second finds the first one's graph
        request = prompt(variant, 3 + seed, "image", 14, seed=seed)
        output = generate(model, batch(request), 9, **settings)
        dropped = set(request.image_positions) - set(kept_positions(model))
        oracle = Oracle(variant, "thirds", [18, 14, 10, 6], cut=2, dropped=dropped)
        oracle.feed(request)
        oracle.feed(prompt(variant) + output.sequences[0, -9:-1].tolist(), answer=True, chunks=[1] * 8)
        assert [held_positions(x) for x in output[CACHE].layers] == list(map(oracle.positions, range(4)))


def test_the_attention_that_a_cache_method_asks_for_is_h2os():
    class Heavy(CacheMethod):
        needs = ("attention",)

        def score(self, entries):
            return entries.attention.masked_fill(entries.newest(lambda budget: budget // 2), torch.inf)

    inputs = batch(prompt("llava", 3, "image", 9), prompt("llava", "image", 2, seed=1))
    ours, theirs = (generate(prune(tiny_model(), x, budget=12), inputs, 9).logits for x in ("h2o", Heavy()))
    assert_close(torch.stack(theirs), torch.stack(ours))


def test_minus_infinity_is_still_better_than_padding():
    class Bleak(CacheMethod):
        def score(self, entries):
            return torch.full_like(entries.positions, -torch.inf, dtype=torch.float16)

    inputs = batch(prompt("llava", 30, "image", 2), prompt("llava", "image", 2))
    cache = generate(prune(tiny_model(), Bleak(budget=12)), inputs, 4)[CACHE]
    assert held_positions(cache.layers[0], 1) == [list(range(12))] * 2


def test_several_cuts_of_a_users_own():
    class Twice(TokenMethod):
        def cuts(self, layers):
            return 1, layers - 1

        def score(self, tokens):
            return tokens.keys.norm(dim=(1, 2)) if tokens.cut else tokens.attention

    Twice.needs = {"keys"}
    prune(model := tiny_model(), Twice(keep=0.25))(**batch(prompt("llava", 2, "image", 2)))
    assert last_report(model).tokens_per_layer == (20, 12, 12, 8)


def token_method(score=lambda self, tokens: tokens.attention, **members):
    return type("Faulty", (TokenMethod,), {"score": score, **members})(k=1)


def cache_method(score, **members):
    return type("Faulty", (CacheMethod,), {"score": score, **members})(budget=8)


def nan_for_answers(self, entries):
    return (19.5 - entries.positions).sqrt()


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (
            token_method(lambda self, x: x.hidden),
            {},
            r"Faulty.score must .* shape \[16\], not shape \[16, 32\]",
        ),
        (
            token_method(lambda self, x: x.attention.to("meta")),
            {},
            "Faulty.score must .* on cpu.*not on meta",
        ),
        (token_method(lambda self, x: x.encoder_attention), {}, "encoder_attention.*add 'encoder' to"),
        (token_method(lambda self, x: x.keys), {}, "add 'keys' to"),
        (
            token_method(merge_dropped=lambda self, x, kept: x.hidden),
            {},
            r"Faulty.merge_dropped .* \[8, 32\]",
        ),
        (
            token_method(merge_dropped=lambda self, x, kept: x.hidden[kept].log()),
            {},
            "Faulty.merge_dropped returned NaN",
        ),
        (token_method(needs={"encodr"}), {}, "Faulty.needs has 'encodr'.*did you mean 'encoder'"),
        (token_method(needs="encoder"), {}, "Faulty.needs must be a set"),
        (token_method(cuts=lambda self, layers: (2, 1)), {}, "Faulty.cuts must"),
        (
            token_method(needs={"keys"}, cuts=lambda self, layers: (0,)),
            {},
            "faulty reads the keys of layer k-1",
        ),
        (token_method(passing=lambda self, cut: 0.5), {}, "Faulty.passing"),
        (cache_method(lambda self, x: x.keys), {}, r"Faulty.score must .* shape \[1, 2, 20\]"),
        (cache_method(lambda self, x: None), {}, "Faulty.score must .* not NoneType"),
        (cache_method(lambda self, x: x.attention), {}, "add 'attention' to"),
        (cache_method(lambda self, x: x.keys[..., 0].log()), {}, "Faulty.score returned NaN"),
        (cache_method(nan_for_answers), {}, "Faulty.score returned NaN"),
        (cache_method(lambda self, x: (22.5 - x.positions).sqrt()), COMPILED, "Faulty.score returned NaN"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_fault_is_named_with_its_method(method, settings, message):
    torch.compiler.reset()
    with pytest.raises(VLMPruneError, match=message):
        generate(prune(tiny_model(), method), batch(prompt("llava", 2, "image", 2)), 8, **settings)


def test_a_result_that_was_left_on_the_host_is_named():
    model = prune(put(tiny_model()), cache_method(lambda self, x: torch.zeros(x.positions.shape)))
    with Pretend(), pytest.raises(VLMPruneError, match=r"Faulty.score must .* on cuda.*not on cpu"):
        model(**put(batch(prompt("llava", 2, "image", 2))))


def test_attributes_become_options_and_a_plan_saves_by_name(tmp_path):
    @register_method
    class Mine(TokenMethod):
        keep = 4
        backwards: bool = True
        needs: frozenset = frozenset({"encoder"})

        def score(self, tokens):
            return torch.arange(len(tokens)) * (1 if self.backwards else -1)

    prune(tiny_model(), "mine", backwards="false").save_pretrained(tmp_path)
    prune(model := tiny_model(), config=tmp_path)(**batch(prompt("llava", 2, "image", 2)))
    assert kept_positions(model) == [2, 3, 4, 5]
    assert last_report(model).plan == "mine(k=0, keep=4, positions=original, backwards=False)"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class FastV(TokenMethod):\n  score = len", "line 2.*one of vlmprune's own names"),
        ("class Mine(TokenMethod):\n  pass", "Mine must define score"),
        (
            "class Mine(TokenMethod):\n  score = len\n  alpha: float",
            "cannot be made from its defaults.*alpha",
        ),
        ("class Mine(TokenMethod):\n  score = len\n  version: int = 2", "option called version"),
        ("class Mine:\n  pass", "takes a subclass"),
        ("class Mine(TokenMethod)", "SyntaxError.*line 3"),
        ("class Mine(TokenMethod):\n  import nowhere", "line 4: ModuleNotFoundError"),
    ],
)
def test_a_bad_plug_in_is_named(tmp_path, source, message):
    (tmp_path / "bad.py").write_text(f"from vlmprune import *\n@register_method\n{source}\n")
    with pytest.raises(VLMPruneError, match=f"bad.py.*{message}"):
        load_plugin(tmp_path / "bad.py")


def test_a_plug_in_that_is_missing_or_registers_nothing(tmp_path):
    with pytest.raises(VLMPruneError, match="cannot read plug-in"):
        load_plugin(tmp_path / "mine.py")
    (tmp_path / "mine.py").write_text(EXAMPLES["fold"].replace("@register_method", ""))
    with pytest.raises(VLMPruneError, match="registers no method"):
        load_plugin(tmp_path / "mine.py")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_key_of_stored_answers_follows_the_source(tmp_path, encoding):
    def key(source):
        (tmp_path / "mine.py").write_bytes(source.replace("\n", "\r\n").encode(encoding))
        load_plugin(tmp_path / "mine.py")
        return plan_key(make_plan("keynorm", None, {}))

    source = EXAMPLES["keynorm"]
    assert key(source) == key(source) != key(source.replace("(1 /", "(2 /"))


def test_the_key_follows_the_code_of_a_class_with_no_file():
    def key(source):
        exec(source, {"__name__": "nowhere"})
        return plan_key(make_plan("keynorm", None, {}))

    source = EXAMPLES["keynorm"]
    assert key(source) == key(source) != key(source.replace("(1 /", "(2 /"))


def test_installed_packages_bring_methods_and_a_name_imports_nothing(tmp_path, monkeypatch):
    for name in ("installed_mine", "stray_mine"):
        (tmp_path / f"{name}.py").write_text(EXAMPLES["keynorm"].replace("@register_method", ""))
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    points = "[vlmprune.methods]\nbroken = nowhere:Thing\nkeynorm = installed_mine:KeyNorm\n"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    plugins._entry_points.cache_clear()
    with pytest.warns(VLMPruneWarning, match="broken .*did not load"):
        assert make_plan("keynorm", None, {"budget": 9}).cache.budget == 9
    for name in ("stray_mine", "stray_mine:KeyNorm", str(tmp_path / "stray_mine.py")):
        with pytest.raises(VLMPruneError, match="unknown method"):
            make_plan(name, None, {})
    assert "stray_mine" not in sys.modules


def test_a_thread_waits_for_the_installed_methods_that_another_is_loading(monkeypatch):
    started, answered = threading.Event(), threading.Event()

    class Slow(CacheMethod):
        def score(self, entries):
            raise NotImplementedError

    def load():
        started.set()
        answered.wait(0.5)  # it ends early only if the other thread has not waited
        plugins.METHODS["slow"] = Slow

    waiting = [SimpleNamespace(load=load)]
    monkeypatch.setattr(plugins, "_entry_points", lambda: waiting)
    (loader := threading.Thread(target=plugins.known_methods)).start()
    started.wait()
    names = list(plugins.known_methods())
    answered.set()
    loader.join()
    del plugins.METHODS["slow"]
    assert "slow" in names
