"""Reading a scan with a small OCR engine. The text is only a prediction, and never becomes the answer."""

import threading
from importlib.util import find_spec

from PIL import Image

from vlmprune.errors import VLMPruneError

LONGEST_SIDE = 1280  # pixels; a larger image takes longer to read, and predicts the answer no better


def check_ocr() -> None:
    if not all(map(find_spec, ("rapidocr", "onnxruntime"))):
        raise VLMPruneError('--ocr needs the ocr extra: in the checkout, run pip install ".[ocr]"')


class OCR:
    def __init__(self) -> None:
        from rapidocr import RapidOCR

        self._engine = RapidOCR(params={"Global.log_level": "critical", "Global.use_cls": False})
        self._lock = threading.Lock()  # the engine keeps each call's settings on itself

    def read(self, image: Image.Image) -> str:
        """The lines of text, from the top down."""
        image = image.copy()
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        with self._lock:
            return "\n".join(getattr(self._engine(image), "txts", None) or ())
