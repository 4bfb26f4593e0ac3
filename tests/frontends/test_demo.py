"""The demo, in headless Chromium and from Python."""

import base64
import configparser
import io
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support.paths import ROOT
from support.server import serving
from support.tiny import decoder_of, save_checkpoint

from vlmprune import last_report, overlay, pruned
from vlmprune.demo import markup
from vlmprune.demo.studio import Column, Studio
from vlmprune.demo.views import Form, Views
from vlmprune.io.loading import Checkpoint
from vlmprune.methods import METHODS

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
pytestmark = pytest.mark.xdist_group("demo")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    save_checkpoint(folder / "model", "idefics3")
    for i in range(2):
        grey = Image.effect_mandelbrot((384, 256), (-2 + i, -1, 1, 1), 12).point(lambda x: 160 + x // 3)
        grey.convert("RGB").save(folder / f"{i}.png")
    return folder


@pytest.fixture
def studio(folder):
    checkpoint = Checkpoint.open(str(folder / "model"))
    return Studio(checkpoint.load(torch.device("cpu"), torch.float32), checkpoint)


@pytest.fixture(scope="module")
def browser(folder):
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    command = [sys.executable, ROOT / "demo" / "app.py", "--model", folder / "model"]
    with serving(command, cwd=folder) as address, sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=QUIET), address


@pytest.fixture
def page(browser):
    chromium, address = browser
    page, asked = chromium.new_page(viewport={"width": 1400, "height": 900}), []
    page.on("request", lambda request: asked.append(request.url))
    page.set_default_timeout(90_000)
    expect.set_options(timeout=90_000)
    page.goto(address)
    yield page
    page.close()
    assert [url for url in asked if not url.startswith((address, "data:", "blob:"))] == []


def clear(page):
    page.locator("#pictures").get_by_role("button", name="Clear").click()


def upload(page, path):
    clear(page)
    page.locator("#pictures input[type=file]").set_input_files(path)
    page.locator("#pictures img").first.wait_for(state="attached")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def direct(studio, image, question, **plan):
    checkpoint = studio.checkpoint
    inputs = checkpoint.inputs([image], question)
    with pruned(studio.model, **plan):
        tokens = studio.model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
    return checkpoint.processor.decode(tokens, skip_special_tokens=True).strip(), last_report(studio.model)


def test_an_upload_is_compared_at_three_budgets(page, folder, studio):
    upload(page, folder / "0.png")
    page.get_by_label("Question").fill("w1 w2")
    press(page, "Compare budgets")
    expect(page.get_by_role("status").filter(has_text="Done")).to_be_visible()
    cards, image = page.locator(".vp-card").all(), Image.open(folder / "0.png")
    assert len(cards) == 4
    answers = set()
    for card, keep, kept in zip(cards, [1.0, 0.5, 0.25, 0.1], [112, 56, 28, 11], strict=True):
        answer, report = direct(studio, image, "w1 w2", method="fastv", k=3, keep=keep)
        assert card.locator(".vp-answer").inner_text() == answer
        assert card.locator("dd").first.inner_text() == f"{kept} of 112"
        assert (card.locator("mark").count() > 0) == (answer != cards[0].locator(".vp-answer").inner_text())
        shown = Image.open(
            io.BytesIO(base64.b64decode(card.locator("img").get_attribute("src").split(",")[1]))
        )
        expected = overlay(image, report, studio.checkpoint.processor)
        assert np.abs(np.asarray(shown, float) - np.asarray(expected, float)).mean() < 3
        answers.add(answer)
    assert len(answers) > 1
    expect(page.get_by_alt_text("Cost against budget")).to_be_visible()
    expect(page.get_by_text('prune(model, method="fastv", k=3, keep=0.25)')).to_be_visible()
    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 380")


def test_bad_input_gets_a_message_and_the_other_views_still_work(page, folder):
    def refused(message):
        press(page, "Compare budgets")
        expect(page.locator(".vp-problem")).to_contain_text(message)

    for question, message in [
        (" ", "is empty"),
        ("w " * 3000, "limit is 4,000"),
        ("<image>", "<image> from the"),
    ]:
        page.get_by_label("Question").fill(question)
        refused(message)
    page.get_by_label("Question").fill("w1")
    (folder / "cut.png").write_bytes((folder / "0.png").read_bytes()[:500])
    Image.new("1", (13_000, 13_000)).save(folder / "huge.png")
    for name, message in [
        ("cut.png", "image cut.png: it is truncated"),
        ("huge.png", "huge.png is too large"),
    ]:
        upload(page, folder / name)
        refused(message)
    clear(page)
    refused("Add an image")
    (folder / "heavy.png").write_bytes(bytes(51 * 2**20))
    page.locator("#pictures input[type=file]").set_input_files(folder / "heavy.png")
    expect(page.get_by_text("exceed the maximum allowed size").first).to_be_visible()

    press(page, "Two images")
    expect(page.get_by_label("Question")).to_have_value("What does each image show?")
    page.get_by_role("tab", name="Methods").click()
    press(page, "Compare methods")
    expect(page.get_by_alt_text("The cache of snapkv, by layer")).to_be_visible()
    page.get_by_role("tab", name="Attention").click()
    press(page, "Inspect")
    expect(page.get_by_alt_text("Attention over the image in layer 2")).to_be_visible()
    page.get_by_role("slider", name="Layer to draw").press("ArrowRight")
    expect(page.get_by_alt_text("Attention over the image in layer 3")).to_be_visible()


def test_it_listens_on_this_machine_only(browser):
    port = int(browser[1].rpartition(":")[2])
    sockets = [x for child in psutil.Process().children() for x in child.net_connections()]
    assert {x.laddr.ip for x in sockets if x.status == "LISTEN" and x.laddr.port == port} == {"127.0.0.1"}


def form(folder, visitor):
    return Form(visitor, [str(folder / f"{visitor}.png")], f"w{visitor}", 1, 40)


def test_two_visitors_at_once_get_their_own_and_an_image_is_encoded_once(folder, studio):
    views, encodings, plans = (
        Views(studio),
        [],
        [("fastv", {"k": 1, "keep": 0.25}), ("window", {"budget": 0.25})],
    )
    studio.model.model.vision_model.register_forward_hook(lambda *_: encodings.append(1))

    def visit(visitor):
        return list(views.budgets(form(folder, visitor), plans[visitor][0], [25]))[-1][1]

    pages = [*ThreadPoolExecutor(2).map(visit, [0, 1]), visit(0)]
    assert len(encodings) == 2
    for visitor, page in zip([0, 1, 0], pages, strict=True):
        image, (method, options) = Image.open(folder / f"{visitor}.png"), plans[visitor]
        stock = direct(studio, image, f"w{visitor}", method="fastv", keep=1.0)[0]
        assert markup.marked(direct(studio, image, f"w{visitor}", method=method, **options)[0], stock) in page


def test_every_method_on_offer_answers_as_it_does_directly(folder, studio):
    page = list(Views(studio).methods(form(folder, 0), list(filter(studio.fits, METHODS)), 25))[-1][1]
    image = Image.open(folder / "0.png")
    stock = direct(studio, image, "w0", method="fastv", keep=1.0)[0]
    for plan in (
        {"method": "auto", "effort": 0.25},
        {"method": "tome", "patches": 0.25},
        {"method": "scope", "keep": 0.25},
    ):
        assert markup.marked(direct(studio, image, "w0", **plan)[0], stock) in page
    assert page.count('class="vp-answer"') == len(METHODS) + 1
    assert page.count("patches, averaged over layers") == 4


def test_stop_halts_the_model_at_its_next_layer_for_that_visitor_alone(folder, studio):
    views, calls, resume = Views(studio), [], threading.Event()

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
    assert len(calls) == 4 + 2 * 40


def test_answers_are_text():
    attack = '<img src=x onerror="alert(1)"> & **bold**'
    cards = markup.Sheet(
        [Column("a", answer=attack), Column("<b>", {"method": "x"}, answer=attack + " <i>")]
    ).cards()
    assert not any(tag in cards for tag in ("<img", "<b>", "<i>"))
    assert markup.marked("a red cup, here", "a cup here") == "a <mark>red</mark> cup<mark>,</mark> here"


def test_the_spaces_requirements_are_the_packages():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    needed = setup["options"]["install_requires"].split() + setup["options.extras_require"]["demo"].split()
    assert (ROOT / "demo" / "requirements.txt").read_text().split() == needed
