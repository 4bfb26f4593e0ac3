"""Has the pretend GPU take the Triton path, with each launch counted as one kernel."""

from contextlib import contextmanager
from unittest.mock import patch

from support.pretend import CPU, device_of, tensors_in
from vlmprune.methods.tokens.loops import launcher


@contextmanager
def with_triton(pretend):
    """The kernels do not run, as no count depends on what they choose. The right number still survive."""

    def launch(name, grid, *arguments, **constants):
        with pretend.one_launch():
            devices = {device_of(x) for x in tensors_in(arguments)}
            assert len(devices) == 1 and CPU not in devices, f"{name} got tensors on {devices}"

    with patch.multiple(launcher, uses_triton=lambda tensor: tensor.is_cuda, launch=launch):
        yield pretend
