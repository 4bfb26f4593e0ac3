"""Rounding and packing, with no model."""

import pytest
import torch
from support.packing_oracle import highest_logits, rounded_block

from vlmprune import KIVI
from vlmprune.methods.cache.bits import pack_bits, unpack_bits

each_width = pytest.mark.parametrize("bits", [2, 3, 4, 8])


def block(width, seed=0):
    """Keys have an outlying channel, and values an outlying token."""
    keys, values = torch.randn(2, 32, width, generator=torch.Generator().manual_seed(seed))
    keys[:, 1] += 100
    values[5] *= 50
    return keys, values


@each_width
def test_every_code_comes_back_from_its_bits(bits):
    codes = torch.randint(2**bits, (3, 32, 70), generator=torch.Generator().manual_seed(0)).byte()
    packed = pack_bits(codes, bits)
    assert packed.nbytes * 8 == codes.numel() * bits and torch.equal(unpack_bits(packed, bits), codes)


@each_width
@pytest.mark.parametrize("width", [8, 64, 80])
def test_rounding_equals_the_oracle(bits, width):
    method, (keys, values) = KIVI(bits=bits), block(width)
    found = method.unpack(method.pack(keys[None, None, None], values[None, None, None]), keys)
    for own, (expected, _) in zip(found, rounded_block(keys, values, bits), strict=True):
        torch.testing.assert_close(own[0, 0], expected)


@pytest.mark.parametrize("number", [0.0, 3.0, 1e6])
def test_equal_or_huge_numbers_stay_finite(number):
    same = torch.full((1, 1, 1, 32, 32), number)
    assert all((x == min(number, 65504)).all() for x in KIVI().unpack(KIVI().pack(same, same), same))


@each_width
def test_highest_logits_equal_the_oracles_and_ignore_padding(bits):
    method, seeded = KIVI(bits=bits), torch.Generator().manual_seed(bits)
    keys, queries = torch.randn(1, 1, 4, 32, 16, generator=seeded), torch.randn(1, 1, 3, 16, generator=seeded)
    keys[:, :, 3, :, :4] *= 100
    blocks = method.pack(keys, keys)
    expected = highest_logits(method.unpack(blocks, keys)[0][0, 0].split(32)[:3], queries[0, 0])
    found = method.highest_logits(blocks, queries, torch.tensor([[True, True, True, False]]))
    torch.testing.assert_close(found[0, 0, :, :3], torch.stack(expected).T)


def test_a_shared_budget_becomes_bits():
    assert [KIVI().size_for(x) for x in (0.05, 0.25, "30%", 0.5, 1.0, 3)] == [2, 3, 4, 8, 8, 3]
