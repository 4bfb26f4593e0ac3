"""Video-LLaVA: one tower for images, and another for frames, which keep their class token."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from vlmprune.models.base import IMAGE, Inputs
from vlmprune.models.llava import Llava
from vlmprune.models.towers import Tower, transformer_in
from vlmprune.spans import Tile


class VideoLlava(Llava):
    """Video-LLaVA.

    Images and frames have separate encoders. Each frame keeps its class token, which counts towards `keep`.

    `auto` chooses `novel`. Videos are supported, with video tokens.
    """

    name = "video_llava"
    model_classes = ("VideoLlavaForConditionalGeneration",)
    video_inputs = ("pixel_values_videos",)
    tower_path = "model.image_tower"
    chat_template = (
        "{% for turn in messages %}{{ turn['role'] | upper }}: {% for part in turn['content'] %}"
        "{{ part['text'] if part['type'] == 'text' else '<' + part['type'] + '>\n' }}"
        "{% endfor %} {% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )

    def input_names(self, modality: str, inputs: Inputs) -> tuple[str, ...]:
        if modality == IMAGE and inputs.get("pixel_values_images") is not None:
            return ("pixel_values_images",)  # its processor gives either name
        return super().input_names(modality, inputs)

    def tower(self, modality: str) -> Tower:
        module = self._part(f"model.{modality}_tower")
        layers, attentions = transformer_in(module)
        return replace(super().tower(modality), module=module, layers=layers, attentions=attentions)

    def videos(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        frame = Tile(self.side, self.side, before=self.class_tokens)
        return [[frame] * len(video) for video in self._required(inputs, "pixel_values_videos")]
