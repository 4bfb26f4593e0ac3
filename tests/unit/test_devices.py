"""A copy is non-blocking only from the host to CUDA."""

from types import SimpleNamespace

import pytest
import torch
from support.paths import ROOT

from vlmprune.devices import upload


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
