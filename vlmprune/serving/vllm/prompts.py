"""The processor half: how many tokens each image keeps, before it is encoded."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vlmprune.errors import InputError, OptionError, UnsupportedError
from vlmprune.measure.single_image import SingleImagePruner
from vlmprune.models import Family
from vlmprune.plan.plan import Plan
from vlmprune.serving.vllm.encoder import weightless_family
from vlmprune.serving.vllm.image_plan import ImagePlan, batch_of_one
from vlmprune.serving.vllm.plans import requests_plan, served
from vlmprune.serving.vllm.startup import POSITION_LIMIT, stored_plan


@dataclass(frozen=True)
class Shortened:
    ids: list[int]
    image_plan: ImagePlan

    @property
    def gap(self) -> int:
        """The positions that it spans beyond its tokens."""
        return int(self.image_plan.positions[0, -1]) - len(self.ids)


class Prompts:
    def __init__(self, config: Any) -> None:
        """`config` is vLLM's ModelConfig."""
        self.config, self._asked = config, stored_plan(config)

    @cached_property
    def family(self) -> Family:
        return weightless_family(self.config)

    @cached_property
    def _servers(self) -> Plan:
        return served(self._asked, self.family)

    def plan_for(self, given: object) -> Plan:
        """A request's plan. Every fault is a ValueError, which the server answers with status 400."""
        if given is None:
            return self._servers
        try:
            plan = served(requests_plan(given, self._asked), self.family)
        except UnsupportedError as error:
            raise OptionError(str(error)) from None
        if plan.encoder is not None and self._servers.encoder is None:
            raise OptionError(
                f"{plan.name} needs the image encoder, which only a server whose own plan needs it has loaded"
            )
        return plan

    def shorten(
        self, plan: Plan, ids: list[int], item: Mapping[str, Any], rows: dict[str, int | None]
    ) -> Shortened:
        """`ids` stand for the image in a stock prompt. Its markers all stay."""
        image = SingleImagePruner(self.family, plan, torch.tensor(ids), batch_of_one(self.family, item))
        slots, stock = torch.tensor(image.span.positions()), image.positions()
        stays = torch.ones(len(ids), dtype=torch.bool)
        stays[slots] = image.staying()
        if plan.renumbers:
            positions: Tensor = torch.arange(int(stays.sum()) + 1).expand(3, -1)
        else:
            positions = torch.cat(
                [stock.index_fill(1, slots, 0)[:, stays], (stock.max() + 1).expand(3, 1)], dim=1
            )
        return Shortened(
            image.ids[stays].tolist(), ImagePlan(plan, rows, image.ids, image.decided, positions)
        )

    def check(self, plan: Plan, ids: list[int], gaps: int) -> None:
        """A whole shortened prompt. `gaps` is the sum of its images'."""
        if plan.methods and ids[-1:] == [self.config.hf_config.image_token_id]:
            raise InputError(
                "under a plan, a prompt cannot end in an image: add text, or use the chat template"
            )
        limit = getattr(self.config.hf_config, POSITION_LIMIT)
        if gaps > 0 and len(ids) + gaps > limit:
            raise InputError(
                f"with the positions that its pruned tokens had, this prompt spans {len(ids) + gaps:,}, "
                f"and the model's limit is {limit:,}: send fewer or smaller images"
            )
