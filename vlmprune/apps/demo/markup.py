"""Small pieces of the page as HTML. Each escapes the text that it is given."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape

from matplotlib.figure import Figure
from PIL import Image

from vlmprune.apps.demo.jobs import Job
from vlmprune.apps.viz.overlay import HEAT, HOTTEST


def status(job: Job) -> str:
    if job.error:
        return problem(job.error)
    state = "over" if job.done.is_set() else "busy"
    text = "Stopping" if state == "busy" and job.stop.is_set() else job.status
    return f'<p class="vp-status vp-{state}" role="status">{escape(text)}</p>'


def problem(message: str) -> str:
    return f'<p class="vp-problem" role="alert">{escape(message[:1].upper() + message[1:])}</p>'


def notice(message: str) -> str:
    return f'<p class="vp-notice" role="status">{escape(message)}</p>'


def note(message: str) -> str:
    return f'<p class="vp-note">{escape(message)}</p>'


def data_url(image: Image.Image | Figure) -> str:
    content, kind = io.BytesIO(), "png" if isinstance(image, Figure) else "jpeg"
    if isinstance(image, Figure):
        image.savefig(content, format=kind)
    else:
        image.save(content, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def img_tag(image: Image.Image | Figure, description: str) -> str:
    return f'<img src="{data_url(image)}" alt="{escape(description)}">'


def charts(images: Sequence[str]) -> str:
    return f'<div class="vp-charts">{"".join(images)}</div>'


def attention_figure(heat: Image.Image, layer: int, image_share: float) -> str:
    colours = ", ".join(HEAT.values())
    return (
        f'<figure class="vp-map">{img_tag(heat, f"Attention over the image in layer {layer}")}<figcaption>'
        f"<p><b>Layer {layer}</b>: where the prompt's last token looks, averaged over heads. "
        f"It gives {image_share:.0%} of its attention to image tokens.</p>"
        f'<div class="vp-key">None<i style="background: linear-gradient(to right, {colours})"></i>Most</div>'
        + note(f"Each layer has its own scale, on which the top {1 - HOTTEST:.0%} of the area is brightest.")
        + "</figcaption></figure>"
    )


def method_guide(lines: Mapping[str, str], ticked: Sequence[str]) -> str:
    def listed(are_ticked: bool) -> str:
        items = "".join(
            f"<li><b>{escape(name)}</b>: {escape(line)}</li>"
            for name, line in lines.items()
            if (name in ticked) == are_ticked
        )
        return f'<ul class="vp-guide">{items}</ul>' if items else ""

    others = listed(False)
    return listed(True) + (others and f"<details><summary>The other methods</summary>{others}</details>")


def code_block(lines: Sequence[str]) -> str:
    code = escape("\n".join(lines))
    heading = '<h3>In your own code<button type="button">Copy</button></h3>'
    return f'<div class="vp-code">{heading}<pre>{code}</pre></div>'
