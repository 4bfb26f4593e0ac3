"""A pretend GPU, which counts what a real one would be asked to do.

Every tensor really lives on the CPU. Within `Pretend`, one whose storage is marked says that it is on that
CUDA device, so the code under test takes its GPU branches, and mixing devices fails as it would there.
"""

import math
import sys
from collections import Counter
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
LARGE = 2**18  # values; only attention makes so many
MARK = "pretend_device"
# Their results decide what the host does next, or how large an output is.
READS = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "bincount",
}
NO_LAUNCH = {
    "empty",
    "empty_like",
    "new_empty",
    "empty_strided",
    "_unsafe_view",
    "lift_fresh",
    "set_",
    "resize_",
    "_fused_sdp_choice",
}
SHAPE_ONLY = {"expand_as", "view_as", "reshape_as"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
PROPERTIES = {
    "device": lambda device: device,
    "is_cpu": lambda device: device == CPU,
    "is_cuda": lambda device: device != CPU,
}


def _storage(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # some masks are built under vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def device_of(tensor):
    return getattr(_storage(tensor), MARK, CPU)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for member in members for tensor in tensors_in(member)]


def put(value, device=GPU):
    """Mark a module's tensors, or those within lists and dicts, in place."""
    is_module = isinstance(value, torch.nn.Module)
    with torch._C.DisableTorchFunction():
        for tensor in [*value.parameters(), *value.buffers()] if is_module else tensors_in(value):
            setattr(_storage(tensor), MARK, device)
    return value


def _named(device):
    device = torch.device(device)
    return GPU if device.type == "cuda" and device.index is None else device


class _Launches(TorchDispatchMode):
    """Sees the operators into which one call on the device falls."""

    def __init__(self, add):
        super().__init__()
        self.add = add

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        sized_by_values = name == "repeat_interleave" and kwargs.get("output_size") is None
        masks = name.startswith("index") and isinstance(args[1], list | tuple) and tensors_in(args[1])
        if name in READS or sized_by_values or any(x.dtype == torch.bool for x in masks or ()):
            self.add("waits")
        if not op.is_view and name not in NO_LAUNCH:
            self.add("kernels")
        return op(*args, **kwargs)


class Pretend(TorchFunctionMode):
    """`counts` has `kernels`, `waits` of the host, blocking `uploads`, and `bytes_down` to the host.

    With `skips_attention`, attention is not computed, as no count depends on it. With `by_line`, `lines`
    has the same counts by the line that caused them.
    """

    def __init__(self, skips_attention=False, by_line=False):
        super().__init__()
        self.counts, self.lines = Counter(), Counter() if by_line else None
        self.skips_attention, self._launches = skips_attention, _Launches(self.add)

    def add(self, kind, amount=1):
        self.counts[kind] += amount
        if self.lines is not None:
            frame = sys._getframe()
            while frame.f_back and not any(
                x in frame.f_code.co_filename for x in ("/vlmprune/", "/transformers/")
            ):
                frame = frame.f_back
            self.lines[kind, f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"] += amount

    @contextmanager
    def one_launch(self):
        """For a kernel of our own, such as Triton's interpreter runs. Within this, all is on the CPU."""
        self.add("kernels")
        with torch._C.DisableTorchFunction():
            yield

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            answer = PROPERTIES.get(func.__self__.__name__)
            return func(*args) if answer is None else answer(device_of(args[0]))
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args, kwargs)
        given = tensors_in((args[:1] if name in SHAPE_ONLY else args, kwargs))
        target = kwargs.get("device")
        if target is not None:
            target, kwargs["device"] = _named(target), CPU
        if name in ("tensor", "as_tensor", "new_tensor") and not given[name == "new_tensor" :]:
            return self._copy(func(*args, **kwargs), target or (device_of(given[0]) if given else CPU), False)
        if name == "as_tensor" and isinstance(args[0], Tensor):
            return self._move("to", args[:1], {"device": target, "dtype": kwargs.get("dtype")})
        if name == "copy_":
            self._count_copy(args[1], device_of(args[0]), kwargs.get("non_blocking"))
            return func(*args, **kwargs)
        if (device := target or self._common_device(name, args, given)) == CPU:
            return func(*args, **kwargs)
        if name == "tolist":
            self._count_copy(args[0], CPU, False)
        elif name in ("numpy", "__array__"):
            raise TypeError("a CUDA tensor cannot become a numpy array")
        return put(self._launch(func, name, args, kwargs), device)

    def _launch(self, func, name, args, kwargs):
        if name == "scaled_dot_product_attention":
            self.add("kernels")
            return args[0].clone() if self.skips_attention else func(*args, **kwargs)
        is_in_place = name == "masked_fill_" or (name == "softmax" and "out" in kwargs)
        if self.skips_attention and is_in_place and args[0].is_floating_point() and args[0].numel() > LARGE:
            self.add("kernels")
            return args[0]
        is_product = name in ("matmul", "__matmul__") and args[0].ndim == args[1].ndim == 4
        shape = (*args[0].shape[:3], args[1].shape[3]) if is_product else ()
        if self.skips_attention and is_product and max(math.prod(shape), args[1].numel()) > LARGE:
            self.add("kernels")
            return args[0].new_zeros(()).expand(shape)
        if name == "bmm" and (dtype := kwargs.pop("out_dtype", None)):  # only CUDA has this form
            assert args[0].dtype == args[1].dtype != torch.float32 == dtype
            args = [x.to(dtype) for x in args]
        with self._launches:
            return func(*args, **kwargs)

    def _common_device(self, name, args, given):
        devices = {device for x in given if (device := device_of(x)) != CPU or x.ndim}
        if name in INDEXING and device_of(args[0]) != CPU:  # the host may give the indices
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            hosted = [
                x for x in indices if isinstance(x, list) or (isinstance(x, Tensor) and device_of(x) == CPU)
            ]
            is_copy = name == "__setitem__" and not tensors_in(args[1]) and isinstance(args[2], Tensor)
            self.add("uploads", len(hosted) + (is_copy and device_of(args[2]) == CPU))
            devices = {device_of(args[0])} if is_copy else devices - {CPU}
        if len(devices) > 1:
            raise RuntimeError(
                f"{name} expected all tensors on one device, and found {sorted(map(str, devices))}"
            )
        return next(iter(devices), CPU)

    def _move(self, name, args, kwargs):
        tensor, *rest = args
        device = {"cpu": CPU, "cuda": GPU}.get(name) or kwargs.get("device") or device_of(tensor)
        dtype = kwargs.get("dtype") or tensor.dtype
        for argument in rest:
            if isinstance(argument, Tensor):
                device, dtype = device_of(argument), argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, str | torch.device):
                device = argument
        if (device := _named(device)) != device_of(tensor):
            return put(self._copy(tensor, device, kwargs.get("non_blocking")).to(dtype), device)
        moved = tensor.to(dtype, copy=kwargs.get("copy", False))
        if moved is not tensor and device != CPU:
            self.add("kernels")
        return put(moved, device)

    def _copy(self, tensor, device, non_blocking):
        self._count_copy(tensor, device, non_blocking)
        return put(tensor.clone(), device)

    def _count_copy(self, tensor, device, non_blocking):
        source = device_of(tensor)
        if (source, device) == (CPU, CPU) or not tensor.numel():
            return
        self.add("kernels")
        if device == CPU:
            self.add("waits")
            self.add("bytes_down", tensor.nbytes)
        elif source == CPU and not non_blocking:
            self.add("uploads")


def count_request(model, inputs, pretend=None, steps=4, **settings):
    """The counts up to the first token, and those of the last decoding step. Both are on the pretend GPU."""
    pretend, marks = pretend or Pretend(skips_attention=True), []

    def mark(*_):
        marks.append((pretend.counts.copy(), pretend.lines and pretend.lines.copy()))

    with model.register_forward_pre_hook(mark), pretend:
        model.generate(**inputs, max_new_tokens=steps + 1, **settings)
    if pretend.lines is not None:
        pretend.lines = {"prefill": marks[1][1], "step": marks[-1][1] - marks[-2][1]}
    return marks[1][0], marks[-1][0] - marks[-2][0]
