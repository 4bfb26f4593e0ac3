"""Wrapping the methods of one model instance, without keeping that model alive.

A wrapper sits in its module's `__dict__`. If it also referred to the module, only the cycle collector could
free a dropped model, and its weights would stay on the GPU until then. So every reference back is weak.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import Parameter, Signature, signature
from typing import Any

import torch
from torch import nn

from vlmprune.engine.compat import is_capturing_graph, naming_the_cache
from vlmprune.engine.hf import tap
from vlmprune.errors import warn

Method = Callable[..., Any]
Handler = Callable[[Any, Any, Method, dict[str, Any]], Any]
"""Gets the `Attachment`, the module, the method that was wrapped, and the call's arguments by name."""
_REVIVED = "_vlmprune_revived"


class Weak:
    """A weak reference that can be copied and pickled along with its target."""

    def __init__(self, target: object) -> None:
        self.ref = None if target is None else weakref.ref(target)

    def __call__(self) -> Any:
        return self.ref and self.ref()

    def __reduce__(self) -> tuple[Any, ...]:
        return Weak, (self(),)


@dataclass(eq=False)
class Site:
    """A method to wrap. The wrapper is held weakly, so it is gone if other code has discarded it."""

    module: Weak
    name: str
    handler: Handler
    wrapper: Weak
    names_the_cache: bool = False

    @property
    def is_lost(self) -> bool:
        if self.wrapper() is not None or (module := self.module()) is None:
            return False
        return getattr(vars(module).get(self.name), "site", None) is not self  # else an earlier one is back


class Attachment:
    """All that has been added to a model's modules, so that it can be mended and removed."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.handles: list[Any] = []  # of torch's own hooks
        self._tapped: list[Weak] = []

    def wrap(self, module: nn.Module, name: str, handler: Handler, names_the_cache: bool = False) -> None:
        site = Site(Weak(module), name, handler, Weak(None), names_the_cache)
        self._install(site)
        self.sites.append(site)

    def _install(self, site: Site) -> None:
        wrapper = vars(site.module())[site.name] = Wrapper(self, site)
        site.wrapper = Weak(wrapper)

    def hook(self, module: nn.Module, function: Callable[..., Any], *arguments: Any) -> None:
        """Run `function` before the module's forward, in place of any that came with a copied module."""
        for key in [
            key for key, x in module._forward_pre_hooks.items() if getattr(x, "func", None) is function
        ]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
        hook = partial(function, *arguments)
        self.handles.append(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))

    def tap(self, attention: nn.Module, name: str) -> None:
        tap.attach(attention, name)
        self._tapped.append(Weak(attention))

    def mend(self, also_covered: bool = False) -> None:
        """Wrap again the methods that have lost our wrapper and, if asked, those that have another on top."""
        for site in self.sites:
            module = site.module() if also_covered else None
            if site.is_lost or (module is not None and vars(module).get(site.name) is not site.wrapper()):
                self._install(site)

    def revive(self, site: Site, module: nn.Module) -> None:
        """`site`'s module has been freed: move all of its sites to a new `module`."""
        for other in [x for x in self.sites if x.module.ref is site.module.ref]:
            other.module = Weak(module)
            self._install(other)

    def remove(self) -> None:
        for site in self.sites:
            _unwrap(site.wrapper)
            site.wrapper = Weak(None)  # one that other code has wrapped now only passes calls on
        for handle in self.handles:
            handle.remove()
        for attention in self._tapped:
            if attention() is not None:
                tap.detach(attention())
        self.sites, self.handles, self._tapped = [], [], []


def _unwrap(ref: Callable[[], Any], *_: object) -> None:
    wrapper: Any = ref()
    if wrapper is not None and wrapper.state.get(wrapper.site.name) is wrapper:
        del wrapper.state[wrapper.site.name]
        if wrapper.previous is not None:
            wrapper.state[wrapper.site.name] = wrapper.previous


class Wrapper:
    """Stands in a module's `__dict__` for one of its methods."""

    __slots__ = (
        "__weakref__",
        "_module",
        "_names",
        "_signature",
        "_type",
        "owner",
        "previous",
        "site",
        "state",
    )

    def __init__(self, owner: Attachment, site: Site) -> None:
        self.__setstate__((owner, site, site.module(), vars(site.module()).get(site.name)))
        self._read_signature()  # now, so that the first request does not pay for it

    def __getstate__(self) -> tuple[Any, ...]:
        return self.owner, self.site, self._alive(), self.previous

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.owner, self.site, module, self.previous = state
        # The module's attributes are kept for `_alive`. That is a cycle, which ends when the module dies.
        self._type, self.state, self._names = type(module), vars(module), list[str]()
        self._signature: Signature | None = None
        self._module = weakref.ref(module, partial(_unwrap, weakref.ref(self)))

    def _alive(self) -> Any:
        """The module, rebuilt from its attributes if it has died, as it does in `load().generate(...)`."""
        if (module := self._module()) is not None:
            return module
        if _REVIVED not in self.state:
            module = object.__new__(self._type)
            vars(module).update(self.state)
            self.owner.revive(self.site, module)
            self.state[_REVIVED] = module
        return self.state[_REVIVED]

    @property
    def __wrapped__(self) -> Any:
        if self.previous is not None:
            return self.previous
        return getattr(self._type, self.site.name).__get__(self._alive())

    @property
    def __name__(self) -> str:
        return self.site.name

    @property
    def __code__(self) -> Any:
        return getattr(self._type, self.site.name).__code__  # torch.export reads it

    @property
    def __signature__(self) -> Signature:
        return self._signature or self._read_signature()

    def _read_signature(self) -> Signature:
        stock = signature(self.__wrapped__)
        self._names = _positional(stock)
        if self.previous is not None and not self._names:  # someone's wrapper that takes *args
            self._names = _positional(signature(getattr(self._type, self.site.name)))[1:]
        self._signature = naming_the_cache(stock) if self.site.names_the_cache else stock
        return self._signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (_uncompiled if torch.compiler.is_compiling() else Wrapper._call)(self, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (module := self._module()) is None:
            return getattr(self._alive(), self.site.name)(*args, **kwargs)
        if (current := self.site.wrapper()) is not self:
            # An earlier wrapper takes over again when it is put back, as when a patch is undone.
            is_restored = current is None or self.state.get(self.site.name) is self
            if not is_restored or self.site not in self.owner.sites:
                return self.__wrapped__(*args, **kwargs)
            self.site.wrapper = Weak(self)
        if self._signature is None:  # it was copied or unpickled
            self._read_signature()
        inputs = dict(**dict(zip(self._names[: len(args)], args, strict=True)), **kwargs)
        return self.site.handler(self.owner, module, self.__wrapped__, inputs)


def _positional(method: Signature) -> list[str]:
    return [x.name for x in method.parameters.values() if x.kind is Parameter.POSITIONAL_OR_KEYWORD]


@torch.compiler.disable
def _uncompiled(wrapper: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_capturing_graph():
        message = (
            "a pruned forward is not compiled as a whole: "
            "pass compile_config= to generate, to compile decoding"
        )
        warn(message)
    return wrapper._call(args, kwargs)
