"""The token stage, done slowly: a stock eager model on one whole conversation, with keys masked.

It shares no code with the package.
"""

import torch

from support.tiny import assert_close, batch, decoder_of, step_logits, tiny_model


class MaskingOracle:
    def __init__(self, variant, k, compact=False, **shape):
        self.model = tiny_model(variant, "eager", **shape)
        self.k, self.compact = k, compact
        self.dropped = set()
        self.later = {}  # by position: the layer before which it goes, if that is not k

    def _run(self, conversation):
        length, decoder = len(conversation), decoder_of(self.model)

        def hide(layer, args, kwargs):
            dropped = [i for i in self.dropped if self.later.get(i, self.k) <= layer.self_attn.layer_idx]
            gone = torch.zeros(length, length, dtype=torch.bool)
            gone[:, dropped] = True
            gone.fill_diagonal_(False)
            kwargs["attention_mask"] = kwargs["attention_mask"].masked_fill(gone, -torch.inf)
            if self.compact:
                places = torch.tensor([[i - sum(d < i for d in dropped) for i in range(length)]])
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

    def drop(self, positions, layer=None):
        self.dropped.update(positions)
        self.later.update({} if layer is None else dict.fromkeys(positions, layer))

    def last_attention(self, conversation, layer):
        return self._run(conversation)[1][layer].mean(dim=0)[-1]

    def last_attention_without_rope(self, conversation, layer, positions):
        """Over these positions alone."""
        attention, inputs = decoder_of(self.model).layers[layer].self_attn, []
        with attention.q_proj.register_forward_pre_hook(lambda module, args: inputs.append(args[0][0])):
            self._run(conversation)
        query = attention.q_proj(inputs[0][-1]).view(-1, attention.head_dim)
        keys = attention.k_proj(inputs[0][positions]).view(len(positions), -1, attention.head_dim)
        if hasattr(attention, "q_norm"):
            query, keys = attention.q_norm(query), attention.k_norm(keys)
        group = len(query) // keys.shape[1]
        heads = [(keys[:, i // group] @ q * attention.scaling).softmax(dim=0) for i, q in enumerate(query)]
        return sum(heads) / len(heads)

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


def assert_turn_matches(oracle, conversation, output, row=0):
    """Returns the conversation with the answer."""
    answer = output.sequences[row, -len(output.logits) :].tolist()
    assert_close(step_logits(output, row), oracle.logits(conversation + answer[:-1])[len(conversation) - 1 :])
    return conversation + answer
