"""The demo's page and server."""

import tempfile
from collections.abc import Callable, Iterator
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import gradio as gr

from vlmprune.demo import markup
from vlmprune.demo.examples import write_examples
from vlmprune.demo.jobs import Job
from vlmprune.demo.studio import Column, Studio
from vlmprune.demo.views import Form, Views
from vlmprune.errors import InputError, first_line
from vlmprune.io.images import open_picture
from vlmprune.methods import METHODS

MAX_UPLOAD = "50mb"
BUDGETS = [(f"{percent}%", percent) for percent in (75, 50, 25, 10, 5)]
PLANS = [*METHODS, "fastv+lookm"]
# Each waits for its turn at the model in `Jobs`, where it can say so and be stopped.
EVENT: dict[str, Any] = {"concurrency_limit": 8, "show_progress": "hidden", "api_visibility": "private"}
HEADER = '<div class="vp-head"><h1>vlmprune</h1><p>How many image tokens does <b>{model}</b> need?</p></div>'
LEGEND = (
    '<p class="vp-note">Dark patches were dropped, and dim ones merged or seen only in the thumbnail; marked '
    "words differ from the unpruned answer. Each time is from one run. Columns that encode the image alike "
    "share one pass, and each is charged for it.</p>"
)


def serve(studio: Studio, host: str, port: int | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        examples = write_examples(Path(folder))
        paths, question = next(iter(examples.values()))
        asked = studio.ask([open_picture(path) for path in paths], question, Job())
        studio.answer(asked, Column(""), 2)  # so that the first click is quick, and its times fair
        page = _page(Views(studio), examples).queue(max_size=64)
        fonts: dict[str, Any] = {
            "font": ["system-ui", "sans-serif"],
            "font_mono": ["ui-monospace", "monospace"],
        }
        try:
            page.launch(
                server_name=host,
                server_port=port,
                share=False,
                ssr_mode=False,
                enable_monitoring=False,
                footer_links=[],
                max_file_size=MAX_UPLOAD,
                theme=gr.themes.Default(primary_hue="blue", neutral_hue="slate", **fonts),
                css=(files("vlmprune") / "assets" / "demo.css").read_text(),
            )
        except OSError as error:
            raise InputError(f"cannot listen on {host}, port {port or 7860}: {first_line(error)}") from None


def _page(views: Views, examples: dict[str, tuple[list[str], str]]) -> gr.Blocks:
    last_layer, first = views.studio.layers - 1, next(iter(examples.values()))
    plans = list(filter(views.studio.fits, PLANS))
    with gr.Blocks(
        title="vlmprune", analytics_enabled=False, delete_cache=(3600, 86_400), fill_width=True
    ) as page:
        model = escape(Path(views.studio.checkpoint.name).name)
        gr.HTML(HEADER.format(model=model))
        with gr.Row():
            with gr.Column(scale=1, min_width=290):
                images = gr.Gallery(
                    first[0],
                    label="Images",
                    type="filepath",
                    file_types=["image"],
                    interactive=True,
                    columns=2,
                    height=250,
                    object_fit="contain",
                    allow_preview=False,
                    buttons=[],
                    elem_id="pictures",
                )
                question = gr.Textbox(first[1], label="Question", lines=2, max_lines=6)
                with gr.Row(elem_classes="vp-examples"):
                    for title, example in examples.items():
                        gr.Button(title, size="sm", min_width=70).click(
                            lambda x=example: x, None, [images, question], **EVENT
                        )
                with gr.Accordion("Settings", open=False):
                    k = gr.Slider(0, last_layer, min(3, last_layer), step=1, label="FastV's layer k")
                    length = gr.Slider(2, 256, 40, step=1, label="Longest answer, in tokens")
            form = [images, question, k, length]
            with gr.Column(scale=4, min_width=300), gr.Tabs():
                with gr.Tab("Budgets"):
                    with gr.Row(equal_height=True):
                        method = gr.Dropdown(plans, value="fastv", label="Method", filterable=False)
                        budgets = gr.CheckboxGroup(
                            BUDGETS, value=[50, 25, 10], label="Budgets", scale=3, min_width=280
                        )
                        go = _buttons(views, "Compare budgets")
                    _comparison(go, views.budgets, [*form, method, budgets])
                with gr.Tab("Methods"):
                    with gr.Row():
                        methods = gr.CheckboxGroup(
                            plans, value=["fastv", "lookm", "snapkv"], label="Methods", scale=3, min_width=280
                        )
                        budget = gr.Dropdown(BUDGETS, value=25, label="Budget", filterable=False)
                        go = _buttons(views, "Compare methods")
                    _comparison(go, views.methods, [*form, methods, budget])
                with gr.Tab("Attention"):
                    _attention(views, form)

        def leave(request: gr.Request) -> None:
            views.jobs.stop(request.session_hash)

        page.unload(leave)
    return page


def _buttons(views: Views, label: str) -> gr.Button:
    def stop(request: gr.Request) -> None:
        views.jobs.stop(request.session_hash)

    with gr.Column(min_width=170, elem_classes="vp-buttons"):
        go = gr.Button(label, variant="primary")
        gr.Button("Stop", size="md").click(stop, queue=False, api_visibility="private")
    return go


def _form(request: gr.Request, images: Any, question: str | None, k: float, length: float) -> Form:
    return Form(request.session_hash, [path for path, _ in images or []], question or "", int(k), int(length))


def _comparison(go: gr.Button, view: Callable[..., Iterator[tuple[str, ...]]], inputs: list[Any]) -> None:
    def compare(request: gr.Request, *values: Any) -> Iterator[tuple[Any, ...]]:
        shown: tuple[str | None, ...] = (None,) * 4
        for parts in view(_form(request, *values[:4]), *values[4:]):
            if parts != shown:
                yield tuple(gr.skip() if new == old else new for new, old in zip(parts, shown, strict=True))
            shown = parts

    status, columns = (
        gr.HTML(
            '<p class="vp-status">Pick an example or add your own images, then compare.</p>', padding=False
        ),
        gr.HTML(padding=False),
    )
    gr.HTML(LEGEND, padding=False)
    with gr.Row():
        with gr.Column(scale=3, min_width=290):
            chart = gr.HTML(padding=False)
        with gr.Column(scale=2, min_width=290):
            code = gr.Code(
                language="python", label="In your own code", show_line_numbers=False, wrap_lines=True, lines=3
            )
    go.click(compare, inputs, [status, columns, chart, code], **EVENT)


def _attention(views: Views, form: list[Any]) -> None:
    def draw(found: Any, layer: float) -> str:
        return "" if found is None else views.attention(found[0], found[1], int(layer))

    def inspect(request: gr.Request, *values: Any) -> Iterator[tuple[Any, ...]]:
        for status, result in views.inspect(_form(request, *values[:4]), values[4]):
            if result is None:
                yield status, "", "", None
                continue
            inspection, found = result[0], (result[0], result[1].shown)
            plots = [
                markup.img_tag(inspection.plot_image_share(), "Attention that the image gets, by layer"),
                markup.img_tag(inspection.plot_hit_rate(), "SnapKV's hit rate, by layer"),
            ]
            yield status, markup.charts(plots), draw(found, values[5]), found

    last = views.studio.layers - 1
    with gr.Row(equal_height=True):
        layer = gr.Slider(
            0, last, min(2, last), step=1, label="Layer to draw on the image", scale=3, min_width=280
        )
        budget = gr.Dropdown(BUDGETS, value=25, label="SnapKV's budget", filterable=False)
        go = _buttons(views, "Inspect")
    found, status, plots, heat = (
        gr.State(),
        gr.HTML(padding=False),
        gr.HTML(padding=False),
        gr.HTML(padding=False),
    )
    go.click(inspect, [*form, budget, layer], [status, plots, heat, found], **EVENT)
    layer.change(draw, [found, layer], heat, trigger_mode="always_last", **EVENT)
