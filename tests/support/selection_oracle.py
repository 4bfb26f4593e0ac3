"""The greedy token methods from their definitions, in float64, with every gain worked out at every step.

Each returns the gain of every token, given those chosen so far.
"""

import math

import torch


def cos(a, b):
    return torch.cosine_similarity(a[:, None], b[None], dim=2)


def greedy(gains, count, favoured):
    """Of gains that differ only by rounding, as those of equal newline tokens do, a `favoured` one wins."""
    chosen = []
    for _ in range(count):
        values = gains(chosen).clone()
        values[chosen] = -torch.inf
        best = (values >= values.max() - 1e-5 * values.max().abs()).nonzero()[:, 0].tolist()
        chosen.append(next((i for i in best if i in favoured), best[0]))
    return sorted(chosen)


def _cover(stands_in, weights, worth):
    def gains(chosen):
        covered = torch.cat([torch.zeros_like(stands_in[:, :1]), stands_in[:, chosen]], dim=1).amax(dim=1)
        return worth * (weights[:, None] * (stands_in - covered[:, None]).clamp(min=0)).sum(dim=0)

    return gains


def _determinants(kernel):
    def gains(chosen):
        return torch.stack([kernel[[*chosen, j]][:, [*chosen, j]] for j in range(len(kernel))]).det()

    return gains


def divprune(v, **_):
    distance = 1 - cos(v, v)
    return lambda chosen: (distance[:, chosen] if chosen else distance + 9 * torch.eye(len(v))).amin(dim=1)


def scope(v, g, saliency="encoder", **_):
    return _cover(cos(v, v), torch.ones(len(v)), g if saliency == "encoder" else 1)


def mmtok(v, u, z, text_temperature=0.02, **_):
    rows = torch.cat([(cos(z, v) / text_temperature).softmax(dim=1), (cos(u, u) / 0.2).softmax(dim=1)])
    return _cover(rows, torch.tensor([1 / len(z)] * len(z) + [0.5 / len(v)] * len(v)), 1)


def cdpruner(v, z, relevance="similar", **_):
    r = cos(v, z.mean(dim=0)[None]) * (1 if relevance == "similar" else -1)
    r = (r - r.min() + 1e-6) / (r.max() - r.min() + 1e-6)
    return _determinants(r * cos(v, v) * r.T)


def novel(v, **_):
    offsets = v - v.sort(dim=0).values[(len(v) - 1) // 2]
    return _determinants(offsets @ offsets.T + 0.1 * offsets.square().sum(dim=1).diag())


def in_groups(method, group, v, u, g, z):
    """The method at its defaults, with tokens of different groups taken to have nothing in common."""
    runs = torch.arange(len(v)).tensor_split(math.ceil(len(v) / group))
    same = torch.block_diag(*(torch.ones(len(run), len(run)) for run in runs)).bool()
    if method == "divprune":
        distance = (1 - cos(v, v)).where(same, torch.inf)
        opening = 9 + (distance + 9 * torch.eye(len(v))).amin(dim=1)  # while its group has no choice yet
        return lambda chosen: torch.cat([distance[:, chosen], opening[:, None]], dim=1).amin(dim=1)
    if method == "scope":
        return _cover(cos(v, v) * same, torch.ones(len(v)), g)
    if method == "mmtok":  # each group covers the words for itself
        words = torch.cat([(cos(z, v) / 0.02).softmax(dim=1) * same[run[0]] for run in runs])
        image = (cos(u, u) / 0.2).where(same, -torch.inf).softmax(dim=1)
        weights = [1 / len(z)] * len(words) + [0.5 / len(v)] * len(v)
        return _cover(torch.cat([words, image]), torch.tensor(weights), 1)
    if method == "cdpruner":
        r = cos(v, z.mean(dim=0)[None])
        r = (r - r.min() + 1e-6) / (r.max() - r.min() + 1e-6)
        return _determinants(r * cos(v, v) * r.T * same)
    assert method == "novel"
    offsets = v - v.sort(dim=0).values[(len(v) - 1) // 2]
    return _determinants(offsets @ offsets.T * same + 0.1 * offsets.square().sum(dim=1).diag())
