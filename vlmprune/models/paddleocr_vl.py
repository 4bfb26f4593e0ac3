"""PaddleOCR-VL: Qwen's grids and positions, with patches in raster order and no video."""

from vlmprune.models.qwen_vl import QwenVL


class PaddleOcrVL(QwenVL):
    name = "paddleocr_vl"
    model_classes = ("PaddleOCRVLForConditionalGeneration",)
    decoders = ()
    video_inputs = ()
