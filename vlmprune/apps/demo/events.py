"""Tying a tab's buttons to a view, and marking its results once the inputs have moved on."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from vlmprune.apps.demo import markup
from vlmprune.apps.demo.form import Form
from vlmprune.apps.demo.views import Parts, Views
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
CLEAR_PROBLEM = """status => status.includes("vp-problem") ? "" : {__type__: "update"}"""
# Finished results outlast a lost request, but cards that were still waiting for an answer do not.
ON_LOST = (
    """cards => [LOST, cards?.includes("vp-blank") ? "" : cards, {__type__: "update", interactive: false}]"""
)


class Buttons:
    def __init__(self, label: str, upload_began_or_ended: Any) -> None:
        with gr.Column(min_width=200, elem_classes="vp-buttons"):
            self.go = gr.Button(label, variant="primary")
            self.stop = gr.Button("Stop", size="md", interactive=False)
        self.update_go(self.go.click, is_running=True)
        self.update_go(upload_began_or_ended)

    def update_go(self, listen: Any, is_running: bool | None = None) -> None:
        """At this event, enable the button unless its request is open or files are uploading."""
        running = f"window.vpRunning{self.go._id}"
        change = "" if is_running is None else f"{running} = {json.dumps(is_running)};"
        update = f'{{__type__: "update", interactive: !{running} && !window.vpUploading}}'
        listen(None, None, self.go, js=f"() => {{ {change} return {update}; }}", trigger_mode="multiple")


class Results:
    """`name` is a method of `views`. `inputs` are the form's four, and then the view's own."""

    def __init__(self, views: Views, name: str, buttons: Buttons, inputs: list[Any]) -> None:
        view: Callable[..., Iterator[Parts]] = getattr(views, name)

        def parts_for(visitor: Any, values: tuple[Any, ...]) -> Iterator[Parts]:
            try:
                yield from view(Form.checked(visitor, views.studio.layers, *values[:4]), *values[4:])
            except VLMPruneError as error:
                yield Parts(markup.problem(str(error)))

        def stop(request: gr.Request) -> None:
            views.jobs.stop(request.session_hash, name)

        def run(request: gr.Request, *values: Any) -> Iterator[dict[Any, Any]]:
            shown: dict[Any, Any] = {}
            for parts in parts_for(request.session_hash, values):
                now: dict[Any, Any] = {status: parts.status}
                if parts.results or parts.details:
                    now |= zip([status, cards, self.details, self.found], parts, strict=True)
                    now[ran] = json.dumps(values)
                now[buttons.stop] = gr.update(interactive="vp-busy" in parts.status)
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
        outputs = [status, cards, self.details, self.found, ran, buttons.stop]
        finished = buttons.go.click(run, inputs, outputs, **EVENT)
        # Gradio drops a press while the request is open, which it still is when the last results show.
        buttons.update_go(finished.success, is_running=False)
        buttons.update_go(finished.failure, is_running=False)
        on_lost = ON_LOST.replace("LOST", json.dumps(LOST))
        finished.failure(None, cards, [status, cards, buttons.stop], js=on_lost)
        buttons.stop.click(stop, queue=False, api_visibility="private")
        gr.on([x.change for x in inputs], None, status, status, js=CLEAR_PROBLEM)
        mark = MARK_IF_OLD.replace("OLD", json.dumps(OLD.format(button=buttons.go.value)))
        gr.on([x.change for x in [ran, *inputs]], None, [ran, *inputs], old, js=mark)
