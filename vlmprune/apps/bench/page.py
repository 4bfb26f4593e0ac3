"""A typeset page, for shapes whose cost depends on what an image shows."""

from textwrap import wrap

from PIL import Image, ImageDraw, ImageFont

SIZE, MARGIN, TYPE, LINE, COLUMNS = (1275, 1650), 150, 23, 32, 92  # US Letter at 150 dpi, in 11-point type
TITLE = "Where the time to the first token goes"
PARAGRAPHS = (
    "A vision-language model cuts a page into patches, and its encoder compares every patch with every "
    "other. Groups of patches then become tokens, which the decoder reads before it can say a word. Both "
    "stages pay as much for a margin as for a line of print.",
    "Much of a page is paper. If those patches are left out before the encoder, and the others keep their "
    "positions, then the layout is still there to be read, and both stages have less to do.",
    "How much can go depends on the page. A dense table leaves little, and a title page nearly all. A scan "
    "has grain and dust, so no two of its blocks are equal, and a rule for scans must allow for that.",
)


def typeset_page() -> Image.Image:
    page = Image.new("RGB", SIZE, "white")
    draw, font, top = ImageDraw.Draw(page), ImageFont.load_default(TYPE), MARGIN + 3 * LINE
    draw.text((MARGIN, MARGIN), TITLE, "black", ImageFont.load_default(2 * TYPE))
    for paragraph in PARAGRAPHS * 3:
        for line in (*wrap(paragraph, COLUMNS), ""):
            draw.text((MARGIN, top), line, "black", font)
            top += LINE
    return page
