"""The cache stage, done slowly: one row, one head and one entry at a time, with attention written out.

It shares no code with the package, and takes only weights and embeddings from the model.
"""

import math
from dataclasses import dataclass

import torch

from support.tiny import IMAGE, batch, decoder_of, tiny_model


@dataclass
class Entry:
    position: int
    kind: str
    key: torch.Tensor
    value: torch.Tensor
    score: float = 0.0
    judged: bool = False


def pool(scores, how, kernel):
    if how == "none":
        return scores
    near = [scores[max(0, i - kernel // 2) : i + kernel // 2 + 1] for i in range(len(scores))]
    return [sum(values) / kernel if how == "avg" else max(values) for values in near]


def best(entries, ranks, count):
    return [entries[i] for i in sorted(range(len(entries)), key=lambda i: ranks[i], reverse=True)[:count]]


class CacheOracle:
    def __init__(self, variant, method, budget, cut=None, dropped=(), shape=None, **options):
        """`budget` is a count, or one for each layer. Layers from `cut` on never see what is `dropped`."""
        self.model = tiny_model(variant, "eager", **(shape or {}))
        self.decoder = decoder_of(self.model)
        config = self.decoder.config
        self.method, self.options, self.cut, self.dropped = method, options, cut, set(dropped)
        self.budgets = budget if isinstance(budget, list) else [budget] * config.num_hidden_layers
        self.entries = [[[] for _ in range(config.num_key_value_heads)] for _ in self.budgets]
        self.seen = 0

    def positions(self, layer):
        return [[entry.position for entry in head] for head in self.entries[layer]]

    def _embeddings(self, prompt):
        found = []
        with self.decoder.layers[0].register_forward_pre_hook(lambda layer, args: found.append(args[0][0])):
            self.model(**batch(prompt))
        return found[0]

    def feed(self, prompt, answer=False, chunks=None):
        """Logits by position in `prompt`. `chunks` are the sizes of the calls that it is fed in."""
        hidden = self._embeddings(prompt)
        kinds = ["answer" if answer else "image" if token == IMAGE else "text" for token in prompt.ids]
        logits, start = {}, 0
        for size in chunks or [len(prompt)]:
            for position, row in self._call(
                hidden[start : start + size], kinds[start : start + size]
            ).items():
                logits[start + position] = row
            start += size
        return logits

    def _call(self, hidden, kinds):
        present = list(range(len(kinds)))
        for number, layer in enumerate(self.decoder.layers):
            if number == self.cut:
                present = [i for i in present if self.seen + i not in self.dropped]
                hidden = hidden[present]
            if not present:
                break
            hidden = hidden + self._attend(
                number, layer.self_attn, layer.input_layernorm(hidden), present, kinds
            )
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        self.seen += len(kinds)
        return dict(zip(present, self.model.lm_head(self.decoder.norm(hidden)), strict=True))

    def _rotate(self, vectors, positions):
        half = vectors.shape[1] // 2
        theta = self.decoder.config.rope_parameters["rope_theta"]
        angles = torch.tensor(positions)[:, None] * theta ** (-torch.arange(half) / half)
        turned = torch.complex(vectors[:, :half], vectors[:, half:]) * torch.polar(
            torch.ones_like(angles), angles
        )
        return torch.cat([turned.real, turned.imag], dim=1)

    def _attend(self, number, attention, hidden, present, kinds):
        new, dim = len(present), attention.head_dim
        queries, keys, values = (
            p(hidden).view(new, -1, dim) for p in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):
            queries, keys = attention.q_norm(queries), attention.k_norm(keys)
        positions = [self.seen + i for i in present]
        compact = self.options.get("positions") == "compact"
        group = queries.shape[1] // keys.shape[1]
        output = torch.zeros_like(queries)
        for head, entries in enumerate(self.entries[number]):
            stored = len(entries)
            new_keys = keys[:, head] if compact else self._rotate(keys[:, head], positions)
            entries += [
                Entry(p, kinds[i], k, v)
                for p, i, k, v in zip(positions, present, new_keys, values[:, head], strict=True)
            ]
            all_keys, all_values = (
                torch.stack([e.key for e in entries]),
                torch.stack([e.value for e in entries]),
            )
            if compact:
                all_keys = self._rotate(all_keys, list(range(len(entries))))
            weights = torch.zeros(new, len(entries))
            for query_head in range(head * group, (head + 1) * group):
                rotated = self._rotate(
                    queries[:, query_head], list(range(stored, stored + new)) if compact else positions
                )
                for i in range(new):
                    reach = stored + i + 1
                    row = (all_keys[:reach] @ rotated[i] / math.sqrt(dim)).softmax(dim=0)
                    output[i, query_head] = row @ all_values[:reach]
                    weights[i, :reach] += row / group
            is_answer = kinds[0] == "answer"
            if not (is_answer and self.options.get("decode") == "grow"):
                kept = getattr(self, f"_{self.method}")(entries, weights, self.budgets[number], is_answer)
                kept.sort(key=lambda entry: entry.position)
                if self.method == "lookm" and len(kinds) > 1:
                    self._merge(entries, kept)
                entries[:] = kept
        return attention.o_proj(output.reshape(new, -1))

    def _window(self, entries, weights, budget, is_answer):
        sinks = self.options.get("sinks", 4)
        return list(entries) if len(entries) <= budget else entries[:sinks] + entries[sinks - budget :]

    def _split_recent(self, entries, weights, budget):
        for entry, received in zip(entries, weights.sum(dim=0).tolist(), strict=True):
            entry.score += received
        recent = self.options.get("recent", budget // 2)
        boundary = max(0, len(entries) - recent)
        return entries[:boundary], entries[boundary:], budget - recent

    def _h2o(self, entries, weights, budget, is_answer):
        older, recent, places = self._split_recent(entries, weights, budget)
        scores = pool(
            [e.score for e in older], self.options.get("pooling", "none"), self.options.get("kernel", 5)
        )
        return best(older, scores, places) + recent

    def _lookm(self, entries, weights, budget, is_answer):
        older, recent, places = self._split_recent(entries, weights, budget)
        return best(older, [(e.kind == "text", e.score) for e in older], places) + recent

    def _snapkv(self, entries, weights, budget, is_answer):
        window = min(self.options.get("window", 32), budget // 2)
        boundary = max(0, len(entries) - window)
        if not is_answer:
            received = weights[-window:].sum(dim=0).tolist()
            smoothed = pool(
                received[:boundary], self.options.get("pooling", "avg"), self.options.get("kernel", 5)
            )
            for entry, score in zip(entries, smoothed + received[boundary:], strict=True):
                entry.score, entry.judged = score, True
        ranks = []
        for i, entry in enumerate(entries):
            fresh_answer = not entry.judged and i >= len(entries) - budget // 2
            ranks.append((2, 0) if i >= boundary or fresh_answer else (entry.judged, entry.score))
        return best(entries, ranks, budget)

    def _merge(self, entries, kept):
        mode = self.options.get("merge", "pivotal")
        survivors = {entry.position for entry in kept}
        matches = [[] for _ in kept]
        for entry in entries:
            if entry.position not in survivors and entry.kind == "image" and mode != "none":
                cosines = [float(torch.cosine_similarity(entry.key, other.key, dim=0)) for other in kept]
                matches[cosines.index(max(cosines))].append((entry, max(cosines)))
        for target, matched in zip(kept, matches, strict=True):
            for name in ("key", "value"):
                own = total = getattr(target, name)
                for entry, cosine in matched:
                    other = getattr(entry, name)
                    total = (
                        total
                        + {"average": other, "pivotal": (other + own) / 2, "weighted": cosine * other}[mode]
                    )
                setattr(target, name, total / (len(matched) + 1))
