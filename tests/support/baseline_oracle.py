"""SparseVLM, VisionZip, DART, VisPruner and VidCom2 from their definitions, one token at a time.

It shares no code with the package. Tokens are numbered from 0, and each function is for one tile or prompt.
"""

import math

import torch


def cos(a, b):
    return float(torch.cosine_similarity(a.double(), b.double(), dim=0))


def falling(items, score):
    return sorted(items, key=lambda i: -float(score(i)))


def visionzip(tokens, attention, keys, dominant, contextual):
    """The dominant tokens, the others, and the members of each target."""
    kept = sorted(falling(tokens, lambda i: attention[i])[:dominant])
    others = [i for i in tokens if i not in kept]
    members = {i: [] for i in others[:: max(1, len(others) // max(1, contextual))][:contextual]}
    for i in others:
        if members and i not in members:
            members[max(members, key=lambda target: cos(keys[i], keys[target]))].append(i)
    return kept, others, members


def zipped(vectors, target, members):
    return vectors[target] + (vectors[members].mean(dim=0) if members else 0)


def vispruner(tokens, attention, features, count, important=0.5):
    ranked, top = falling(tokens, lambda i: attention[i]), math.floor(count * important)
    rest = ranked[top:]
    while len(rest) > count - top:
        first, second = rest[::2], rest[1::2]
        nearest = {i: max((cos(features[i], features[j]) for j in second), default=-2) for i in first}
        rest = falling(first, nearest.get)[min(8, len(rest) - (count - top)) :] + second
    return ranked[:top] + rest


def dart(image, question, keys, normed, count):
    def heaviest(tokens):
        return falling(tokens, lambda i: keys[i].abs().sum())[:4]

    kept = heaviest(image)[:count]
    pivots, wanted = kept + heaviest(question), count - len(kept)
    for turn, pivot in enumerate(pivots):
        unlike = falling([i for i in image if i not in kept], lambda i: -cos(normed[i], normed[pivot]))  # noqa: B023
        kept = kept + unlike[: len(range(turn, wanted, len(pivots)))]
    return sorted(kept)


def vidcom2(frames, vectors, keep):
    """Each frame's tokens, the most unusual first, and how many of them it is due."""
    every = [i for frame in frames for i in frame]
    channels = vectors[every].double().var(dim=0).argsort()[: vectors.shape[1] // 2]
    x = torch.nn.functional.normalize(vectors[:, channels].double(), dim=1)

    def near(i, others):
        square = float((x[i] - x[others].mean(dim=0)).square().sum())
        return sum(math.exp(-square / (2 * alpha)) for alpha in (1 / 8, 1 / 4, 1 / 2, 1, 2))

    p = torch.tensor([-sum(near(i, every) for i in frame) / len(frame) / 0.01 for frame in frames]).softmax(0)
    orders = [sorted(frame, key=lambda i: near(i, every) + near(i, frame)) for frame in frames]
    return orders, [len(f) * min(1, keep * (1 + float(p[n]) - 1 / len(frames))) for n, f in enumerate(frames)]


def raters(embeds, image, question):
    drawn = (embeds[image].double() @ embeds[question].double().T).softmax(dim=1).mean(dim=0)
    return [t for t, share in zip(question, drawn, strict=True) if share > 1 / len(question)] or question


def rope_logits(cos, sin, head_dim):
    """[tokens, tokens], for a query and a key of ones."""
    return cos[0] @ cos[0].T + sin[0] @ sin[0].T + (head_dim - cos.shape[2])


def sparsevlm(left, weights, hidden, count, recycles):
    """The best tokens, and the members of each centre. `weights` is [heads, tokens], from the raters."""
    if not recycles:
        heads = falling(range(len(weights)), lambda h: weights[h, left].sum())[
            : round(len(weights) * 14 / 32)
        ]
        return falling(left, lambda i: weights[heads, i].mean())[:count], {}

    def pool_of(top):
        return math.floor(0.3 * (len(left) - top) + 1e-9) + 1

    top = max(n for n in range(-len(left), count) if n + pool_of(n) // 10 + 1 == count)
    top = max(top, count - count // 2)
    ranked = falling(left, lambda i: weights[:, i].mean())
    return ranked[:top], peaks(ranked[top : top + pool_of(top)], hidden.detach().double(), count - top)


def peaks(pool, hidden, count):
    def distance(i, j):
        return float((hidden[i] - hidden[j]).norm()) / math.sqrt(hidden.shape[1])

    def density(i):
        return math.exp(-sum(d**2 for d in sorted(distance(i, j) for j in pool)[:count]) / max(1, count))

    order, farthest = falling(pool, density), max(distance(i, j) for i in pool for j in pool)
    gap = {i: min((distance(i, j) for j in order[:n]), default=farthest) for n, i in enumerate(order)}
    members = {i: [] for i in falling(pool, lambda i: density(i) * gap[i])[:count]}
    for i in pool if members else ():
        members[i if i in members else min(members, key=lambda centre: distance(i, centre))].append(i)
    return members


def replacing(made):
    """A rewrite of hidden states. `made` has a function of them for each position that changes."""
    return lambda hidden: torch.stack([made[i](hidden) if i in made else x for i, x in enumerate(hidden)])


def follow_sparsevlm(oracle, conversation, image, question, cuts, recycles=True):
    """Make the masking oracle do each of the `cuts`: the layer read, the layer cut before, and the count."""
    left = image
    for reads, layer, count in cuts:
        weights = oracle.attention(conversation, reads).detach()
        if not recycles:
            weights = weights / rope_logits(*oracle.angles[reads], oracle.keys[reads].shape[2])
        given = weights[:, raters(oracle.embeds.detach(), image, question)].mean(dim=1)
        best, groups = sparsevlm(left, given, oracle.hidden[layer], count, recycles)
        earlier = oracle.rewrites.get(layer, torch.clone)
        own = replacing({i: lambda hidden, x=x: hidden[x].mean(dim=0) for i, x in groups.items()})
        oracle.rewrites[layer] = lambda hidden, own=own, earlier=earlier: own(earlier(hidden))
        oracle.drop(set(left) - {*best, *groups}, layer)
        left = sorted([*best, *groups])
    return left
