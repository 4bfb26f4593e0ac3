"""Pruning one image before the decoder, for a host that runs the decoder itself and counts tokens first."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.cuts.method_inputs import Readers, encoder_readers, projected
from vlmprune.engine.hf.attach import encoding
from vlmprune.engine.vision.ahead import decide, skipped_tokens
from vlmprune.engine.vision.encoder import encoder_pass
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.methods.selection import image_tokens, merge_rows, select_rows
from vlmprune.methods.tokens.base import Cut, ImageTokens
from vlmprune.methods.tokens.lazy import States
from vlmprune.models.base import IMAGE, Family
from vlmprune.plan.plan import Plan
from vlmprune.spans import ImageSpan, tile_numbers


@dataclass(frozen=True)
class Pool:
    """Tokens among which a token method chooses `count`."""

    candidates: Tensor
    count: int
    cut: Cut


@dataclass
class SingleImagePruner:
    """Applies a plan's vision and token methods to one image, without the rest of its prompt."""

    family: Family
    plan: Plan
    ids: Tensor  # what stands for it in a stock prompt, markers included
    inputs: Mapping[str, Any]  # the processor's, as a batch of one
    # What the vision method leaves out. It is decided once, as another device might round another way.
    decided: Tensor | None = None
    _outputs: Sequence[EncoderOutput] = field(default=(), init=False)

    def __post_init__(self) -> None:
        ((span,),) = self.family.locate([self.ids.tolist()], self.inputs)
        self.span: ImageSpan = span
        if self.decided is None and self.plan.vision is not None:
            pixels = self.family.pixels(IMAGE, self.inputs)
            self.decided = decide(self.plan.vision, self.family.tower(IMAGE), span, pixels)

    @cached_property
    def _encoded(self) -> Tensor:
        if self.decided is None:
            return torch.ones(self.span.tokens, dtype=torch.bool)
        return ~skipped_tokens(self.span, self.decided)

    @cached_property
    def pools(self) -> list[Pool]:
        """The pools that lose tokens."""
        if (method := self.plan.tokens) is None:
            return []
        numbers, pools = tile_numbers([self.span], self.family.encodes_tiles and method.per == "tile"), []
        for members in (numbers == x for x in numbers.unique()):
            candidates = (members & self._encoded).nonzero()[:, 0]
            cut = Cut(0, 1, int(members.sum()), len(candidates))
            pools.append(Pool(candidates, method.checked_passing(cut), cut))
        return [pool for pool in pools if pool.count < len(pool.candidates)]

    def staying(self, chosen: Sequence[Tensor] | None = None) -> Tensor:
        """[tokens], given each pool's survivors. Without them, as many of its first tokens stand in."""
        stays = self._encoded.clone()
        for number, pool in enumerate(self.pools):
            stays[pool.candidates] = False
            stays[pool.candidates[slice(pool.count) if chosen is None else chosen[number]]] = True
        return stays

    def positions(self) -> Tensor:
        """[3, ids] from 0, as in a stock prompt. Plain RoPE has the same on each axis."""
        if not self.family.spatial_positions:
            return torch.arange(len(self.ids)).expand(3, -1)
        real = torch.ones(1, len(self.ids), dtype=torch.bool)
        return self.family.rope_positions(self.ids[None], real, self.inputs)[:, 0]

    @torch.no_grad()
    def encode(self, **precomputed: Tensor) -> Tensor:
        """[tokens, width and any deepstack features] from the family's own encoder, under the plan.

        Unlike `features.encode` it takes no timings, because those synchronise with the device.
        """
        family, running = self.family, None
        if self.plan.encoder is not None:
            running = encoder_pass(self.plan.encoder, family.tower(IMAGE), [self.span], {})
            running.decided = self.decided
        with nullcontext() if running is None else encoding(family, running):
            encoder = family.model.base_model.get_image_features
            output = encoder(**self.inputs, **precomputed, return_dict=True)
            self._outputs = [] if running is None else running.outputs()
        features = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        parts = [x if isinstance(x, Tensor) else torch.cat(x) for x in features]
        return torch.cat([x.flatten(0, -2) for x in parts], dim=1)

    def method_inputs(self, hidden: Tensor) -> Iterator[ImageTokens]:
        """The token method's inputs for each pool."""
        device, method = hidden.device, self.plan.tokens
        for pool in self.pools:
            assert method is not None
            readers: Readers = {
                "image_embeddings": lambda: States(hidden, upload(self._encoded.nonzero()[:, 0], device))
            }
            if method.reads_encoder:
                readers |= encoder_readers(self._outputs, pool.candidates, device, method.needs)
                readers["project"] = partial(projected, self.family.project, hidden)
            states, has_tiles = States(hidden, upload(pool.candidates, device)), self.family.encodes_tiles
            yield image_tokens(
                [self.span],
                pool.candidates,
                states,
                pool.count,
                hidden[:0],
                has_tiles=has_tiles,
                readers=readers,
            )


def survivors(
    images: Sequence[SingleImagePruner], features: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For images under one plan: which of each one's tokens stay, and the features that they carry."""
    method, width = images[0].plan.tokens, images[0].family.config.get_text_config().hidden_size
    inputs = [list(x.method_inputs(own[:, :width])) for x, own in zip(images, features, strict=True)]
    cuts = [pool.cut for image in images for pool in image.pools]
    asked = [(x, cut, False) for x, cut in zip((x for own in inputs for x in own), cuts, strict=True)]
    choices = iter(select_rows(method, asked) if method is not None and asked else ())
    for image, own, tokens in zip(images, features, inputs, strict=True):
        chosen = list(islice(choices, len(tokens)))
        if method is not None and method.merges and chosen:
            merged = torch.cat(merge_rows(method, list(zip(tokens, chosen, strict=True))))
            places = torch.cat([pool.candidates[x] for pool, x in zip(image.pools, chosen, strict=True)])
            own = own.clone()
            own[upload(places, own.device), :width] = merged
        kept = image.staying(chosen).nonzero()[:, 0]
        yield kept, own[upload(kept, own.device)]
