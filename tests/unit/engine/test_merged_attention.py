"""On an accelerator, merged tokens attend in one call, and as if each key were there once for each patch."""

import pytest
import torch
from support.pretend import GPU, Pretend, put
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from vlmprune.engine.vision import saliency
from vlmprune.engine.vision.attention import Backend, MergedAttention
from vlmprune.engine.vision.patches import Packing

RAGGED, EQUAL, HEADS = [9, 2, 20], [12, 12], 2


class Case:
    """Tiles of these lengths, whose tokens stand for up to 600 patches."""

    def __init__(self, lengths, dim, dtype):
        generator, self.scale = torch.Generator().manual_seed(0), dim**-0.5
        self.lengths, self.calls = lengths, []
        self.sizes = [torch.randint(1, 600, (n,), generator=generator) for n in lengths]
        self.states = [torch.randn(sum(lengths), HEADS, dim, generator=generator).to(dtype) for _ in "qkv"]

    def sdpa(self, query, key, value, mask):
        self.calls.append((query.shape[3], key.shape[3], value.shape[3], mask is not None))
        return scaled_dot_product_attention(query, key, value, mask, scale=self.scale).transpose(1, 2), None

    def on_device(self):
        """The attention, and the states as a layer hands them over."""
        rows, sizes = 1 if self.lengths == RAGGED else len(self.lengths), pad_sequence(self.sizes, True)
        states = [x.to(GPU, copy=True).unflatten(0, (rows, -1)).transpose(1, 2) for x in self.states]
        return MergedAttention(Packing(self.lengths, GPU), put(sizes.float())), states

    def output(self, is_fused=True):
        with Pretend():
            attention, states = self.on_device()
            output, _ = attention.attend(Backend(None, self.sdpa, is_fused), *states, self.scale)
        return output.flatten(0, 1).double()

    def by_definition(self):
        """By tile, in float64: its output, and the weight that each query gives each token."""
        for sizes, *states in zip(self.sizes, *(x.split(self.lengths) for x in self.states), strict=True):
            query, key, value = (x.double().transpose(0, 1) for x in states)
            owners = torch.arange(len(sizes)).repeat_interleave(sizes)
            weights = (query @ key[:, owners].mT * self.scale).softmax(dim=2)
            by_token = weights.new_zeros(HEADS, len(sizes), len(sizes)).index_add(2, owners, weights)
            yield (weights @ value[:, owners]).transpose(0, 1), by_token.mean(dim=0)

    def expected(self):
        return torch.cat([output for output, _ in self.by_definition()])


@pytest.mark.parametrize("lengths", [RAGGED, EQUAL])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dim", "widened"), [(64, 72), (72, 80), (7, 16)])
def test_in_16_bits_there_is_no_mask_and_less_error_than_with_one(lengths, dtype, dim, widened):
    case = Case(lengths, dim, dtype)
    output, expected = case.output(), case.expected()
    assert case.calls == [(widened, widened, widened, False)]
    torch.testing.assert_close(output, expected, atol=torch.finfo(dtype).eps, rtol=torch.finfo(dtype).eps)
    assert (output - expected).abs().mean() < (case.output(is_fused=False) - expected).abs().mean()


@pytest.mark.parametrize("lengths", [RAGGED, EQUAL])
@pytest.mark.parametrize(
    ("dim", "dtype", "is_fused"),
    [(64, torch.float32, True), (128, torch.float16, True), (64, torch.float16, False)],
)
def test_where_flash_cannot_run_the_bias_is_a_mask(lengths, dim, dtype, is_fused):
    case, tolerance = Case(lengths, dim, dtype), 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(case.output(is_fused), case.expected(), atol=tolerance, rtol=tolerance)
    assert case.calls == [(dim, dim, dim, True)]


def test_padding_weighs_nothing_beside_keys_whose_logits_are_all_very_low():
    case = Case(RAGGED, 64, torch.float16)
    case.states[0][..., 0], case.states[1][..., 0] = 256, -256
    torch.testing.assert_close(case.output(), case.expected(), atol=0.02, rtol=0)


def test_gradients_pass_through_padding_and_widening():
    case = Case(RAGGED, 64, torch.float16)
    with torch.enable_grad():
        states = [x.requires_grad_() for x in case.states]
        found, expected = (
            torch.autograd.grad(x.square().sum(), states) for x in (case.output(), case.expected())
        )
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("lengths", [RAGGED, EQUAL])
@pytest.mark.parametrize("has_class_token", [False, True])
def test_the_attention_that_tokens_receive(lengths, has_class_token, monkeypatch):
    monkeypatch.setattr(saliency, "BLOCK_LOGITS", 1)  # so that the longest tile takes two blocks
    case = Case(lengths, 16, torch.float32)
    with Pretend():
        attention, (query, key, _) = case.on_device()
        mass = attention.mass(query, key, case.scale, has_class_token)
    expected = [x[0] if has_class_token else x.sum(dim=0) for _, x in case.by_definition()]
    torch.testing.assert_close(mass, pad_sequence(expected, True).float())
