"""A short example of the markup that a page reader writes, from which drafting learns its form."""

from collections.abc import Collection

DOCTAGS = "<doctag>"
# Each block's tag, its box, and its text with the line breaks of a PDF's text layer.
_BLOCKS = (
    ("page_header", (61, 24, 148, 31), "Harbour survey"),
    ("section_header_level_1", (60, 47, 139, 56), "2 Tides"),
    (
        "text",
        (60, 63, 440, 86),
        "Soundings were taken at dawn from a\nsmall boat moored off the north pier.\nNone failed.",
    ),
    ("text", (60, 92, 440, 113), "Each reading was checked against the\ngauge by the lock."),
    ("text", (60, 119, 440, 141), "Spring tides rose higher than the old\ncharts had led us to expect."),
    ("section_header_level_1", (60, 154, 171, 163), "2.1 Currents"),
    ("text", (60, 170, 440, 193), "Floats drifted east on every ebb, and\ncame back by nightfall."),
    ("text", (60, 199, 302, 207), "Wind made little difference."),
    ("page_footer", (246, 468, 254, 475), "7"),
)


def example_for(tags: Collection[str]) -> tuple[str, str] | None:
    """A page's text and its transcription, if we know the markup that has these opening `tags`."""
    if DOCTAGS not in tags:
        return None
    blocks = [
        f"<{tag}>{''.join(f'<loc_{edge}>' for edge in box)}{' '.join(text.split())}</{tag}>\n"
        for tag, box, text in _BLOCKS
    ]
    return "\n".join(text for *_, text in _BLOCKS), f"{DOCTAGS}{''.join(blocks)}</doctag>"
