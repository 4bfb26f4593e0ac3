"""Copies, pooling and dtypes that suit each device."""

from types import SimpleNamespace

import pytest
import torch
from support.paths import ROOT
from support.processors import tiny_processor
from support.tiny import tiny_model
from torch.nn.functional import adaptive_avg_pool2d

from vlmprune.devices import average_pool, upload
from vlmprune.io.loading import Checkpoint


@pytest.mark.parametrize("source", ["cpu", "cuda", "mps"])
@pytest.mark.parametrize("target", ["cpu", "cuda", "cuda:1", "mps", "xpu"])
def test_only_a_copy_from_the_host_to_cuda_is_non_blocking(source, target):
    tensor = SimpleNamespace(is_cpu=source == "cpu", to=dict)
    expected = (source, target) in [("cpu", "cuda"), ("cpu", "cuda:1")]
    assert upload(tensor, torch.device(target))["non_blocking"] is expected


def test_the_dtype_changes_only_on_request():
    tensor, meta = torch.arange(3), torch.device("meta")
    assert upload(tensor, tensor.device) is tensor
    assert (upload(tensor, meta).device, upload(tensor, meta).dtype) == (meta, torch.int64)
    assert upload(tensor, meta, torch.int32).dtype == torch.int32


def test_no_other_code_passes_non_blocking():
    package = ROOT / "vlmprune"
    assert [x for x in package.rglob("*.py") if "non_blocking" in x.read_text()] == [package / "devices.py"]


@pytest.mark.parametrize("shape", [(512, 512), (336, 336), (1, 1), (768, 385), (7, 1000), (768, 384)])
@pytest.mark.parametrize("size", [(384, 384), (3, 5)])
def test_pooling_gives_torchs_values_without_the_sizes_that_mps_refuses(shape, size, monkeypatch):
    def as_on_mps(planes, size):
        assert planes.shape[-2] % size[0] == planes.shape[-1] % size[1] == 0
        return adaptive_avg_pool2d(planes, size)

    monkeypatch.setattr("vlmprune.devices.adaptive_avg_pool2d", as_on_mps)
    planes = torch.randn(2, 3, *shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(average_pool(planes, *size), adaptive_avg_pool2d(planes, size))


def test_no_other_code_pools_adaptively():
    package = ROOT / "vlmprune"
    assert [x for x in package.rglob("*.py") if "adaptive_avg" in x.read_text()] == [package / "devices.py"]


@pytest.mark.parametrize(
    ("variant", "saved", "device", "has_bfloat16", "expected"),
    [
        ("llava", "float16", "cpu", True, "float32"),
        ("llava", "bfloat16", "cpu", True, "float32"),
        ("llava", "float16", "cuda", True, "float16"),
        ("llava", "bfloat16", "cuda", True, "bfloat16"),
        ("llava", "bfloat16", "cuda", False, "float16"),
        ("llava", "float32", "cuda", True, "bfloat16"),
        ("llava", "float16", "mps", True, "float16"),
        ("llava", "bfloat16", "mps", True, "bfloat16"),
        ("llava", "bfloat16", "mps", False, "float16"),
        ("gemma3", "bfloat16", "cuda", False, "float32"),
    ],
)
def test_auto_is_the_checkpoints_dtype_where_that_is_fast(
    variant, saved, device, has_bfloat16, expected, tmp_path, monkeypatch
):
    tiny_model(variant).to(getattr(torch, saved)).save_pretrained(tmp_path)
    tiny_processor(variant).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: has_bfloat16)
    checkpoint = Checkpoint.open(str(tmp_path))
    assert checkpoint.dtype_for("auto", torch.device(device)) == getattr(torch, expected)
    assert checkpoint.dtype_for("float32", torch.device(device)) == torch.float32
