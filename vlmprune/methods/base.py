"""What every method has: a name, and options that are checked once and never change."""

import hashlib
import inspect
import linecache
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from types import CodeType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from vlmprune.errors import OptionError, suggestion
from vlmprune.methods.docstrings import entries, with_arguments
from vlmprune.plan.options import abridged, switch


@dataclass(frozen=True, kw_only=True)
class Method:
    """What all methods share. The `Args:` section of a subclass's docstring describes its options."""

    stage: ClassVar[str]
    name: ClassVar[str]
    sized_by: ClassVar[str]  # the option that says how much stays
    revision: ClassVar[int] = 1  # raise it when the method's results change, so that stored ones are remade
    reads_question: ClassVar[bool | None] = None  # whether what stays depends on the text; None if unknown
    needs: ClassVar[Collection[str]] = ()  # the optional inputs that it reads
    offered: ClassVar[tuple[str, ...]] = ()  # the names that `needs` may hold
    is_builtin: ClassVar[bool] = True
    caveat: ClassVar[str | None] = None  # a note for its reports; `auto` sets it on what it chooses
    source_digests: ClassVar[tuple[str, ...]] = ()  # digests of the user's code that defines it

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()
        cls.is_builtin = cls.__module__.startswith("vlmprune.")
        if not cls.is_builtin:  # done now, because the file may be edited while this process runs
            cls.source_digests = (*cls.source_digests, _source_digest(cls))
        elif cls.__doc__:  # an option is described once, and subclasses inherit that description
            cls.__doc__ = with_arguments(cls.__doc__, cls.option_help())

    @classmethod
    def option_help(cls) -> dict[str, str]:
        """The description of each option, from the docstrings of the class and its bases."""
        return {name: text for x in reversed(cls.__mro__) for name, text in entries(x.__doc__).items()}

    @classmethod
    def summary(cls) -> str:
        """The first line of its docstring, unless that is the signature which a dataclass writes there."""
        line = (cls.__doc__ or "").strip().partition("\n")[0]
        return "" if line.startswith(f"{cls.__name__}(") else line

    def check_needs(self) -> None:
        if isinstance(self.needs, str):
            raise OptionError(f"{type(self).__name__}.needs must be a set: write {{{self.needs!r}}}")
        for need in self.needs:
            if need not in self.offered:
                hint = suggestion(str(need), self.offered)
                raise OptionError(f"{type(self).__name__}.needs has {need!r}, which is unknown; {hint}")

    def checked(
        self, function: str, result: object, shape: Sequence[int], device: torch.device, or_cpu: bool = False
    ) -> Tensor:
        """Return the result of one of the method's functions, after checking its type, shape and device."""
        source = f"{type(self).__name__}.{function} must return a tensor"
        if not isinstance(result, Tensor) or result.shape != tuple(shape):
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise OptionError(f"{source} of shape {list(shape)}, not {found}")
        if result.device != device and not (or_cpu and result.is_cpu):
            raise OptionError(f"{source} on {device}, where its inputs are, not on {result.device}")
        return result

    def nan_error(self, function: str, what: str = "NaN") -> OptionError:
        return OptionError(
            f"{type(self).__name__}.{function} returned {what}; "
            "if the model overflows in float16, use bfloat16 or float32"
        )

    def _normalise(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def options(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.init}

    def changed_options(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        defaults = type(self)().options()
        return {name: value for name, value in self.options().items() if value != defaults[name]}

    def size_for(self, budget: Any) -> Any:
        """The value of `sized_by` for a budget that several methods share, such as 0.25."""
        return budget

    def with_options(self, options: dict[str, Any]) -> Self:
        switches = {x: switch(x, options[x]) for x in options if isinstance(getattr(self, x, None), bool)}
        return replace(self, **options | switches) if options else self

    def __str__(self) -> str:
        settings = [
            f"{name}={abridged(value)}" for name, value in self.options().items() if value is not None
        ]
        return f"{self.name}({', '.join(settings)})"


def _source_digest(method: type[Method]) -> str:
    """A digest of the class's whole file, helpers included, or of its bytecode if it has no file."""
    path = getattr(inspect.getmodule(method), "__file__", None) or ""
    linecache.checkcache(path)
    source = linecache.getlines(path) or [x for value in vars(method).values() for x in _described(value)]
    return hashlib.sha256("".join(source).encode()).hexdigest()[:16]


def _described(value: Any) -> Iterator[str]:
    code = getattr(getattr(value, "fget", value), "__code__", value)
    if isinstance(code, CodeType):
        yield code.co_code.hex() + repr(code.co_names)
        yield from (x for constant in code.co_consts for x in _described(constant))
    elif isinstance(code, int | float | str | tuple):
        yield repr(code)
