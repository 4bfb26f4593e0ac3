"""Tying a tab's buttons to a view, and marking its results once the inputs have moved on."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from vlmprune.demo import markup
from vlmprune.demo.form import Form
from vlmprune.demo.views import Parts, Views
from vlmprune.errors import VLMPruneError

# Each waits for its turn at the model in `Jobs`, where it can say so and be stopped.
# Gradio's own checks raise a TypeError for an empty number box, so values are checked in form.py instead.
EVENT: dict[str, Any] = {
    "concurrency_limit": 8,
    "show_progress": "hidden",
    "api_visibility": "private",
    "preprocess": False,
}
OLD = (
    '<p class="vp-notice vp-old" role="status">These results are old: the images, question or settings have '
    "changed. Press {button} to update them.</p>"
)
# It runs in the browser, so it holds during a run too. The order in which boxes were ticked is no change.
MARK_IF_OLD = """(ran, ...now) => {
  const plain = values => JSON.stringify(values.map(x => Array.isArray(x) ? [...x].sort() : x ?? null));
  return ran && plain(JSON.parse(ran)) !== plain(now) ? OLD : "";
}"""
# The newer clipboard interface is missing from a page that another machine serves over plain HTTP.
COPY = """element.addEventListener("click", event => {
  if (!event.target.matches(".vp-code button")) return;
  getSelection().selectAllChildren(element.querySelector("pre"));
  event.target.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
});"""
LOST = markup.problem("the request failed: the server is out of reach or too busy")


class Buttons:
    def __init__(self, views: Views, label: str) -> None:
        def stop(request: gr.Request) -> None:
            views.jobs.stop(request.session_hash)

        with gr.Column(min_width=200, elem_classes="vp-buttons"):
            self.go = gr.Button(label, variant="primary", elem_classes="vp-go")
            self.stop = gr.Button("Stop", size="md", interactive=False)
        self.stop.click(stop, queue=False, api_visibility="private")


class Results:
    """`inputs` are the form's four, and then the view's own."""

    def __init__(
        self, views: Views, view: Callable[..., Iterator[Parts]], buttons: Buttons, inputs: list[Any]
    ) -> None:
        def parts_for(visitor: Any, values: tuple[Any, ...]) -> Iterator[Parts]:
            try:
                yield from view(Form.checked(visitor, views.studio.layers, *values[:4]), *values[4:])
            except VLMPruneError as error:
                yield Parts(markup.problem(str(error)))

        def run(request: gr.Request, *values: Any) -> Iterator[dict[Any, Any]]:
            shown: dict[Any, Any] = {}
            for parts in parts_for(request.session_hash, values):
                is_over = "vp-busy" not in parts.status
                now: dict[Any, Any] = dict(zip([status, cards, self.details, self.found], parts, strict=True))
                now[ran] = json.dumps(values) if parts.results or parts.details else ""
                now[buttons.go] = gr.update(interactive=False)
                now[buttons.stop] = gr.update(interactive=not is_over)
                changes = {x: value for x, value in now.items() if x not in shown or shown[x] != value}
                shown = now
                if changes:
                    yield {
                        x: dict(value) if isinstance(value, dict) else value for x, value in changes.items()
                    }

        with gr.Column(elem_classes="vp-results"):
            status = gr.HTML(
                f'<p class="vp-status">Pick an example or upload images, then press {buttons.go.value}.</p>'
            )
            old, cards, self.map, self.details = gr.HTML(), gr.HTML(), gr.HTML(), gr.HTML(js_on_load=COPY)
        self.found, ran = gr.State(), gr.Textbox("", visible="hidden")
        outputs = [status, cards, self.details, self.found, ran, buttons.go, buttons.stop]
        finished = buttons.go.click(run, inputs, outputs, **EVENT)
        # Gradio drops a press while the request is open, which it still is when the last results show.
        finished.success(None, None, buttons.go, js=f"() => ({json.dumps(gr.update(interactive=True))})")
        settled = [LOST, "", gr.update(interactive=True), gr.update(interactive=False)]
        finished.failure(
            None, None, [status, cards, buttons.go, buttons.stop], js=f"() => {json.dumps(settled)}"
        )
        mark = MARK_IF_OLD.replace("OLD", json.dumps(OLD.format(button=buttons.go.value)))
        gr.on([x.change for x in [ran, *inputs]], None, [ran, *inputs], old, js=mark)
