"""The demo, from Python. test_demo_browser.py tries the page itself."""

import configparser
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations, count, permutations

import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image
from support.paths import ROOT
from support.registry import VISION_METHODS
from support.tiny import decoder_of, save_checkpoint

from vlmprune import last_report, pruned
from vlmprune.apps.demo.app import build_page
from vlmprune.apps.demo.form import Form
from vlmprune.apps.demo.jobs import Job
from vlmprune.apps.demo.menu import SAVED, Menu
from vlmprune.apps.demo.sheet import Sheet, prune_line
from vlmprune.apps.demo.studio import Column, Studio
from vlmprune.apps.demo.uploads import Page, Uploads
from vlmprune.apps.demo.views import Views
from vlmprune.apps.viz.differences import marked
from vlmprune.apps.viz.plots import cache_split_plot, cost_plot, hit_rate_plot, image_share_plot
from vlmprune.io.loading import Checkpoint
from vlmprune.measure import encoder_cache
from vlmprune.methods import METHODS
from vlmprune.plan.plan import plan_for_call

LENGTH = 12


def fill(folder):
    save_checkpoint(folder / "model", "idefics3")
    for i in range(2):
        grey = Image.effect_mandelbrot((384, 256), (-2 + i, -1, 1, 1), 12).point(lambda x: 160 + x // 3)
        grey.convert("RGB").save(folder / f"{i}.png")
    return folder


def open_studio(folder):
    checkpoint = Checkpoint.open(str(folder / "model"))
    return Studio(checkpoint.load(torch.device("cpu"), torch.float32), checkpoint)


def direct(studio, images, question, length=LENGTH, **plan):
    checkpoint = studio.checkpoint
    inputs = checkpoint.inputs(images, question)
    with pruned(studio.model, **plan):
        tokens = studio.model.generate(**inputs, max_new_tokens=length)[0, inputs["input_ids"].shape[1] :]
    return checkpoint.processor.decode(tokens, skip_special_tokens=True).strip(), last_report(studio.model)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("demo"))


@pytest.fixture
def studio(folder):
    return open_studio(folder)


@pytest.fixture
def views(studio, folder):
    return Views(studio, Uploads(folder))


def form(folder, visitor):
    page = Page(str(folder / f"{visitor}.png"), 1, f"{visitor}.png", "")
    return Form(visitor, [page], f"w{visitor}", 1, LENGTH)


def shown(studio, folder, visitor, **plan):
    images, question = [Image.open(folder / f"{visitor}.png")], f"w{visitor}"
    answer, stock = (
        direct(studio, images, question, **x)[0] for x in (plan, {"method": "fastv", "keep": 1.0})
    )
    return f'<p class="vp-answer">{marked(answer, stock, True, True)}</p>'


def test_two_visitors_at_once_get_their_own_and_an_image_is_encoded_once(folder, studio, views):
    encodings, plans = [], [("fastv", {"k": 1, "keep": 0.25}), ("window", {"budget": 0.25})]
    studio.model.model.vision_model.register_forward_hook(lambda *_: encodings.append(1))

    def visit(visitor):
        return list(views.budgets(form(folder, visitor), plans[visitor][0], [25]))[-1][1]

    pages = [*ThreadPoolExecutor(2).map(visit, [0, 1]), visit(0)]
    assert len(encodings) == 2
    for visitor, page in zip([0, 1, 0], pages, strict=True):
        method, options = plans[visitor]
        assert shown(studio, folder, visitor, method=method, **options) in page


def test_every_method_on_offer_answers_as_it_does_directly(folder, studio, views):
    page = list(views.methods(form(folder, 0), [x for x in views.menu.lines if x in METHODS], 25))[-1][1]
    for plan in (
        {"method": "auto", "effort": 0.25},
        {"method": "tome", "patches": 0.25},
        {"method": "scope", "keep": 0.25},
    ):
        assert shown(studio, folder, 0, **plan) in page
    assert page.count('class="vp-answer"') == len(METHODS)  # with stock, and without exact
    assert page.count("patches, averaged over layers") == len(VISION_METHODS) + 1  # and auto


def test_stop_halts_the_model_at_its_next_layer_for_that_visitor_alone(folder, studio, views):
    calls, resume = [], threading.Event()

    def slow(*_):
        calls.append(1)
        if len(calls) == 4:
            resume.wait(60)

    decoder_of(studio.model).layers[0].register_forward_hook(slow)
    first, second = (views.budgets(form(folder, visitor), "fastv", [50]) for visitor in (0, 1))
    while len(calls) < 4:
        next(first)
    assert 'class="vp-answer">w' in next(first)[1]  # an answer shows before it is finished
    while "Waiting" not in next(second)[0]:
        pass
    views.jobs.stop(0)
    resume.set()
    assert "Stopped" in list(first)[-1][0]
    assert "Done" in list(second)[-1][0]
    assert len(calls) == 4 + 2 * LENGTH


@pytest.fixture
def drifting_clock(monkeypatch):
    """Every pass is quicker than the last. Recording takes 1 second more, and recording keys another 2."""
    encode, passes = encoder_cache.encode, count(100, -10)

    def timed(family, visual, plan):
        added = plan.records + 2 * plan.records_keys if plan else 0
        return replace(encode(family, visual, plan), seconds=next(passes) + added, selection_seconds=added)

    monkeypatch.setattr(encoder_cache, "encode", timed)


def test_each_plan_is_charged_the_encoder_time_that_it_would_take_alone(folder, studio, drifting_clock):
    added = {"scope": 1, "visionzip": 3, "random": 0}
    for names in [["visionzip"], ["scope"], *permutations(added)]:
        columns = [Column("Unpruned"), *(Column(x, {"method": x}) for x in names)]
        studio.compare(studio.ask([Image.open(folder / "0.png")], "w0", Job()), columns, 2)
        stock, *times = (x.measures.timing.encoder for x in columns)
        assert [x - stock for x in times] == [added[x] for x in names]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_pass_that_records_more_changes_no_earlier_time(folder, studio, drifting_clock, tmp_path, on_disk):
    (visual,) = studio.ask([Image.open(folder / "0.png")], "w0", Job()).visuals
    cache = studio.features
    if on_disk:
        cache = encoder_cache.DiskEncoderCache(cache.family, [], tmp_path, "tiny")
    got = [cache.get(visual, plan_for_call(x).encoder) for x in ["random", "scope", "visionzip"] * 2]
    assert [(x.seconds, x.selection_seconds) for x in got] == [(100, 0), (101, 1), (103, 3)] * 2


def test_columns_name_what_differs_and_none_repeats(studio, views, tmp_path):
    columns = views.menu.at_budgets("kivi", [75, 50, 25, 10, 5], k=1)
    assert [(x.title, x.plan["bits"]) for x in columns] == [(f"kivi at {n} bits", n) for n in (8, 3, 2)]
    assert [x.title for x in views.menu.at_one_budget(["kivi", "h2o"], 25, k=1)] == ["kivi at 3 bits", "h2o"]
    (tmp_path / "vlmprune.yaml").write_text("version: 1\nmethod: fastv+kivi\nk: 1\nkeep: 0.5\nbits: 8\n")
    columns = Menu(replace(studio.checkpoint, name=str(tmp_path))).at_budgets(SAVED, [50, 25], k=1)
    assert [x.title for x in columns] == [SAVED, "saved plan at 25%, 3 bits"]


def test_each_kind_of_method_has_its_own_legend(folder, views):
    legends = {"fastv": "dark patches were dropped", "snapkv": "still holds it", "kivi": "in fewer bits"}
    for name in legends:
        parts = list(views.methods(form(folder, 0), [name], 25))[-1]
        assert [x for x, text in legends.items() if text in parts.results] == [name]
        assert ("Recent entries are the newest tokens" in parts.details) == (name == "snapkv")


def test_no_labels_of_a_chart_collide_or_are_cut_off():
    costs = dict.fromkeys(["cache memory", "prefill", "first token, with encoder"], [1.0] * 6)
    for figure in [
        cost_plot(["unpruned", "75%, 8 bits", "50%, 8 bits", "25%, 3 bits", "10%", "5%"], costs),
        cache_split_plot("fastv+lookm", {x: [900.0] * 126 for x in ("text", "image", "recent")}),
        image_share_plot([0.5] * 126, 0.9),
        hit_rate_plot([0.5] * 126, 10_000),
    ]:
        FigureCanvasAgg(figure).draw()
        boxes = [x.get_window_extent().padded(2) for x in figure.axes[0].get_xticklabels()]
        assert len(boxes) > 2 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))
        assert 0 <= figure.get_tightbbox().x0 < figure.get_tightbbox().x1 <= figure.get_figwidth()


def test_a_failure_leaves_settled_cards(folder, views):
    def fail(*_):
        raise MemoryError("no room")

    decoder_of(views.studio.model).layers[0].register_forward_hook(fail)
    parts = list(views.budgets(form(folder, 0), "fastv", [50]))[-1]
    assert "MemoryError: no room" in parts.status
    assert ">failed<" in parts.results and ">not run<" in parts.results and "vp-blank" not in parts.results


def test_an_answer_that_ends_is_not_marked_as_cut(folder, studio):
    words = direct(studio, [Image.open(folder / "0.png")], "w0", method="fastv", keep=1.0)[0].split()
    studio.model.generation_config.eos_token_id = studio.checkpoint.processor.tokenizer.vocab[words[2]]
    studio = Studio(studio.model, studio.checkpoint)
    columns = [Column("a"), Column("b", {"method": "fastv", "keep": 1.0})]
    studio.compare(studio.ask([Image.open(folder / "0.png")], "w0", Job()), columns, LENGTH)
    cards = Sheet(columns).cards()
    assert ">same<" in cards and "vp-cut" not in cards


def test_only_uploads_are_opened(folder, studio):
    views = Views(studio, Uploads(folder / "model"))
    outside = replace(form(folder, 0), pages=[Page(str(folder / "model" / ".." / "0.png"), 1, "0.png", "")])
    assert "0.png is not among this server" in list(views.budgets(outside, "fastv", [50]))[-1].status


def test_a_saved_plan_keeps_its_options_at_each_budget_and_a_bad_one_is_named(studio, tmp_path):
    checkpoint = replace(studio.checkpoint, name=str(tmp_path))
    (tmp_path / "vlmprune.yaml").write_text("version: 1\nmethod: fastv+snapkv\nk: 1\nkeep: 20\nwindow: 4\n")
    as_saved, resized = Menu(checkpoint).at_budgets(SAVED, [25], k=3)
    for column, sizes in [(as_saved, {"keep": 20}), (resized, {"keep": 0.25, "budget": 0.25})]:
        copied = eval(prune_line(column), {"prune": lambda _, **plan: plan_for_call(plan), "model": None})
        assert copied == plan_for_call({"method": "fastv+snapkv", "k": 1, "window": 4, **sizes})

    (tmp_path / "vlmprune.yaml").write_text("version: 1\nmethod: fastv\nk: 99\n")
    studio.checkpoint = checkpoint
    page = build_page(Views(studio, Uploads()), {"An example": ([], "w1")})
    values = [getattr(block, "value", None) for block in page.blocks.values()]
    assert any("cannot be used: k=99 is out of range" in str(value) for value in values)
    assert "fastv" in values and SAVED not in values


@pytest.mark.parametrize(
    ("answer", "unpruned", "cuts", "expected"),
    [
        ("a red cup, here", "a cup here", (), "a <mark>red</mark> cup<mark>,</mark> here"),
        (
            "a cup",
            "a big red cup here",
            (),
            "a<span> <del>big red</del></span> cup<span> <del>here</del></span>",
        ),
        ("of tea.", "of coffee.", (), "of<span> <del>coffee</del></span> <mark>tea</mark>."),
        ("a cup", "a cup of tea", (True, False), "a cup"),
        ("a mug", "a cup of tea", (True, False), "a<span> <del>cup</del></span> <mark>mug</mark>"),
        ("a cup of tea", "a cup", (False, True), "a cup of tea"),
        ("<b>1", "<i>1", (), "<span><del>&lt;i&gt;</del></span><mark>&lt;b&gt;</mark>1"),
        ("一杯茶", "一杯水", (), "一杯<span><del>水</del></span><mark>茶</mark>"),
    ],
)
def test_differences_are_marked(answer, unpruned, cuts, expected):
    assert marked(answer, unpruned, *cuts) == expected


@pytest.mark.parametrize("ending", ["", "stopped"])
def test_answers_are_text(ending):
    attack = '<img src=x onerror="alert(1)"> & **bold**'
    columns = [Column("a", answer=attack), Column("<b>", {"method": "x"}, answer=attack + " <i>")]
    cards = Sheet([replace(x, has_begun=True) for x in columns]).cards(ending)
    assert "&lt;img" in cards and not any(tag in cards for tag in ("<img", "<b>", "<i>"))


def test_a_plot_with_no_points_says_why():
    assert "nothing to hit" in hit_rate_plot([None, None], 32).axes[0].texts[0].get_text()
    assert not hit_rate_plot([None, 0.5], 32).axes[0].texts


def test_the_spaces_requirements_are_the_packages():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    needed = setup["options"]["install_requires"].split() + setup["options.extras_require"]["demo"].split()
    assert (ROOT / "demo" / "requirements.txt").read_text().split() == needed


def test_an_answer_that_loops_is_stopped_and_its_card_says_so(folder, studio):
    studio.model.generation_config.sequence_bias = [[[40], 1000.0]]
    columns = [Column("unpruned")]
    studio.compare(studio.ask([Image.open(folder / "0.png")], "w1", Job()), columns, 500)
    assert "Cut at 400 tokens, as it kept repeating itself." in Sheet(columns).cards()
