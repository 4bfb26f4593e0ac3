"""The greedy loops of `host` in plain torch. All groups take each step together, and nothing is read back."""

import torch
from torch import Tensor

from vlmprune.methods.tokens.loops.problems import FIRST, SPENT, Choices, Problems


def spread_start(problems: Problems) -> tuple[Tensor, Tensor]:
    """Each group's first token and its gain. The matrix is left so that it bars padding and repeats."""
    likeness, padding = problems.matrix, problems.padding()
    likeness.masked_fill_(padding[:, None], -torch.inf).diagonal(dim1=1, dim2=2).fill_(-torch.inf)
    nearest, first = likeness.amax(dim=2).masked_fill_(padding, torch.inf).min(dim=1)
    likeness.masked_fill_(padding[:, None], torch.inf).diagonal(dim1=1, dim2=2).fill_(torch.inf)
    return first, FIRST - nearest


def spread(problems: Problems) -> Choices:
    likeness, groups = problems.matrix, _numbers(problems)
    best, gain = spread_start(problems)
    nearest, picks, losses = likeness[groups, best], [best], [-gain]
    for _ in range(1, problems.steps):
        loss, best = nearest.min(dim=1)
        nearest = torch.maximum(nearest, likeness[groups, best])
        picks.append(best)
        losses.append(loss)
    return torch.stack(picks, dim=1), -torch.stack(losses, dim=1)


def cover(problems: Problems) -> Choices:
    # This holds what each token would add to the cover of each row.
    adds, barred = problems.matrix.clamp_(min=0), problems.barred()
    groups, picks, gains = _numbers(problems), [], []
    worth = torch.ones_like(barred) if problems.worth is None else problems.worth
    for _ in range(problems.steps):
        gain, best = (adds.sum(dim=1) * worth - barred).max(dim=1)
        adds.sub_(adds[groups, :, best][:, :, None]).clamp_(min=0)
        barred.scatter_(1, best[:, None], torch.inf)
        picks.append(best)
        gains.append(gain)
    return torch.stack(picks, dim=1), torch.stack(gains, dim=1)


def volume(problems: Problems) -> Choices:
    kernel, groups, picks, gains = problems.matrix, _numbers(problems), [], []
    variances = kernel.diagonal(dim1=1, dim2=2).clone()
    factors = kernel.new_empty(len(kernel), problems.steps, kernel.shape[2])
    for step in range(problems.steps):
        variance, best = variances.max(dim=1)
        row, earlier = kernel[groups, best], factors[:, :step]
        if step:
            row[:, None].baddbmm_(earlier[groups, :, best][:, None], earlier, alpha=-1)
        row /= torch.threshold(variance, SPENT, torch.inf).sqrt_()[:, None]  # a spent group gets zeros
        factors[:, step] = row
        variances.addcmul_(row, row, value=-1).scatter_(1, best[:, None], -torch.inf)
        picks.append(best)
        gains.append(variance)
    return torch.stack(picks, dim=1), torch.threshold(torch.stack(gains, dim=1), SPENT, -torch.inf)


def _numbers(problems: Problems) -> Tensor:
    return torch.arange(len(problems.sizes), device=problems.matrix.device)
