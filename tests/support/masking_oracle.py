"""The token stage, done slowly: a stock eager model on one whole conversation, with keys masked.

It shares no code with the package.
"""

import torch

from support.tiny import batch, decoder_of, tiny_model


class MaskingOracle:
    def __init__(self, variant, k, compact=False, **shape):
        self.model = tiny_model(variant, "eager", **shape)
        self.k, self.compact = k, compact
        self.dropped = set()

    def _run(self, conversation):
        length = len(conversation)
        gone = torch.zeros(length, length, dtype=torch.bool)
        gone[:, list(self.dropped)] = True
        gone.fill_diagonal_(False)
        decoder = decoder_of(self.model)
        places = torch.tensor([[i - sum(d < i for d in self.dropped) for i in range(length)]])

        def hide(layer, args, kwargs):
            kwargs["attention_mask"] = kwargs["attention_mask"].masked_fill(gone, -torch.inf)
            if self.compact:
                kind = [layer.self_attn.layer_type] if conversation.variant == "gemma3" else []
                kwargs["position_embeddings"] = decoder.rotary_emb(args[0], places, *kind)
            return args, kwargs

        weights = []
        hooks = [
            layer.register_forward_pre_hook(hide, with_kwargs=True) for layer in decoder.layers[self.k :]
        ]
        for layer in decoder.layers:
            hooks.append(
                layer.self_attn.register_forward_hook(lambda m, a, output: weights.append(output[1][0]))
            )
        logits = self.model(**batch(conversation), use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        return logits, weights

    def logits(self, conversation):
        return self._run(conversation)[0]

    def drop(self, positions):
        self.dropped.update(positions)

    def fastv(self, conversation, keep, query="last", start=0):
        """Drop what FastV would of the turn that begins at `start`, and return the positions kept."""
        images = [i for i in conversation.image_positions if i >= start]
        if not images:
            return []
        attention = self._run(conversation)[1][self.k - 1].mean(dim=0)
        first = {"last": len(conversation) - 1, "all": start, "text": images[-1] + 1}[query]
        scores = attention[min(first, len(conversation) - 1) :].mean(dim=0).tolist()
        if images[-1] == len(conversation) - 1:
            scores[-1] = 2
        count = keep if isinstance(keep, int) else max(1, round(len(images) * keep))
        ranked = sorted(images, key=lambda i: -scores[i])
        self.drop(ranked[count:])
        return sorted(ranked[:count])
