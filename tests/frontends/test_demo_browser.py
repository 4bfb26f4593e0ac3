"""The demo's page, in headless Chromium. The tests share one server and one browser."""

import base64
import io
import re
import shutil
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support.paths import ROOT
from support.server import serving
from test_demo import direct, fill, open_studio

from vlmprune import overlay
from vlmprune.io.documents import open_pages
from vlmprune.methods import METHODS

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
pytestmark = [pytest.mark.xdist_group("demo"), pytest.mark.slow]
# The Space's own program, with changes that spare the tests any reliance on speed. The encoder's n-th pass
# is said to take n seconds. While a file named "hold" exists, an answer waits at its third token, and while
# "linger" does, a request stays open after its last results.
SERVER = f"""
import dataclasses, itertools, os, runpy, time
from vlmprune.apps.demo.views import Views
from vlmprune.io.loading import Checkpoint
from vlmprune.measure import encoder_cache

encode, load, passes, steps = encoder_cache.encode, Checkpoint.load, itertools.count(1), []
encoder_cache.encode = lambda *x: dataclasses.replace(encode(*x), seconds=next(passes), selection_seconds=0)

def hold(*_):
    steps[:] = [*steps, 1] if os.path.exists("hold") else []
    while len(steps) >= 3 and os.path.exists("hold"):
        time.sleep(0.02)

def load_with_hold(*arguments):
    model = load(*arguments)
    model.lm_head.register_forward_hook(hold)
    return model

def linger(*arguments, budgets=Views.budgets):
    yield from budgets(*arguments)
    while os.path.exists("linger"):
        time.sleep(0.02)

Checkpoint.load, Views.budgets = load_with_hold, linger
runpy.run_path({str(ROOT / "demo" / "app.py")!r}, run_name="__main__")
"""
DROP = """(target, [name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  target.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""
WITHOUT_OMISSIONS = (
    """answer => [...answer.childNodes].map(x => x.tagName == "SPAN" ? "" : x.textContent).join("")"""
)
# Each visible text with its WCAG contrast against the backgrounds behind it. Disabled buttons are exempt.
CONTRASTS = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = colours => {
    for (const colour of ["white", ...colours]) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(x => x / 255)
      .map(x => x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  document.getAnimations().filter(x => x instanceof CSSTransition).forEach(x => x.finish());
  const hasText = x => x.matches("textarea, input[type=number], input[role]")
    || [...x.childNodes].some(node => node.nodeType == 3 && node.data.trim());
  return [...document.body.querySelectorAll("*")]
    .filter(x => hasText(x) && x.checkVisibility({visibilityProperty: true, opacityProperty: true}))
    .filter(x => !x.closest(":disabled, [aria-hidden=true], .sr-only"))
    .map(x => {
      const behind = [];
      let opacity = 1;
      for (let at = x; at; at = at.parentElement) {
        behind.unshift(getComputedStyle(at).backgroundColor);
        opacity *= getComputedStyle(at).opacity;
      }
      const ink = `color-mix(in srgb, ${getComputedStyle(x).color} ${100 * opacity}%, transparent)`;
      const ratio = luminance([...behind, ink]) / luminance(behind);
      return [(x.textContent || x.value).slice(0, 40), Math.max(ratio, 1 / ratio)];
    });
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = fill(tmp_path_factory.mktemp("demo"))
    (folder / "model" / "vlmprune.yaml").write_text("version: 1\nmethod: fastv\nk: 1\nkeep: 0.75\n")
    return folder


@pytest.fixture(scope="module")
def studio(folder):
    return open_studio(folder)


@pytest.fixture(scope="module")
def browser(folder):
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    command = [sys.executable, "-c", SERVER, "--model", folder / "model"]
    with serving(command, cwd=folder) as address, sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=found, args=QUIET)
        yield chromium.new_page(viewport={"width": 1400, "height": 900}), address


@pytest.fixture
def page(browser):
    """Loaded afresh in the same tab, whose cache makes that quick."""
    (page, address), asked, errors = browser, [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.set_default_timeout(90_000)
    expect.set_options(timeout=90_000)
    page.set_viewport_size({"width": 1400, "height": 900})
    page.goto(address)
    yield page
    assert [url for url in asked if not url.startswith((address, "data:", "blob:"))] == []
    assert not errors and not page.locator(".toast-body").count()


@contextmanager
def held(folder, name="hold"):
    (folder / name).touch()
    try:
        yield
    finally:
        (folder / name).unlink()


def seen(page, selector):
    return page.locator(selector).filter(visible=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def choose(page, label, option):
    page.get_by_label(label, exact=True).filter(visible=True).click()
    page.get_by_role("option", name=re.compile(f"^{option}(:|$)")).click()


def tick(page, *names):
    for name in names:
        page.get_by_role("checkbox", name=name, exact=True).click()


def box(page, label):
    return page.get_by_label(f"number input for {label}")


def shorten(page, tokens=4):
    page.get_by_role("button", name="Settings").click()
    box(page, "Longest answer").fill(str(tokens))


def upload(page, *paths, button="Upload"):
    with page.expect_file_chooser() as chooser:
        press(page, button)
    chooser.value.set_files(paths)


def expect_images(page, *titles):
    expect(page.locator("#images figcaption")).to_have_text(titles)


def run(page, button, *titles):
    press(page, button)
    expect(seen(page, ".vp-card h3")).to_contain_text(["Unpruned", *titles])
    expect(seen(page, ".vp-results .vp-status")).to_have_text("Done")
    return seen(page, ".vp-card").all()


def answer_of(card):
    return card.locator(".vp-answer").evaluate(WITHOUT_OMISSIONS)


def figure(card, name):
    return card.locator("dl div", has_text=name).locator("dd").inner_text()


def expect_legible(page):
    for theme in ("light", "dark"):
        page.evaluate("theme => document.body.classList.toggle('dark', theme == 'dark')", theme)
        contrasts = page.evaluate(CONTRASTS)
        assert len(contrasts) > 15 and [x for x in contrasts if x[1] < 4.5] == [], theme


def test_an_upload_replaces_the_example_and_is_compared_at_three_budgets(page, folder, studio):
    upload(page, folder / "1.png")
    expect_images(page, "1.png")
    upload(page, folder / "0.png", button="Add more")
    expect_images(page, "1.png", "0.png")
    press(page, "Remove 0.png")
    expect_images(page, "1.png")
    name = "<b>${1}{{x}}.png"
    page.locator("#images img").evaluate(DROP, [name, list((folder / "0.png").read_bytes())])
    expect_images(page, name)

    page.get_by_role("textbox", name="Question").fill("w1 w2")
    choose(page, "Method", "fastv")
    cards = run(page, "Compare budgets", "fastv at 50%", "fastv at 25%", "fastv at 10%")
    image, answers = Image.open(folder / "0.png"), set()
    for card, keep, kept in zip(cards, [1.0, 0.5, 0.25, 0.1], [112, 56, 28, 11], strict=True):
        answer, report = direct(studio, [image], "w1 w2", 40, method="fastv", k=3, keep=keep)
        assert answer_of(card) == answer
        assert figure(card, "Image tokens") == f"{kept} of 112"
        assert (card.locator("mark").count() > 0) == (answer != answer_of(cards[0]))
        source = card.locator("img").get_attribute("src")
        shown = Image.open(io.BytesIO(base64.b64decode(source.split(",")[1])))
        expected = overlay(image, report, studio.checkpoint.processor)
        assert np.abs(np.asarray(shown, float) - np.asarray(expected, float)).mean() < 3
        answers.add(answer)
    assert len(answers) > 1
    expect(page.get_by_alt_text("Cost against budget")).to_be_visible()
    expect(page.get_by_text('prune(model, method="fastv", k=3, keep=0.25)')).to_be_visible()
    page.context.grant_permissions(["clipboard-read"])
    press(page, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == seen(page, ".vp-code pre").inner_text()
    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 380")


def test_a_bad_file_is_refused_with_its_reason_and_a_pdf_works(page, folder, studio):
    (folder / "notes.txt").write_text("Some notes.")
    (folder / "cut.png").write_bytes((folder / "0.png").read_bytes()[:500])
    Image.new("1", (13_000, 13_000)).save(folder / "huge.png")
    with (folder / "heavy.png").open("wb") as heavy:
        heavy.truncate(60 * 2**20)
    reasons = {
        "notes.txt": "notes.txt is .*not a PDF, or an image",
        "cut.png": "image cut.png: it is truncated",
        "huge.png": "huge.png is too large",
        "heavy.png": "heavy.png is too large at 60.0 MB: the limit is 50 MB",
    }
    upload(page, folder / "0.png", *(folder / name for name in reasons))
    expect(page.locator("#upload .vp-problem")).to_contain_text(re.compile(".*".join(reasons.values())))
    expect_images(page, "coffee.jpg")

    sheets = [Image.open(folder / f"{i % 2}.png").resize((48, 32)) for i in range(9)]
    for name, count in [("long.pdf", 9), ("short.pdf", 2), ("moving.gif", 2)]:
        sheets[0].save(folder / name, save_all=True, append_images=sheets[1:count])
    upload(page, folder / "moving.gif", folder / "long.pdf", folder / "0.png")
    expect_images(page, "moving.gif", *(f"long.pdf, page {n}" for n in range(1, 8)))
    notices = ["moving.gif is animated", "long.pdf has 9 pages, and only the first 7", "is 8 images: 0.png"]
    expect(page.locator("#upload .vp-notice")).to_contain_text(notices)
    upload(page, folder / "0.png", button="Add more")
    expect(page.locator("#upload .vp-problem")).to_contain_text("The limit is 8 images")

    page.route("**/queue/join*", lambda x: x.fulfill(status=503, json={"detail": "Queue is full"}), times=1)
    upload(page, folder / "0.png")
    expect(page.locator("#upload .vp-problem")).to_contain_text("too busy")
    page.locator(".toast-close").first.click()
    expect(page.locator(".toast-body")).to_have_count(0)

    upload(page, folder / "short.pdf")
    expect_images(page, "short.pdf, page 1", "short.pdf, page 2")
    page.get_by_role("textbox", name="Question").fill("w1")
    shorten(page, 8)
    tick(page, "50%", "25%", "10%")
    card = run(page, "Compare budgets", "saved plan")[1]
    pages = list(open_pages(folder / "short.pdf"))
    assert answer_of(card) == direct(studio, pages, "w1", 8, config=folder / "model")[0]


def test_a_bad_form_gets_a_message(page):
    def refused(message):
        press(page, "Compare budgets")
        expect(page.locator(".vp-problem")).to_contain_text(message)

    for question, message in [(" ", "is empty"), ("w " * 3000, "is 4,000"), ("<image>", "<image> from the")]:
        page.get_by_role("textbox", name="Question").fill(question)
        refused(message)
    shorten(page, 2.5)
    refused("must be a whole number from 2 to 1024, not 2.5")
    press(page, "Remove coffee.jpg")
    expect_images(page)
    refused("Add an image")


def test_a_bad_value_leaves_the_results_and_its_message_clears(page):
    shorten(page)
    tick(page, "50%", "25%")
    question, problem = page.get_by_role("textbox", name="Question"), page.locator(".vp-problem")
    question.fill("w1")
    answers = [answer_of(card) for card in run(page, "Compare budgets", "saved plan", "at 10%")]
    for field, bad in [(question, " "), (question, "<image>"), (box(page, "Longest answer"), "2.5")]:
        good = field.input_value()
        field.fill(bad)
        press(page, "Compare budgets")
        expect(problem).to_be_visible()
        assert [answer_of(card) for card in seen(page, ".vp-card").all()] == answers
        expect(page.get_by_alt_text("Cost against budget")).to_be_visible()
        expect(seen(page, ".vp-old")).to_be_visible()
        field.fill(good)
        expect(page.locator(".vp-problem, .vp-old")).to_have_count(0)


def test_a_run_holds_up_no_upload_and_only_its_own_stop_ends_it(page, folder):
    (folder / "bad.txt").write_text("Some notes.")
    shorten(page)
    with held(folder):
        press(page, "Compare budgets")
        expect(seen(page, ".vp-answer").first).to_contain_text("w")
        upload(page, folder / "bad.txt")
        expect(page.locator("#upload .vp-problem")).to_contain_text("bad.txt")
        upload(page, folder / "0.png")
        expect_images(page, "0.png")
        expect(page.get_by_role("button", name="Two images")).to_be_enabled()
        expect(page.get_by_role("button", name="Compare budgets")).to_be_disabled()
        tab(page, "Methods")
        press(page, "Compare methods")
        expect(seen(page, ".vp-busy")).to_contain_text("Waiting for the model")
        press(page, "Stop")
        expect(seen(page, ".vp-results .vp-status")).to_have_text("Stopped")
        tab(page, "Attention")
        press(page, "Inspect")
        expect(seen(page, ".vp-busy")).to_contain_text("Waiting for the model")
    expect(page.locator(".vp-map")).to_be_visible()
    tab(page, "Budgets")
    expect(seen(page, ".vp-results .vp-status")).to_have_text("Done")
    expect(seen(page, ".vp-card dl")).to_have_count(5)


def test_buttons_are_disabled_during_an_upload(page, folder):
    def expect_disabled(is_disabled, *names):
        for name in names:
            button = page.get_by_role("button", name=name, exact=True)
            expect(button).to_have_js_property("disabled", is_disabled)

    sent = []
    page.route("**/upload", lambda route: sent.append(route), times=1)
    upload(page, folder / "0.png")
    expect_disabled(True, "Compare budgets", "Two images", "Remove coffee.jpg")
    tab(page, "Attention")
    expect_disabled(True, "Inspect")
    sent[0].continue_()
    expect_disabled(False, "Inspect", "Two images", "Remove 0.png")
    tab(page, "Budgets")
    expect_disabled(False, "Compare budgets")


def test_a_phone_has_large_targets_and_filters_for_the_methods(page):
    def expect_usable():
        targets = seen(page, "button:not([aria-hidden=true] *), summary, label:has([type=checkbox])")
        sizes = targets.evaluate_all("all => all.map(x => [x.outerHTML, x.offsetWidth, x.offsetHeight])")
        assert len(sizes) > 10 and [x for x in sizes if min(x[1:]) < 44] == []
        page.wait_for_function("document.documentElement.scrollWidth <= 380")

    page.set_viewport_size({"width": 380, "height": 800})
    shorten(page)
    page.get_by_label("Method", exact=True).click()
    page.keyboard.type("kivi")
    expect(page.get_by_role("option")).to_contain_text(["kivi: "])
    expect(page.get_by_role("option")).to_have_count(1)
    page.get_by_role("option").click()
    tick(page, "50%", "25%", "5%")
    assert len(run(page, "Compare budgets", "kivi at 2 bits")) == 2  # 10% and 5% are the same plan
    expect_usable()
    tab(page, "Methods")
    page.get_by_label("Filter the methods").fill("Zip")
    expect(seen(page, "#methods label")).to_have_text([x for x in METHODS if "zip" in x])
    tick(page, "visionzip")
    run(page, "Compare methods", "saved plan", "lookm", "snapkv", "visionzip")
    expect_usable()


def test_a_press_just_after_the_results_is_not_lost(page, folder):
    shorten(page)
    with held(folder, "linger"):
        run(page, "Compare budgets")
        page.get_by_role("textbox", name="Question").fill(" ")
        button = page.get_by_role("button", name="Compare budgets")
        was_pressed = button.is_enabled()
        if was_pressed:
            button.click()
    if not was_pressed:
        button.click()
    expect(page.locator(".vp-problem")).to_contain_text("is empty")


def test_the_first_example_starts_with_the_saved_plan_and_times_its_encoder_fairly(page):
    expect(page.get_by_text("This model has a saved plan")).to_contain_text("fastv(k=1, keep=0.75")
    shorten(page)
    tick(page, "50%", "25%", "10%")
    (stock,) = {figure(card, "Encoder") for card in run(page, "Compare budgets", "saved plan")}
    assert stock != "1.00 s"  # the warm-up's pass
    tab(page, "Methods")
    tick(page, "lookm", "snapkv", "scope")
    assert len({figure(card, "Encoder") for card in run(page, "Compare methods", "saved", "scope")}) == 1
    before = float(figure(seen(page, ".vp-card").first, "Encoder").split()[0])
    tick(page, "scope", "tome")
    cards = run(page, "Compare methods", "saved", "tome")
    assert [figure(card, "Encoder") for card in cards] == [f"{before + n:.2f} s" for n in (1, 1, 2)]


def test_results_are_marked_as_old_when_an_input_changes(page, folder):
    old, question = seen(page, ".vp-old"), page.get_by_role("textbox", name="Question")
    shorten(page)
    tick(page, "50%", "25%", "10%")
    with held(folder):
        press(page, "Compare budgets")
        expect(seen(page, ".vp-answer").first).to_contain_text("w")
        asked = question.input_value()
        question.fill("w3")
    expect(seen(page, ".vp-results .vp-status")).to_have_text("Done")
    expect(old).to_contain_text("These results are old")
    expect(seen(page, ".vp-card img").first).to_have_css("filter", "grayscale(1)")
    expect_legible(page)
    question.fill(asked)
    expect(old).to_have_count(0)
    choose(page, "Method", "grid")
    expect(old).to_be_visible()
    choose(page, "Method", "saved plan")
    expect(old).to_have_count(0)
    upload(page, folder / "0.png")
    expect(old).to_be_visible()
    press(page, "Compare budgets")
    expect(old).to_have_count(0)
    expect(seen(page, ".vp-results .vp-status")).to_have_text("Done")


def test_the_attention_map_is_of_the_layer_shown(page, folder):
    press(page, "Two images")
    expect(page.get_by_role("textbox", name="Question")).to_have_value("What does each image show?")
    tab(page, "Attention")
    caption, layer = page.locator(".vp-map figcaption"), box(page, "Layer to draw")
    with held(folder):
        press(page, "Inspect")
        expect(seen(page, ".vp-busy")).to_contain_text("Following")
        page.get_by_role("slider", name="Layer to draw").press("ArrowRight")
    expect(caption).to_contain_text("Layer 3:")
    third = page.get_by_alt_text("Attention over the image in layer 3").get_attribute("src")
    expect(caption.locator(".vp-key i")).to_have_css("background-image", re.compile("linear-gradient"))
    expect_legible(page)
    layer.fill("")
    expect(page.locator(".vp-problem")).to_contain_text(re.compile("The layer must be .* its box is empty"))
    expect(caption).to_have_count(0)
    layer.fill("1")
    expect(caption).to_contain_text("Layer 1:")
    assert page.get_by_alt_text("Attention over the image in layer 1").get_attribute("src") != third


def test_a_cache_with_no_image_left_is_explained(page):
    page.get_by_role("textbox", name="Question").fill(" ".join(f"w{i}" for i in range(30)))
    tab(page, "Methods")
    shorten(page)
    tick(page, "saved plan")
    choose(page, "Budget", "5%")
    card = run(page, "Compare methods", "lookm", "snapkv")[1]
    assert figure(card, "Image tokens").startswith("0 of ")
    expect(card.locator(".vp-image")).to_contain_text("No image tokens are left")
    expect(card).to_contain_text("32 entries on average: 0 of the image, and 32 of the prompt's text")
    expect(card).to_contain_text(re.compile("The budget counts text too.*were merged"))
    expect(page.get_by_alt_text("The cache of snapkv, by layer")).to_be_visible()
    expect_legible(page)


def test_there_is_no_plot_without_a_cache_method(page):
    tab(page, "Methods")
    shorten(page)
    tick(page, "lookm", "snapkv")
    run(page, "Compare methods", "saved plan")
    expect(seen(page, ".vp-details")).to_contain_text("Tick a cache method")
    assert page.locator(".vp-charts").count() == 0


def test_a_cut_answer_is_marked_and_is_not_called_the_same(page):
    shorten(page, 2)
    choose(page, "Method", "window")
    tick(page, "25%", "10%")
    cards = run(page, "Compare budgets", "window at 50%")
    expect(seen(page, ".vp-cut")).to_contain_text(["Cut at 2 tokens"] * 2)
    assert answer_of(cards[0]) == answer_of(cards[1])
    expect(cards[1].locator(".vp-badge")).to_have_text("same so far")


def test_stop_leaves_a_settled_page(page, folder):
    status, stop = seen(page, ".vp-results .vp-status"), page.get_by_role("button", name="Stop")
    expect(stop).to_be_disabled()
    with held(folder):
        press(page, "Compare budgets")
        expect(seen(page, ".vp-answer").first).to_contain_text("w")
        assert seen(page, ".vp-blank").count() == 5
        stop.click()
        expect(status).to_have_text("Stopping")
    expect(status).to_have_text("Stopped")
    expect(seen(page, ".vp-badge")).to_have_text(["stopped", *["not run"] * 4])
    expect(page.locator(".vp-blank, .vp-busy")).to_have_count(0)
    expect(seen(page, ".vp-answer")).to_contain_text("w")
    expect(stop).to_be_disabled()
    expect(page.get_by_role("button", name="Compare budgets")).to_be_enabled()


def test_methods_are_described_and_marked_answers_are_legible(page):
    lines = [
        f"{name}: {method.__doc__.splitlines()[0]}" for name, method in METHODS.items() if method.sized_by
    ]
    page.get_by_label("Method", exact=True).click()
    expect(page.get_by_role("option")).to_contain_text(lines)
    page.get_by_role("option", name="divprune: ").click()
    expect(page.get_by_text("A budget sets divprune's keep")).to_be_visible()
    tick(page, "50%", "25%")
    stock, card = run(page, "Compare budgets", "divprune at 10%")
    omitted = card.locator("del").all_inner_texts()
    assert omitted and all(words.strip() in answer_of(stock) for words in omitted)
    expect(card.locator("del").first).to_have_css("text-decoration-line", "line-through")
    expect_legible(page)
    tab(page, "Methods")
    page.get_by_text("The other methods").click()
    assert set(lines) <= set(seen(page, ".vp-guide li").all_inner_texts())


def test_it_listens_on_this_machine_only(browser):
    port = int(browser[1].rpartition(":")[2])
    sockets = [x for child in psutil.Process().children() for x in child.net_connections()]
    assert {x.laddr.ip for x in sockets if x.status == "LISTEN" and x.laddr.port == port} == {"127.0.0.1"}
