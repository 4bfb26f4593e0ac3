"""Tasks that are drawn from a seed and need no download. Item n is the same whatever the limit."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw, ImageFont

from vlmprune.apps.evaluate.tasks.scans import GOODS, compose, scan

ITEMS = 500
QUESTIONS_A_PAGE = 3
COLOURS = ("crimson", "gold", "teal", "navy", "orchid", "seagreen", "tomato", "slategray")


@dataclass(frozen=True)
class Item:
    question: str
    answer: str
    draw: Callable[[], list[Image.Image]]


def needle(seed: int, number: int) -> Item:
    """Three images among filler text. The code is in an image for even items, and in the text for odd."""
    random = Random(f"needle {seed} {number}")
    code, place, in_image = str(random.randrange(1000, 10_000)), random.randrange(3), number % 2 == 0
    text = ""
    for section in range(3):
        lines = [
            f"The shop has {random.choice(GOODS.split())} on shelf {random.choice('ABCDEFGH')}."
            for _ in range(4)
        ]
        if section == place and not in_image:
            lines.insert(random.randrange(len(lines)), f"The secret code is {code}.")
        text += f"<image>{' '.join(lines)}\n"

    def draw() -> list[Image.Image]:
        return [
            _shapes(
                Random(f"shapes {seed} {number} {i}"),
                f"Secret code: {code}" if in_image and i == place else "",
            )
            for i in range(3)
        ]

    return Item(f"{text}What is the secret code?", code, draw)


def _shapes(random: Random, label: str) -> Image.Image:
    image = Image.new("RGB", (640, 320), "white")
    pen = ImageDraw.Draw(image)
    for _ in range(7):
        x, y, size = random.randrange(560), random.randrange(240), random.randrange(40, 110)
        random.choice([pen.ellipse, pen.rectangle])((x, y, x + size, y + size), fill=random.choice(COLOURS))
    if label:
        corner, font = (random.randrange(20, 260), random.randrange(20, 250)), ImageFont.load_default(38)
        left, top, right, bottom = pen.textbbox(corner, label, font)
        pen.rectangle((left - 12, top - 12, right + 12, bottom + 12), fill="white", outline="black")
        pen.text(corner, label, "black", font)
    return image


def dense_text(seed: int, number: int) -> Item:
    """A receipt of twenty lines, and a question about one of them."""
    random = Random(f"dense_text {seed} {number}")
    cents = random.sample(range(100, 10_000), 20)
    prices = {
        name: f"{price / 100:.2f}"
        for name, price in zip(random.sample(GOODS.split(), 20), cents, strict=True)
    }
    asked = random.choice(list(prices))

    def draw() -> list[Image.Image]:
        image = Image.new("RGB", (512, 1024), "white")
        pen, font = ImageDraw.Draw(image), ImageFont.load_default(26)
        pen.text((256, 50), "RECEIPT", "black", ImageFont.load_default(36), anchor="mm")
        lines = [*prices.items(), ("total", f"{sum(cents) / 100:.2f}")]
        for i, (name, price) in enumerate(lines):
            pen.text((70, 110 + 42 * i), name.capitalize(), "black", font)
            pen.text((442, 110 + 42 * i), price, "black", font, anchor="ra")
        return [image]

    return Item(f"What is the price of the {asked}?", prices[asked], draw)


def scans(seed: int, number: int) -> Item:
    """A scanned receipt, invoice or letter in small type. Neighbouring items ask about the same page."""
    sheet, turn = divmod(number, QUESTIONS_A_PAGE)
    random = Random(f"scans {seed} {sheet}")
    page = compose(random)
    question = random.sample(list(page.facts), QUESTIONS_A_PAGE)[turn]
    return Item(question, page.facts[question], lambda: [scan(page, Random(f"scanner {seed} {sheet}"))])


GENERATORS = {"needle": needle, "dense_text": dense_text, "scans": scans}
