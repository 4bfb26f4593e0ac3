"""The cache stage, done slowly: one row, one head and one entry at a time, with attention written out.

It shares no code with the package, and replaces the function that each layer attends with. From a stock pass
over the whole conversation it takes the embeddings, the rotations, the masks and what is added between
layers. A recurrent layer runs afresh on all the tokens that it was ever given.
"""

import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import torch

from support.tiny import Prompt, batch, decoder_of, tiny_model, window_of


@dataclass
class Entry:
    position: int
    place: int  # among the tokens that its layer was given
    kind: str
    key: torch.Tensor
    value: torch.Tensor
    score: float = 0.0
    judged: bool = False
    block: int | None = None  # if it is packed: the position of the first in its block


def pool(scores, how, kernel):
    if how == "none":
        return scores
    near = [scores[max(0, i - kernel // 2) : i + kernel // 2 + 1] for i in range(len(scores))]
    return [sum(values) / kernel if how == "avg" else max(values) for values in near]


def older_than(entries, newest):
    return sum(entry.place <= entries[-1].place - newest for entry in entries)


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
        self.entries = [[] for _ in self.budgets]  # by layer and head; no heads if it has no keys of its own
        self.recurred = [[] for _ in self.budgets]
        self.shared = {}  # by kind of layer: the entries that the last with keys of its own attended to
        self.votes = 0, {}
        self.seen, self.conversation = 0, Prompt(variant, [], [])
        self.windows = [window_of(self.model, number) for number in range(len(self.budgets))]

    def positions(self, layer):
        return [[entry.position for entry in head] for head in self.entries[layer]]

    def _stock_pass(self):
        """By layer: its input, its keywords, its output and its other arguments."""
        found = []

        def note(layer, args, kwargs, output):
            found.append((args[0][0], kwargs, output[0].clone(), args[1:]))

        with ExitStack() as hooks:
            for layer in self.decoder.layers:
                hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
            self.model(**batch(self.conversation), use_cache=False)
        return found

    def feed(self, prompt, answer=False, chunks=None):
        """Logits by position in `prompt`. `chunks` are the sizes of the calls that it is fed in."""
        self.conversation += prompt
        self.stock = self._stock_pass()
        hidden, images = self.stock[0][0][self.seen :], set(prompt.image_positions)
        kinds = ["answer" if answer else "image" if i in images else "text" for i in range(len(prompt))]
        logits, start = {}, 0
        for size in chunks or [len(prompt)]:
            for position, row in self._call(
                hidden[start : start + size], kinds[start : start + size]
            ).items():
                logits[start + position] = row
            start += size
        return logits

    def _call(self, hidden, kinds):
        present, self.votes = list(range(len(kinds))), (0, {})
        for number, layer in enumerate(self.decoder.layers):
            if number == self.cut:
                present = [i for i in present if self.seen + i not in self.dropped]
                hidden = hidden[present]
            if not present:
                break
            if number:
                added = self.stock[number][0] - self.stock[number - 1][2]
                hidden = hidden + added[[self.seen + i for i in present]]
            hidden = self._layer(number, layer, hidden, present, kinds)
        self.seen += len(kinds)
        norm = getattr(self.decoder, "norm", None) or self.decoder.final_layernorm
        logits = self.model.lm_head(norm(hidden))
        return dict(zip(present, logits / getattr(self.decoder.config, "logits_scaling", 1), strict=True))

    def _layer(self, number, layer, hidden, present, kinds):
        positions, (_, keywords, _, arguments) = [self.seen + i for i in present], self.stock[number]

        def own(x):
            return None if x is None else x[:, positions]

        cos, sin = map(own, keywords["position_embeddings"])
        if self.options.get("positions") == "compact":
            cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
        keywords = {**keywords, "position_embeddings": (cos, sin), "attention_mask": None}
        if keywords.get("position_ids") is not None:
            keywords["position_ids"] = keywords["position_ids"][..., positions]
        if hasattr(layer, "linear_attn"):
            mixing = patch.object(
                layer.linear_attn, "forward", partial(self._recur, number, layer.linear_attn)
            )
        else:
            attend = partial(self._attend, number, present, kinds)
            mixing = patch.object(
                sys.modules[type(layer.self_attn).__module__], "eager_attention_forward", attend
            )
        with mixing:
            return layer(hidden[None], *map(own, arguments), **keywords)[0]

    def _recur(self, number, module, hidden_states, **_):
        self.recurred[number].append(hidden_states)
        return type(module).forward(module, torch.cat(self.recurred[number], dim=1))[
            :, -hidden_states.shape[1] :
        ]

    def _rotate(self, number, vectors, positions):
        half = vectors.shape[1] // 2
        cos, sin = (x[0, positions, :half] for x in self.stock[number][1]["position_embeddings"])
        turned = torch.complex(vectors[:, :half], vectors[:, half:]) * torch.complex(cos, sin)
        return torch.cat([turned.real, turned.imag], dim=1)

    def _attend(self, number, present, kinds, attention, queries, keys, values, *_, scaling, **__):
        queries, keys, values = (x[0].transpose(0, 1) for x in (queries, keys, values))
        new, positions = len(present), [self.seen + i for i in present]
        gone = self.dropped if self.cut is not None and number >= self.cut else ()
        compact = self.options.get("positions") == "compact"
        kind = getattr(attention, "layer_type", None)
        if shares := getattr(attention, "is_kv_shared_layer", False):
            heads = [[x for x in entries if x.position not in gone] for entries in self.shared[kind]]
        else:
            heads = self.entries[number] = self.entries[number] or [[] for _ in range(keys.shape[1])]
            for head, entries in enumerate(heads):
                entries += [
                    Entry(p, p - sum(d < p for d in gone), kinds[i], k, v)
                    for p, i, k, v in zip(positions, present, keys[:, head], values[:, head], strict=True)
                ]
            self.shared[kind] = [[replace(x) for x in entries] for entries in heads]
        group, output, by_head = queries.shape[1] // len(heads), torch.zeros_like(queries), []
        for head, entries in enumerate(heads):
            all_keys, all_values = (
                torch.stack([e.key for e in entries]),
                torch.stack([e.value for e in entries]),
            )
            weights = torch.zeros(new, len(entries))
            query_heads = slice(head * group, (head + 1) * group)
            rotated = queries[:, query_heads]
            if compact:
                places = list(range(len(entries)))
                all_keys = self._rotate(number, all_keys, places)
                rotated = torch.stack(
                    [self._rotate(number, x, places[-new:]) for x in rotated.unbind(1)], dim=1
                )
            allowed = self.stock[number][1]["attention_mask"][0, 0, positions] == 0
            for i, seen in enumerate(allowed[:, [entry.position for entry in entries]]):
                unread = self._unread(entries, rotated[i], kinds)
                seen = seen & torch.tensor([x.block not in unread for x in entries]) if unread else seen
                rows = (rotated[i] @ all_keys[seen].T * scaling).softmax(dim=1)
                output[i, query_heads] = rows @ all_values[seen]
                weights[i, seen] = rows.mean(dim=0)
            by_head.append(weights)
        if not shares:
            if self.method == "focus" and kinds[0] != "answer":
                self._vote(number, by_head)
            for entries, weights in zip(heads, by_head, strict=True):
                self._evict(number, entries, weights, kinds)
        return output[None], None

    def _unread(self, entries, queries, kinds):
        return set()

    def _evict(self, number, entries, weights, kinds):
        is_answer, window, budget = kinds[0] == "answer", self.windows[number], self.budgets[number]
        ranks, room = [(0,)] * len(entries), len(entries)
        if not (is_answer and self.options.get("decode") == "grow"):
            ranks, room = getattr(self, f"_{self.method}")(entries, weights, budget, is_answer), budget
        live = [window is None or entry.position > self.seen + len(kinds) - window for entry in entries]
        ranks = [(True, *rank) if is_live else (False,) for is_live, rank in zip(live, ranks, strict=True)]
        kept = sorted(
            best(entries, ranks, min(room, (window or room + 1) - 1)), key=lambda entry: entry.position
        )
        if self.method == "lookm" and len(kinds) > 1:
            self._merge([entry for entry, is_live in zip(entries, live, strict=True) if is_live], kept)
        entries[:] = kept

    def _window(self, entries, weights, budget, is_answer):
        sinks = self.options.get("sinks", 4)
        return [(1,) if entry.place < sinks else (0, entry.place) for entry in entries]

    def _accumulate(self, entries, weights, budget):
        """Returns how many entries are older than the recent ones."""
        for entry, received in zip(entries, weights.sum(dim=0).tolist(), strict=True):
            entry.score += received
        return older_than(entries, self.options.get("recent", budget // 2))

    def _h2o(self, entries, weights, budget, is_answer):
        older = self._accumulate(entries, weights, budget)
        scores = [entry.score for entry in entries[:older]]
        scores = pool(scores, self.options.get("pooling", "none"), self.options.get("kernel", 5))
        return [(0, score) for score in scores] + [(1,)] * (len(entries) - older)

    def _lookm(self, entries, weights, budget, is_answer):
        older = self._accumulate(entries, weights, budget)
        return [(e.kind == "text", e.score) for e in entries[:older]] + [(2,)] * (len(entries) - older)

    def _snapkv(self, entries, weights, budget, is_answer):
        window = min(self.options.get("window", 32), budget // 2)
        boundary = older_than(entries, window)
        if not is_answer:
            received = weights[-window:].sum(dim=0).tolist()
            smoothed = pool(
                received[:boundary], self.options.get("pooling", "avg"), self.options.get("kernel", 5)
            )
            for entry, score in zip(entries, smoothed + received[boundary:], strict=True):
                entry.score, entry.judged = score, True
        return self._with_room_for_the_answer(entries, boundary, budget)

    def _mixkv(self, entries, weights, budget, is_answer):
        self._snapkv(entries, weights, budget, is_answer)
        older = entries[: older_than(entries, min(32, budget // 2))]
        if older and not is_answer:
            attention = torch.tensor([entry.score for entry in older])

            def fit(x):
                x = (x - x.min()) / (x.max() - x.min() + 1e-12)
                return x * attention.mean() / (x.mean() + 1e-12)

            keys = torch.stack([entry.key / entry.key.norm() for entry in entries])
            cosines = keys @ keys.T
            redundancy = cosines[~torch.eye(len(keys), dtype=torch.bool)].mean()
            lengths = torch.stack([entry.value.norm() for entry in older])
            are_normalised = self.conversation.variant.startswith("gemma4")
            importance = attention + (0 if are_normalised else fit(lengths))
            mixed = redundancy * fit(-cosines.mean(dim=1)[: len(older)]) + (1 - redundancy) * importance
            for entry, score in zip(older, mixed.tolist(), strict=True):
                entry.score = score
        return self._with_room_for_the_answer(entries, len(older), budget)

    def _vote(self, number, by_head):
        given, heads = self.entries[number][0][-1].place + 1, []
        earlier_given, earlier = self.votes
        votes = Counter({place: 0.8 * vote for place, vote in earlier.items() if earlier_given == given})
        says = self.options.get("head_weights", {}).get(number, [1] * len(by_head))
        for entries, weights, say in zip(self.entries[number], by_head, says, strict=True):
            for entry, score in zip(entries, (weights[-32:].sum(0) + 32 * weights[-1]).tolist(), strict=True):
                entry.score, entry.judged = score, True
            near = pool([entry.score * (entry.kind == "image") for entry in entries], "avg", 3)
            images = [
                (x, 0.55 * x.score + 0.45 * n)
                for x, n in zip(entries, near, strict=True)
                if x.kind == "image"
            ]
            votes.update({entry.place: say * own for entry, own in images})
            heads.append(images)
        for images in heads:
            scale = sum(own for _, own in images) / (sum(votes[entry.place] for entry, _ in images) or 1)
            for entry, own in images:
                entry.score = 0.1 * own + 0.9 * scale * votes[entry.place]
        self.votes = given, votes

    def _focus(self, entries, weights, budget, is_answer):
        return self._with_room_for_the_answer(entries, older_than(entries, min(4, budget // 2)), budget)

    def _with_room_for_the_answer(self, entries, boundary, budget):
        ranks = []
        for i, entry in enumerate(entries):
            fresh_answer = not entry.judged and i >= older_than(entries, budget // 2)
            ranks.append((2, 0) if i >= boundary or fresh_answer else (entry.judged, entry.score))
        return ranks

    def _merge(self, entries, kept):
        mode = self.options.get("merge", "pivotal")
        survivors = {entry.position for entry in kept}
        matches, kept_keys = [[] for _ in kept], torch.stack([entry.key for entry in kept])
        for entry in entries:
            if entry.position not in survivors and entry.kind == "image" and mode != "none":
                cosines = torch.cosine_similarity(entry.key[None], kept_keys).tolist()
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
