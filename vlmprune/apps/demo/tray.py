"""The box of chosen images. Gradio's gallery joins an upload to what it holds, and hides why one failed."""

import json
from collections.abc import Sequence
from html import escape
from typing import Any

import gradio as gr

from vlmprune.apps.demo import markup
from vlmprune.apps.demo.events import EVENT, LOST
from vlmprune.apps.demo.jobs import explained
from vlmprune.apps.demo.uploads import MAX_BYTES, Page, Uploads, from_json, to_json
from vlmprune.io.limits import MAX_DEMO_IMAGES

BUTTONS = """
<div class="vp-pick">
  <button type="button">Upload</button><button type="button" data-add="yes">Add more</button>
  <input type="file" multiple hidden>
</div>
<p class="vp-note">Or drop or paste images or a PDF.</p>
${value}"""
SEND = (
    f"const MAX_BYTES = {MAX_BYTES}, MAX_FILES = {MAX_DEMO_IMAGES};"
    + """
let adds = false, queue = Promise.resolve();

async function sent(file, index) {
  const known = {name: file.name, size: file.size}, body = new FormData();
  if (file.size > MAX_BYTES || index >= MAX_FILES) return known;
  body.append("files", file, "upload" + (file.name.match(/\\.\\w{1,8}$/) ?? ""));
  try {
    const {root, api_prefix} = window.gradio_config;
    const reply = await fetch(`${root}${api_prefix}/upload`, {method: "POST", body});
    return reply.ok ? {...known, path: (await reply.json())[0]} : {...known, error: await reply.text()};
  } catch {
    return {...known, error: "it is a folder or is unreadable, or the server is out of reach"};
  }
}

// Until an upload is read, buttons would act on the images that it is about to replace.
function setUploading(isUploading) {
  window.vpUploading = isUploading;
  document.querySelectorAll("#images button, .vp-examples button").forEach(x => x.disabled = isUploading);
  trigger("input");
}

function send(files, add) {
  if (!files.length) return;
  queue = queue.then(async () => {
    setUploading(true);
    props.value = '<p class="vp-status vp-busy" role="status">Uploading</p>';
    const all = await Promise.all(files.map(sent));
    await new Promise(resolve => {
      element.addEventListener("settled", resolve, {once: true, capture: true});
      trigger("upload", {files: all, add});
    });
    setUploading(false);
  });
}

element.addEventListener("click", event => {
  if (!event.target.matches("button")) return;
  adds = "add" in event.target.dataset;
  element.querySelector("input").click();
});
element.addEventListener("change", event => {
  send([...event.target.files], adds);
  event.target.value = "";
});
for (const kind of ["dragover", "drop", "paste"]) {
  document.addEventListener(kind, event => {
    const {types, files} = event.dataTransfer ?? event.clipboardData;
    // Office programs copy text with an image of it, and in a text box it is the text that is wanted.
    const isText = kind === "paste" && types.includes("text/plain") && event.target.matches("textarea");
    if (!types.includes("Files") || isText) return;
    event.preventDefault();
    if (kind !== "dragover") send([...files], false);
  });
}
// Dragging one of the page's own images must not upload it.
document.addEventListener("dragstart", event => event.target.matches?.("img") && event.preventDefault());
"""
)
SETTLE = 'document.querySelector(".vp-pick").dispatchEvent(new Event("settled"));'
REMOVE = """
element.addEventListener("click", event => {
  const button = event.target.closest("button");
  if (button) trigger("delete", {title: button.dataset.title, index: +button.value});
});
"""


class Tray:
    def __init__(self, uploads: Uploads, pages: Sequence[Page]) -> None:
        self.chosen = gr.Textbox(to_json(pages), visible="hidden")
        self.thumbnails = gr.HTML(_thumbnails(pages), js_on_load=REMOVE, elem_id="images")
        message = gr.HTML("", html_template=BUTTONS, js_on_load=SEND, elem_id="upload")
        self.outputs = [self.chosen, self.thumbnails, message]
        self.upload_began_or_ended = message.input

        def upload(chosen: str, event: gr.EventData) -> tuple[Any, ...]:
            try:
                pages, notes = uploads.read(event.files, from_json(chosen) if event.add else [])
            except Exception as error:
                return gr.skip(), gr.skip(), markup.problem(explained(error))
            return self.showing(pages, "".join(map(markup.notice, notes)))

        def remove(chosen: str, event: gr.EventData) -> tuple[str, ...]:
            gone = (event.index, event.title)
            return self.showing([x for i, x in enumerate(from_json(chosen)) if (i, x.title) != gone])

        settings: dict[str, Any] = {
            **EVENT,
            "concurrency_limit": 2,
        }  # decoding a large image takes much memory
        uploaded = message.upload(upload, self.chosen, self.outputs, trigger_mode="multiple", **settings)
        uploaded.success(None, js=f"() => {{ {SETTLE} }}")
        uploaded.failure(None, None, message, js=f"() => {{ {SETTLE} return {json.dumps(LOST)}; }}")
        self.thumbnails.delete(remove, self.chosen, self.outputs, **EVENT)

    @staticmethod
    def showing(pages: Sequence[Page], message: str = "") -> tuple[str, str, str]:
        """The values of `outputs`."""
        return to_json(pages), _thumbnails(pages), message


def _thumbnails(pages: Sequence[Page]) -> str:
    figures = []
    for index, page in enumerate(pages):
        title = escape(page.title)
        figures.append(
            f'<figure><img src="{escape(page.thumbnail)}" alt="{title}"><figcaption>{title}</figcaption>'
            f'<button type="button" value="{index}" data-title="{title}" aria-label="Remove {title}">'
            "&times;</button></figure>"
        )
    return f'<div class="vp-tray">{"".join(figures) or "<p>No images</p>"}</div>'
