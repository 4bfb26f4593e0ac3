"""The demo's page and server."""

import tempfile
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder

from vlmprune.apps.demo import markup
from vlmprune.apps.demo.events import EVENT, Buttons, Results
from vlmprune.apps.demo.examples import write_examples
from vlmprune.apps.demo.form import LONGEST_ANSWER, PERCENTS, SHORTEST_ANSWER
from vlmprune.apps.demo.menu import SAVED
from vlmprune.apps.demo.studio import Studio
from vlmprune.apps.demo.tray import Tray
from vlmprune.apps.demo.uploads import MAX_BYTES, Page, Uploads
from vlmprune.apps.demo.views import Views
from vlmprune.errors import InputError, first_line

BUDGETS = [(f"{percent}%", percent) for percent in PERCENTS]
HEADER = '<div class="vp-head"><h1>vlmprune</h1><p>How many image tokens does <b>{model}</b> need?</p></div>'
FILTER_BOX = '<input type="search" placeholder="Filter the methods" aria-label="Filter the methods">'
FILTER = """element.addEventListener("input", event => {
  const wanted = event.target.value.trim().toLowerCase();
  for (const label of document.querySelectorAll("#methods label"))
    label.style.display = label.textContent.toLowerCase().includes(wanted) ? "" : "none";
});"""
# Typing in the list of methods must replace the chosen method's line, or the filter would match nothing.
SELECT_ON_CLICK = """document.addEventListener("click", event => {
  if (event.target.matches("#method input")) event.target.select();
});"""
Examples = dict[str, tuple[list[Page], str]]


def serve(studio: Studio, host: str, port: int | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        uploads, examples = Uploads(folder, get_upload_folder()), Examples()
        for title, (paths, question) in write_examples(Path(folder)).items():
            named = [{"name": Path(path).name, "path": path} for path in paths]
            examples[title] = uploads.read(named, [])[0], question
        pages, question = next(iter(examples.values()))
        studio.warm_up(uploads.open(pages, studio.checkpoint), question)
        page = build_page(Views(studio, uploads), examples).queue(max_size=64)
        try:
            page.launch(
                server_name=host,
                server_port=port,
                share=False,
                ssr_mode=False,
                enable_monitoring=False,
                footer_links=[],
                max_file_size=MAX_BYTES,
                theme=_theme(),
                css=(files("vlmprune") / "assets" / "demo.css").read_text(),
            )
        except OSError as error:
            raise InputError(f"cannot listen on {host}, port {port or 7860}: {first_line(error)}") from None


def _theme() -> Any:
    fonts: dict[str, Any] = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    # The theme's own greys and blues fall short of a contrast of 4.5 to 1.
    return gr.themes.Default(primary_hue="blue", neutral_hue="slate", **fonts).set(
        body_text_color_subdued="*neutral_600",
        body_text_color_subdued_dark="*neutral_300",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
    )


def build_page(views: Views, examples: Examples) -> gr.Blocks:
    last_layer, menu, first = views.studio.layers - 1, views.menu, next(iter(examples.values()))
    with gr.Blocks(
        title="vlmprune", analytics_enabled=False, delete_cache=(3600, 86_400), fill_width=True
    ) as page:
        header = HEADER.format(model=escape(Path(views.studio.checkpoint.name).name))
        if menu.saved:
            header += markup.note(
                f"This model has a saved plan, which is chosen to start with: {menu.saved}."
            )
        gr.HTML(header + (menu.problem and markup.problem(menu.problem)), js_on_load=SELECT_ON_CLICK)
        with gr.Row():
            with gr.Column(scale=1, min_width=290):
                tray = Tray(views.uploads, first[0])
                question = gr.Textbox(first[1], label="Question", lines=2, max_lines=6)
                with gr.Row(elem_classes="vp-examples"):
                    for title, (pages, asked) in examples.items():
                        values = (*tray.showing(pages), asked)
                        gr.Button(title, size="sm", min_width=70).click(
                            lambda x=values: x, None, [*tray.outputs, question], **EVENT
                        )
                with gr.Accordion("Settings", open=False):
                    k = gr.Slider(0, last_layer, min(3, last_layer), step=1, label="FastV's layer k")
                    length = gr.Slider(
                        SHORTEST_ANSWER, LONGEST_ANSWER, 40, step=1, label="Longest answer, in tokens"
                    )
            form = [tray.chosen, question, k, length]
            with gr.Column(scale=4, min_width=300), gr.Tabs():
                for title, tab in {"Budgets": _budgets, "Methods": _methods, "Attention": _attention}.items():
                    with gr.Tab(title):
                        tab(views, tray, form)

        def leave(request: gr.Request) -> None:
            views.jobs.stop(request.session_hash)

        page.unload(leave)
    return page


def _budgets(views: Views, tray: Tray, form: list[Any]) -> None:
    menu = views.menu
    first = SAVED if menu.saved else "fastv"
    choices = [(f"{name}: {line}", name) for name, line in menu.lines.items()]
    with gr.Row(equal_height=True):
        with gr.Column(scale=5, min_width=280):
            method = gr.Dropdown(choices, value=first, label="Method", elem_id="method")
            budgets = gr.CheckboxGroup(BUDGETS, value=[50, 25, 10], label="Budgets", info=menu.sizing(first))
        buttons = Buttons("Compare budgets", tray.upload_began_or_ended)
    method.change(lambda x: gr.update(info=menu.sizing(x)), method, budgets, **EVENT)
    Results(views, "budgets", buttons, [*form, method, budgets])


def _methods(views: Views, tray: Tray, form: list[Any]) -> None:
    lines = views.menu.lines
    first = [SAVED if views.menu.saved else "fastv", "lookm", "snapkv"]
    with gr.Row():
        with gr.Column(scale=3, min_width=280, elem_classes="vp-methods"):
            gr.HTML(FILTER_BOX, js_on_load=FILTER)
            methods = gr.CheckboxGroup(list(lines), value=first, label="Methods", elem_id="methods")
        info = "The saved plan keeps its own." if views.menu.saved else None
        budget = gr.Dropdown(BUDGETS, value=25, label="Budget", info=info, filterable=False)
        buttons = Buttons("Compare methods", tray.upload_began_or_ended)
    guide = gr.HTML(markup.method_guide(lines, first), elem_id="guide")
    methods.change(lambda x: markup.method_guide(lines, x), methods, guide, **EVENT)
    Results(views, "methods", buttons, [*form, methods, budget])


def _attention(views: Views, tray: Tray, form: list[Any]) -> None:
    last = views.studio.layers - 1
    with gr.Row(equal_height=True):
        layer = gr.Slider(
            0, last, min(2, last), step=1, label="Layer to draw on the image", scale=3, min_width=280
        )
        budget = gr.Dropdown(BUDGETS, value=25, label="SnapKV's budget", filterable=False)
        buttons = Buttons("Inspect", tray.upload_began_or_ended)
    results = Results(views, "inspect", buttons, [*form, budget])
    # One listener draws every map, from the layer as it is by then, so a late one cannot replace a newer.
    gr.on(
        [layer.change, results.details.change],
        views.attention,
        [results.found, layer],
        results.map,
        trigger_mode="always_last",
        **EVENT,
    )
