"""Giving one model instance a plan, and leaving it as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from vlmprune.engine.hf.encoder_hooks import RUNNING, needs_encoder_hooks
from vlmprune.engine.hf.hooks import ATTRIBUTE, LOCK, Hooks
from vlmprune.engine.hf.scope import setting
from vlmprune.engine.vision.encoder import EncoderPass
from vlmprune.models import Family
from vlmprune.plan.plan import Plan


def current_plan(model: nn.Module) -> tuple[Plan, Family] | None:
    hooks = vars(model).get(ATTRIBUTE)
    return None if hooks is None or hooks.plan is None else (hooks.plan, hooks.family.bound_to(model))


def set_plan(plan: Plan, family: Family) -> None:
    with LOCK, _attached(family, with_encoder=needs_encoder_hooks(plan, family)) as hooks:
        hooks.mend(also_covered=True)
        hooks.warned = hooks.warned if plan == hooks.plan else []
        hooks.plan, hooks.family = plan, family.bound_to(None)


def clear_plan(model: nn.Module) -> None:
    with LOCK:
        if (hooks := vars(model).get(ATTRIBUTE)) is not None:
            with hooks.in_use(model):
                hooks.plan = None


@contextmanager
def encoding(family: Family, running: EncoderPass) -> Iterator[None]:
    """Within this, a call of the encoder outside any request goes through `running`."""
    with _attached(family, with_encoder=True), setting(RUNNING, running):
        yield


@contextmanager
def _attached(family: Family, with_encoder: bool) -> Iterator[Hooks]:
    """Unless they have a plan by the end of the block, as after a failure, the hooks are removed again."""
    with ExitStack() as stack:
        with LOCK:
            hooks = vars(family.model).setdefault(ATTRIBUTE, Hooks(family))
            stack.enter_context(hooks.in_use(family.model))
            hooks.attach(family, with_encoder)
        yield hooks
