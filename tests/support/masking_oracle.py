"""The token stage, done slowly: a stock eager model on one whole conversation, with keys masked.

A mask hides nothing from a recurrent layer, so there the tokens are taken out. It shares no code with the
package.
"""

import sys
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch

from support.tiny import assert_close, batch, decoder_of, step_logits, tiny_model


class MaskingOracle:
    def __init__(self, variant, k, compact=False, **shape):
        self.model = tiny_model(variant, "eager", **shape)
        self.k, self.compact, self.scoring_layer = k, compact, None
        self.dropped = set()
        self.later = {}  # by position: the layer before which it goes, if that is not k
        self.rewrites = {}  # by layer: a function of the hidden states that enter it, [tokens, width]
        self.hidden, self.keys, self.angles = {}, {}, {}  # by layer, from the last run

    def _gone(self, layer):
        return [i for i in self.dropped if self.later.get(i, self.k) <= layer]

    def _run(self, conversation):
        length, decoder, weights = len(conversation), decoder_of(self.model), {}

        def hide(number, layer, args, kwargs):
            dropped = self._gone(number)
            gone = torch.zeros(length, length, dtype=torch.bool)
            gone[:, dropped] = True
            gone.fill_diagonal_(False)
            kwargs["attention_mask"] = kwargs["attention_mask"].masked_fill(gone, -torch.inf)
            if self.compact:
                places = torch.tensor([[i - sum(d < i for d in dropped) for i in range(length)]])
                kind = [layer.self_attn.layer_type] if conversation.variant.startswith("gemma") else []
                kwargs["position_embeddings"] = decoder.rotary_emb(args[0], places, *kind)
                kwargs["position_ids"] = places
            return args, kwargs

        def recur(number, module, args, kwargs, output):
            kept = sorted(set(range(length)) - set(self._gone(number)))
            output = torch.zeros_like(output)
            output[:, kept] = module.forward(kwargs["hidden_states"][:, kept])
            return output

        def note(number, module, args, output):
            weights[number] = output[1][0]

        def embed(decoder, args, kwargs):
            self.embeds = kwargs["inputs_embeds"][0]
            return args, {**kwargs, "inputs_embeds": self.rewrites.get(0, torch.clone)(self.embeds)[None]}

        def enter(number, layer, args, kwargs):
            self.hidden[number], self.angles[number] = args[0][0], kwargs["position_embeddings"]
            if number and number in self.rewrites:
                return (self.rewrites[number](args[0][0])[None], *args[1:]), kwargs

        def attend(attention, query, key, *others, **settings):
            if attention in set(decoder.modules()):
                self.keys[attention.layer_idx] = key[0].transpose(0, 1)
            return eager(attention, query, key, *others, **settings)

        module = sys.modules[type(decoder.layers[-1].self_attn).__module__]
        eager = module.eager_attention_forward
        with ExitStack() as hooks:
            for number, layer in enumerate(decoder.layers):
                if hasattr(layer, "linear_attn"):
                    hook = layer.linear_attn.register_forward_hook(partial(recur, number), with_kwargs=True)
                    hooks.enter_context(hook)
                    continue
                hooks.enter_context(layer.register_forward_pre_hook(partial(hide, number), with_kwargs=True))
                hooks.enter_context(layer.self_attn.register_forward_hook(partial(note, number)))
            for number, layer in enumerate(decoder.layers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(enter, number), with_kwargs=True))
            hooks.enter_context(decoder.register_forward_pre_hook(embed, with_kwargs=True))
            hooks.enter_context(patch.object(module, "eager_attention_forward", attend))
            return self.model(**batch(conversation), use_cache=False).logits[0], weights

    def logits(self, conversation):
        return self._run(conversation)[0]

    def attention(self, conversation, layer):
        """[heads, tokens, tokens]"""
        return self._run(conversation)[1][layer]

    def drop(self, positions, layer=None):
        self.dropped.update(positions)
        self.later.update({} if layer is None else dict.fromkeys(positions, layer))

    def last_attention(self, conversation, layer):
        return self._run(conversation)[1][layer].mean(dim=0)[-1]

    def last_attention_without_rope(self, conversation, layer, positions):
        """Over these positions alone."""

        def unrotate(module, args, kwargs):
            cos, sin = kwargs["position_embeddings"]
            mask = torch.full((1, 1, len(conversation), len(conversation)), -torch.inf)
            mask[..., positions] = 0
            unturned = torch.ones_like(cos), torch.zeros_like(sin)
            return args, {**kwargs, "position_embeddings": unturned, "attention_mask": mask}

        attention = decoder_of(self.model).layers[layer].self_attn
        with attention.register_forward_pre_hook(unrotate, with_kwargs=True):
            return self.last_attention(conversation, layer)[positions]

    def fastv(self, conversation, keep, query="last", start=0):
        """Drop what FastV would of the turn that begins at `start`, and return the positions kept."""
        images = [i for i in conversation.image_positions if i >= start]
        if not images:
            return []
        weights = self._run(conversation)[1]
        if self.scoring_layer is None:  # the nearest with attention that a cut can follow
            before_last = [i for i in weights if i < len(decoder_of(self.model).layers) - 1]
            self.scoring_layer = min(before_last, key=lambda i: abs(i - (self.k - 1)))
            self.k = max(self.k, self.scoring_layer + 1)
        attention = weights[self.scoring_layer].mean(dim=0)
        first = {"last": len(conversation) - 1, "all": start, "text": images[-1] + 1}[query]
        scores = attention[min(first, len(conversation) - 1) :].mean(dim=0).tolist()
        if images[-1] == len(conversation) - 1:
            scores[-1] = 2
        count = keep if isinstance(keep, int) else max(1, round(len(images) * keep))
        ranked = sorted(images, key=lambda i: -scores[i])
        self.drop(ranked[count:])
        return sorted(ranked[:count])


def assert_turn_matches(oracle, conversation, output, row=0):
    """Returns the conversation with the answer."""
    answer = output.sequences[row, -len(output.logits) :].tolist()
    assert_close(step_logits(output, row), oracle.logits(conversation + answer[:-1])[len(conversation) - 1 :])
    return conversation + answer
