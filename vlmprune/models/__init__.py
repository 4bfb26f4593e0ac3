"""The model families: where each one's decoder is, and how its tokens map to pixels."""

from collections.abc import Sequence
from importlib.metadata import entry_points
from inspect import isabstract
from typing import TypeVar

from vlmprune.errors import OptionError, UnsupportedError
from vlmprune.models.base import Family
from vlmprune.models.gemma3 import Gemma3
from vlmprune.models.gemma4 import Gemma4, Gemma4Unified
from vlmprune.models.glm4v import Glm4v, GlmOcr
from vlmprune.models.granite_docling import GraniteDocling
from vlmprune.models.idefics3 import Idefics3
from vlmprune.models.internvl import InternVL
from vlmprune.models.llava import Llava
from vlmprune.models.llava_next import LlavaNext, LlavaNextVideo
from vlmprune.models.llava_onevision import LlavaOnevision
from vlmprune.models.llava_onevision1_5 import LlavaOnevision15
from vlmprune.models.llava_original import LlavaOriginal
from vlmprune.models.mistral3 import LightOnOcr, Mistral3
from vlmprune.models.paddleocr_vl import PaddleOcrVL
from vlmprune.models.qwen3_5 import Qwen3VLMoe, Qwen35
from vlmprune.models.qwen_vl import Qwen3VL, QwenVL
from vlmprune.models.video_llava import VideoLlava

__all__ = ["FAMILIES", "Family", "family_for", "family_of", "register_family"]

ENTRY_POINTS = "vlmprune.families"
LLAVAS = (Llava, LlavaNext, LlavaNextVideo, LlavaOnevision, VideoLlava, LlavaOriginal)
BUILT_IN: tuple[type[Family], ...] = (
    *LLAVAS,
    *(Idefics3, GraniteDocling),
    *(QwenVL, Qwen3VL, Qwen3VLMoe, Qwen35, Glm4v, GlmOcr, PaddleOcrVL, LlavaOnevision15),
    *(Mistral3, LightOnOcr),
    InternVL,
    *(Gemma3, Gemma4, Gemma4Unified),
)
FAMILIES: dict[str, type[Family]] = {name: family for family in BUILT_IN for name in family.model_classes}
"""By the name of a model class."""

FamilyClass = TypeVar("FamilyClass", bound=type[Family])


def register_family(family: FamilyClass) -> FamilyClass:
    """Register a model family of your own, so that `prune` accepts the model classes that it names.

    To use it from the commands, name the class in the entry-point group `vlmprune.families` of your package.
    Then test it with `vlmprune check MODEL`.

    Args:
        family: A subclass of `Family` that sets `model_classes` and defines `pictures`.

    Returns:
        The same class, so that this works as a decorator.
    """
    if not isinstance(family, type) or not issubclass(family, Family) or isabstract(family):
        raise OptionError(f"a family is a subclass of Family that has a `pictures` method, not {family!r}")
    names = vars(family).get("model_classes")
    if not isinstance(names, tuple | list) or not names or not all(isinstance(name, str) for name in names):
        raise OptionError(f"{family.__name__}.model_classes must be a tuple of the names of model classes")
    FAMILIES.update(dict.fromkeys(names, family))
    return family


def family_for(class_names: Sequence[str]) -> type[Family]:
    """The family of a model class, given its name and then those of its bases."""
    if class_names[0] not in FAMILIES:
        for entry in entry_points(group=ENTRY_POINTS):
            register_family(entry.load())
    for name in class_names:
        if name in FAMILIES:
            return FAMILIES[name]
    raise UnsupportedError(
        f"{class_names[0]} is not supported. Add it with vlmprune.register_family (see vlmprune.Family), "
        f"or use one of {', '.join(_available())}"
    )


def _available() -> list[str]:
    """The model classes, without the built-in ones that the installed transformers lacks."""
    import transformers

    present = {*dir(transformers), *LlavaOriginal.model_classes}
    return [name for name, family in FAMILIES.items() if name in present or family not in BUILT_IN]


def family_of(model: object) -> type[Family]:
    return family_for([cls.__name__ for cls in type(model).__mro__])
