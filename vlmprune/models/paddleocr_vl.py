"""PaddleOCR-VL: Qwen's grids and positions, with patches in raster order and no video."""

from dataclasses import replace

from vlmprune.models.base import Family
from vlmprune.models.patch_layout import PatchLayout
from vlmprune.models.qwen_vl import QwenVL
from vlmprune.models.towers import Tower


class PaddleOcrVL(QwenVL):
    """PaddleOCR-VL.

    This page reader has a variable-resolution encoder. Image sizes and positions work as in Qwen2-VL.

    `auto` chooses `ink`. A video must be passed as images of its frames.
    """

    name = "paddleocr_vl"
    model_classes = ("PaddleOCRVLForConditionalGeneration",)
    video_inputs = ()
    projector_path = "model.projector.linear_1"
    after_projector = ("model.projector.act", "model.projector.linear_2")
    auto_plan = "ink"
    page_prompt = "OCR:"

    project = Family.project

    def tower(self, modality: str) -> Tower:
        vision = self.config.vision_config
        layout = PatchLayout(patch=vision.patch_size, merge=vision.spatial_merge_size, order="raster")
        return replace(Family.tower(self, modality), layout=layout)
