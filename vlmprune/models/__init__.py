"""The model families: where each one's decoder is, and how its tokens map to pixels."""

from collections.abc import Sequence

from vlmprune.errors import UnsupportedError
from vlmprune.models.base import Family
from vlmprune.models.idefics3 import Idefics3
from vlmprune.models.llava import Llava

FAMILIES: dict[str, type[Family]] = {family.name: family for family in (Llava, Idefics3)}


def family_for(class_names: Sequence[str]) -> type[Family]:
    """The family of a model class, given its name and then those of its bases."""
    for family in FAMILIES.values():
        if any(name in family.model_classes for name in class_names):
            return family
    supported = ", ".join(name for family in FAMILIES.values() for name in family.model_classes)
    raise UnsupportedError(f"{class_names[0]} is not supported; vlmprune works on {supported}")


def family_of(model: object) -> type[Family]:
    return family_for([cls.__name__ for cls in type(model).__mro__])
