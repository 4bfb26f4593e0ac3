"""Rounding and packing, with no model."""

import math
import sys

import pytest
import torch
from support.packing_oracle import highest_logits, rounded_block
from support.pairwise import pairwise

from vlmprune import KIVI, VLMPruneWarning
from vlmprune.methods.cache import kivi, kivi_cpu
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


@pytest.mark.parametrize(
    ("bits", "width", "read", "dtype", "threads"),
    pairwise([2, 3, 4, 8], [8, 64], [1.0, 0.3], [torch.float32, torch.bfloat16], [1, 4]),
)
def test_the_fused_step_equals_a_softmax_over_the_oracles_blocks(
    bits, width, read, dtype, threads, monkeypatch
):
    monkeypatch.setattr(kivi_cpu, "PRODUCTS_TO_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    method, seeded = KIVI(bits=bits, read=read), torch.Generator().manual_seed(bits)
    blocks = method.pack(*torch.randn(2, 2, 3, 35, 32, width, generator=seeded).to(dtype))
    queries, *whole = (
        torch.randn(2, 3, 2 + 2 * 45, width, generator=seeded).to(dtype).split([2, 45, 45], dim=2)
    )
    visible = torch.ones(2, 35 * 32 + 45, dtype=torch.bool)
    visible[1, 10 * 32 : -5] = visible[0, 34 * 32 + 7 : 35 * 32] = (
        False  # padding, and a block that was cropped
    )
    found = method.attend_fused(blocks, queries, *whole, visible, 0.7)
    keys, values = (
        torch.cat([x, y.float()], dim=2)
        for x, y in zip(method.unpack(blocks, torch.ones(1)), whole, strict=True)
    )
    for row, count in enumerate([35, 10]):
        for head in range(3):
            own, seen = queries[row, head].float(), visible[row].clone()
            bounds = torch.stack(highest_logits(keys[row, head].split(32)[:count], own))
            ranked = (bounds - bounds.amax(dim=0)).amax(dim=1).argsort(descending=True)
            seen[: 35 * 32].view(35, 32)[ranked[math.ceil(round(read * count, 6)) :]] = False
            expected = (0.7 * own @ keys[row, head, seen].T).softmax(dim=1) @ values[row, head, seen]
            torch.testing.assert_close(found[row, head], expected.to(dtype))


def test_the_fused_step_takes_keys_and_values_of_two_dtypes_as_autocast_makes_them():
    method, (keys, values) = KIVI(), (x[None, None] for x in block(64))
    blocks, queries = method.pack(keys[None], values[None].bfloat16()), keys[:, :, :2] / 1000
    found = method.attend_fused(blocks, queries, keys[:, :, :0], values[:, :, :0].bfloat16(), None, 1.0)
    keys, values = method.unpack(blocks, keys)
    torch.testing.assert_close(found, (queries @ keys.mT).softmax(dim=3) @ values, atol=1e-4, rtol=1e-4)


def test_a_numba_that_cannot_start_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, kivi_cpu.__name__, None)
    with pytest.warns(VLMPruneWarning, match="Numba cannot start"):
        assert kivi._cpu_kernel.__wrapped__() is None


def test_a_shared_budget_becomes_bits():
    assert [KIVI().size_for(x) for x in (0.05, 0.25, "30%", 0.5, 1.0, 3)] == [2, 3, 4, 8, 8, 3]
