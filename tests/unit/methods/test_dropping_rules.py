"""Which blocks pixelprune and ink drop."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from support.dropping_oracle import patchwork, repeats
from support.scenes import photograph
from torch.nn.functional import max_pool2d

from vlmprune import Ink, PixelPrune, VLMPruneError

SIZE, LEAST = 32, 1e-6
sides, seeds = st.integers(1, 7), st.integers(0, 2**16)


def planes(*images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)[:, None].float()


@given(sides, sides, seeds, st.sampled_from([0, 0.01, 0.03]), st.sampled_from([0, 2, 5]))
def test_pixelprune_is_the_published_loop(rows, columns, seed, tolerance, noise):
    images = [patchwork(rows, columns, seed + i, size=2).astype(int) // (1 + i) for i in range(2)]
    images = [x + np.random.default_rng(seed).integers(noise + 1, size=x.shape) for x in images]
    pixels = planes(*images)
    dropped = PixelPrune(tolerance=tolerance).dropped(pixels, 2)[:, 0]
    assert dropped.tolist() == [repeats(x, 2, np.float32(tolerance) * np.ptp(x)).tolist() for x in images]
    assert torch.equal(pixels, planes(*images))


def test_errors_within_the_tolerance_do_not_add_up():
    ramp = torch.arange(11.0).view(1, 1, 1, 1, -1)
    assert (~PixelPrune(tolerance=0.25).dropped(ramp, 1)).flatten().nonzero()[:, 0].tolist() == [0, 3, 6, 9]


@given(sides, sides, seeds, st.integers(0, 100))
def test_repeats_spares_its_share_evenly(rows, columns, seed, percent):
    pixels = planes(patchwork(rows, columns, seed, size=2))
    could, dropped = (PixelPrune(repeats=x).dropped(pixels, 2) for x in (0, percent / 100))
    spared = (~dropped[could]).nonzero()[:, 0]
    assert not dropped[~could].any() and len(spared) == -(-int(could.sum()) * percent // 100)
    assert len(spared.diff().unique()) <= 2


@pytest.mark.parametrize("settings", [{"tolerance": 1.0}, {"tolerance": -0.1}, {"repeats": 2}])
def test_bad_options(settings):
    with pytest.raises(VLMPruneError, match=next(iter(settings))):
        PixelPrune(**settings)


def written(seed, shade=0):
    """[height, width] from 0 to 1: a few words on white."""
    page, random = Image.new("L", (12 * SIZE, 14 * SIZE), 255), np.random.default_rng(seed)
    for number, place in enumerate(random.integers(9 * SIZE, size=(4, 2)).tolist()):
        font = ImageFont.load_default(int(random.integers(12, 28)))
        ImageDraw.Draw(page).text(place, "Total 7.40", shade if number else 0, font)
    return torch.from_numpy(np.array(page)) / 255


def ink(grey, blank=LEAST):
    return Ink(blank=blank).dropped(grey.expand(1, 1, 3, -1, -1), SIZE)[0, 0]


def touched(page):
    return max_pool2d(1 - page[None], SIZE)[0] > 0


def grown(blocks):
    return max_pool2d(blocks[None].float(), 3, 1, 1)[0] > 0


@given(seeds, st.sampled_from([0, 0.01, 0.03]), st.sampled_from([0, 150]), st.booleans())
def test_ink_keeps_all_print_and_little_else_of_noisy_paper(seed, grain, shade, is_dark):
    page, generator = written(seed, shade), torch.Generator().manual_seed(seed)
    scan = 0.8 * page + torch.linspace(0.05, 0.15, page.shape[1])
    scan += grain * torch.randn(page.shape, generator=generator)
    scan[torch.rand(page.shape, generator=generator) < 1e-4] = 0
    dropped = ink(3 - 4 * scan if is_dark else scan)
    assert not dropped[touched(page)].any()
    assert dropped[~grown(grown(touched(page)))].float().nanmean().nan_to_num(1) > 0.85


@given(seeds, st.sampled_from([0.1, 0.35, 0.7, 1.0]))
def test_blank_is_the_share_of_blank_blocks_that_stays_margins_included(seed, blank):
    marks = torch.rand(9, 11, generator=torch.Generator().manual_seed(seed)) < 0.05
    square = torch.zeros(SIZE, SIZE)
    square[12:20, 12:20] = 1
    dropped = ink(torch.kron(marks.float(), square), blank)
    assert not dropped[grown(marks)].any()
    wanted = int(marks.sum()) + math.ceil(round(blank * int((~marks).sum()), 6))
    assert (~dropped).sum() == max(wanted, grown(marks).sum())


def test_an_edge_between_two_blocks_is_a_mark():
    screen = torch.full((3 * SIZE, 8 * SIZE), 0.7)
    screen[:, 4 * SIZE :] = 0.3
    assert ink(screen).tolist() == [[True, True, False, False, False, True, True, True]] * 3


def test_a_photograph_loses_only_its_plain_border():
    framed = torch.zeros(3, 16 * SIZE, 16 * SIZE)
    framed[:, : 12 * SIZE] = photograph(12 * SIZE, 16 * SIZE, 0)
    assert ink(framed).any(dim=1).nonzero()[:, 0].tolist() == [13, 14, 15]


@pytest.mark.parametrize("shape", [(SIZE, SIZE), (SIZE, 5 * SIZE), (4 * SIZE, 3 * SIZE)])
def test_a_plain_image_keeps_one_block(shape):
    plain = torch.full(shape, 0.3)
    assert (~ink(plain)).sum() == (~PixelPrune().dropped(plain.expand(1, 1, 3, -1, -1), SIZE)).sum() == 1
