"""What every method has: a name, and options that are checked once and never change."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self


def option(default: Any, description: str) -> Any:
    """A dataclass field that `vlmprune methods` and `--help` can describe."""
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class Method:
    stage: ClassVar[str]
    name: ClassVar[str]
    sized_by: ClassVar[str]  # the option that says how much stays
    revision: ClassVar[int] = 1  # raise it when the method's results change, so that stored ones are remade
    reads_question: ClassVar[bool | None] = None  # whether what stays depends on the text; None if unknown

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    def _normalise(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def options(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.init}

    def changed_options(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        defaults = type(self)().options()
        return {name: value for name, value in self.options().items() if value != defaults[name]}

    def with_options(self, options: dict[str, Any]) -> Self:
        return replace(self, **options) if options else self

    def __str__(self) -> str:
        settings = [f"{name}={value}" for name, value in self.options().items() if value is not None]
        return f"{self.name}({', '.join(settings)})"
