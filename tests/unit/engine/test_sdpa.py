"""Decoding steps avoid cuDNN. The CUDA kernels are replaced here, so only what they are given is tested."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from vlmprune.engine.attention import sdpa
from vlmprune.engine.attention.scores import attend_grouped


@pytest.mark.parametrize("kind", [None, "boolean", "additive"])
def test_another_kernel_runs_where_sdpa_would_choose_cudnn(kind, monkeypatch):
    query, (key, value) = torch.randn(2, 4, 1, 8), torch.randn(2, 2, 2, 21, 8)
    visible = (torch.arange(21) >= torch.tensor([[0], [5]]))[:, None, None]
    mask = {None: None, "boolean": visible, "additive": visible.float().log()}[kind]
    expected, called = attend_grouped(query, key, value, mask, 0.3), []

    def replace(name):
        real = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention")

        def kernel(*arguments, scale):
            on_meta = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in arguments]
            assert real(*on_meta, scale=scale)[0].shape == (2, 2, 2, 8)
            if name == "efficient":
                bias = arguments[3]
                assert bias.shape == (2, 2, 2, 21) and bias.dtype == query.dtype
                assert not any(x % 16 for x in bias.stride()[:3])
            called.append(name)
            return (scaled_dot_product_attention(*arguments[:4], scale=scale),)

        monkeypatch.setattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention", kernel)
        monkeypatch.setattr(torch.backends.cuda, f"can_use_{name}_attention", lambda params: True)

    replace("flash")
    replace("efficient")
    monkeypatch.setattr(sdpa, "_would_use_cudnn", lambda *_: True)
    torch.testing.assert_close(attend_grouped(query, key, value, mask, 0.3), expected)
    assert called == ["flash" if mask is None else "efficient"]
