"""Registering users' own methods, and loading the files and packages that define them.

Code is loaded only by the user's own call, flag or installed package, and never because of a method's name.
"""

import hashlib
import os
import re
import sys
import threading
import traceback
from dataclasses import dataclass, fields
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from inspect import get_annotations, isabstract
from pathlib import Path
from typing import TypeVar

from vlmprune.errors import OptionError, first_line, warn
from vlmprune.methods import ALIASES, METHODS, CacheMethod, Method, TokenMethod
from vlmprune.plan.options import NO_METHOD

ENTRY_POINTS = "vlmprune.methods"
# A config, or `prune`, would take an option of such a name for itself.
RESERVED_OPTIONS = ("method", "config", "processor", "model", "version", "plugin", "label")
# A thread waits for the methods that another is loading. A plug-in's own code may take the lock again.
_LOADING = threading.RLock()
Registered = TypeVar("Registered", bound=type[Method])


def register_method(method: Registered) -> Registered:
    """Register a method of your own, so that plans, configs and commands can name it.

    Its name is the class's name in lower case, and its annotated attributes become options.
    `vlmprune methods` shows the first line of its docstring, and the descriptions under `Args:`. A later
    class with the same name replaces it. An installed package can instead name the class, or a module that
    registers it, in the entry-point group `vlmprune.methods`.

    Args:
        method: A subclass of `TokenMethod` or `CacheMethod`.

    Returns:
        The same class, so that this works as a decorator.
    """
    if not isinstance(method, type) or not issubclass(method, TokenMethod | CacheMethod):
        raise OptionError(f"register_method takes a subclass of TokenMethod or CacheMethod, not {method!r}")
    title, name = method.__name__, method.name
    if isabstract(method):
        raise OptionError(f"{title} must define {', '.join(sorted(method.__abstractmethods__))}")
    if not re.fullmatch(r"[a-z_][a-z0-9_]*", name):
        raise OptionError(f"{title}.name must be made of lower-case letters, digits and _, not {name!r}")
    if name in (NO_METHOD, *ALIASES) or (name in METHODS and METHODS[name].is_builtin):
        raise OptionError(f"{name} is one of vlmprune's own names: call {title} something else")
    try:
        _add_options(method)
        example = method()
    except (TypeError, ValueError) as error:
        raise OptionError(f"{title} cannot be made from its defaults: {first_line(error)}") from error
    if reserved := [x for x in RESERVED_OPTIONS if x in example.options()]:
        raise OptionError(f"{title} cannot have an option called {reserved[0]}")
    example.check_needs()
    METHODS[name] = method
    return method


def _add_options(method: type[Method]) -> None:
    """Make the class a dataclass, in which a plain `k = 2` also sets an inherited option's default."""
    if "__dataclass_fields__" not in vars(method):
        settings = {name for name in dir(TokenMethod) if name not in TokenMethod.__dataclass_fields__}
        settings |= set(method.__dataclass_fields__) - {x.name for x in fields(method)}  # its class variables
        inherited = {x.name: x.type for x in fields(method) if x.name in vars(method)}
        own = {name: kind for name, kind in get_annotations(method).items() if name not in settings}
        method.__annotations__ = inherited | own
        dataclass(frozen=True, kw_only=True)(method)


def known_methods() -> dict[str, type[Method]]:
    """The built-in methods, those of installed packages, and any that were registered."""
    with _LOADING:
        _load_installed()
        return dict(METHODS)  # a copy, which a later registration cannot change while it is being read


@cache
def _entry_points() -> list[EntryPoint]:
    return list(entry_points(group=ENTRY_POINTS))


def _load_installed() -> None:
    waiting = _entry_points()
    while waiting:  # each is removed before it loads, because its own code may build a plan
        point = waiting.pop(0)
        try:
            if isinstance(loaded := point.load(), type):
                register_method(loaded)
        except Exception as error:  # one broken package should not stop all pruning
            message = f"the installed method {point.name} ({point.value}) did not load: {first_line(error)}"
            warn(message)


def load_plugin(file: str | os.PathLike[str]) -> None:
    """Run a Python file that registers methods. It may import the files beside it."""
    with _LOADING:
        _run_plugin(file)


def _run_plugin(file: str | os.PathLike[str]) -> None:
    path, before = Path(file).expanduser().resolve(), known_methods()
    name = f"vlmprune_plugin_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    if (spec := spec_from_file_location(name, path)) is None or path.suffix != ".py":
        raise OptionError(f"a plug-in is a Python file, and {file} does not end in .py")
    try:
        source = path.read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read plug-in {file}: {error.strerror}") from None
    sys.modules[name] = module = module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))  # cached bytecode could miss an edit
    except Exception as error:
        lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
        where = f", line {lines[-1]}" if lines else ""
        raise OptionError(f"plug-in {file}{where}: {type(error).__name__}: {first_line(error)}") from error
    if before == METHODS and not any(x in METHODS.values() for x in vars(module).values() if _is_users(x)):
        raise OptionError(f"plug-in {file} registers no method: put @register_method above its class")


def _is_users(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Method) and not value.is_builtin
