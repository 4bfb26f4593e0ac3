"""Pages with known contents, drawn as a scanner would give them: tinted, askew, soft and grainy."""

import io
from dataclasses import dataclass, field
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

GOODS = (
    "apples bread butter candles carrots cheese coffee eggs flour garlic grapes honey lemons lettuce milk "
    "napkins noodles olives onions pasta peaches pepper rice salmon soap sugar tea tomatoes walnuts yogurt"
)
PLACES = "Alder Birch Cedar Granite Harbour Juniper Linden Meadow Orchard Quarry Summit Willow"
FILLER = (
    "the goods will be sent within ten days of this notice and remain our property until paid in full "
    "please keep this page for your records as returns need proof of purchase and the original packing"
)
MARGIN = 50


@dataclass
class Page:
    width: int
    type_size: int
    texts: list[tuple[int, float, str, str]] = field(default_factory=list)  # x, line, text and anchor
    facts: dict[str, str] = field(default_factory=dict)  # answers, by question
    line: float = 0

    def write(self, left: str, right: str = "") -> None:
        self.texts += [(MARGIN, self.line, left, "la"), (self.width - MARGIN, self.line, right, "ra")]
        self.line += 1

    def state(self, label: str, value: object) -> None:
        self.write(f"{label.capitalize()}: {value}")
        self.facts[f"What is the {label}?"] = str(value)

    def paragraph(self, random: Random, lines: int) -> None:
        letters = int((self.width - 2 * MARGIN) / (0.5 * self.type_size))
        for _ in range(lines):
            self.write(" ".join(random.choices(FILLER.split(), k=letters))[:letters].rpartition(" ")[0])
        self.line += 1


def compose(random: Random) -> Page:
    """A narrow receipt, an invoice, or a letter that is mostly running text."""
    kind = random.choice(["receipt", "invoice", "letter"])
    page = Page(440 if kind == "receipt" else 760, random.randrange(20, 26))
    page.write(f"{random.choice(PLACES.split())} {random.choice(PLACES.split())} Stores".upper())
    page.write(f"{random.randrange(2, 300)} {random.choice(PLACES.split())} Road")
    page.state("phone number", f"555-{random.randrange(1000, 10_000)}")
    page.line += 1
    page.state("order number", random.randrange(100_000, 1_000_000))
    page.state(
        "date", f"{random.randrange(10, 29)}/{random.randrange(1, 13):02}/20{random.randrange(10, 25)}"
    )
    page.line += 1
    if kind == "letter":
        page.paragraph(random, 8)
    cents = random.sample(range(100, 10_000), 4 if kind == "letter" else random.randrange(10, 17))
    prices = list(zip(random.sample(GOODS.split(), len(cents)), cents, strict=True))
    for name, price in prices:
        page.write(name.capitalize(), f"{price / 100:.2f}")
    name, price = random.choice(prices)
    page.facts[f"What is the price of the {name}?"] = f"{price / 100:.2f}"
    page.line += 1
    page.state("total", f"{sum(cents) / 100:.2f}")
    page.state("customer code", f"{random.choice('ABCDEFGH')}{random.randrange(1000, 10_000)}")
    page.line += 1
    page.paragraph(random, 7 if kind == "letter" else 3)
    return page


def scan(page: Page, random: Random) -> Image.Image:
    paper, ink = random.randrange(215, 256), random.randrange(0, 90)
    spacing = 1.4 * page.type_size
    sheet = Image.new("L", (page.width, round(MARGIN + page.line * spacing)), paper)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(page.type_size)
    for x, line, text, anchor in page.texts:
        pen.text((x, MARGIN + line * spacing), text, ink, font, anchor=anchor)
    sheet = sheet.rotate(random.uniform(-1.2, 1.2), Image.Resampling.BICUBIC, fillcolor=paper)
    pixels = np.asarray(sheet.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 0.8))), dtype=float)
    shade = np.linspace(0, random.uniform(0, 25), page.width)
    grain = np.random.default_rng(random.randrange(2**32)).normal(0, random.uniform(1, 7), pixels.shape)
    saved = io.BytesIO()
    Image.fromarray((pixels - shade + grain).clip(0, 255).astype(np.uint8)).save(saved, "JPEG", quality=75)
    return Image.open(saved).convert("RGB")
