"""A CUDA device that the CPU plays, so that device mistakes fail without one.

A tensor is "on the device" if its storage has a tag, which views and `.data` therefore share. It then says
that it is on cuda:0, and keeps to CUDA's rules. The device has a random generator of its own.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.read_backs import tensors_in

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_ARITHMETIC = "add sub mul div truediv floordiv mod pow eq ne lt le gt ge and or xor"
#: These take a host tensor with no axes as a number.
TAKE_SCALARS = {
    form.format(name)
    for name in _ARITHMETIC.split()
    for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
} | {"where", "maximum", "minimum", "fill_", "masked_fill", "masked_fill_"}
#: Their tensors may be anywhere, and none of them moves.
ANYWHERE = {"copy_", "view_as", "expand_as", "reshape_as", "broadcast_tensors", "__set__"}
ANYWHERE |= {"_has_compatible_shallow_copy_type", "_parse_to"}
FROM_DATA = {"tensor", "as_tensor", "asarray"}
DRAWS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "multinomial"}
DRAWS |= {"normal", "normal_", "uniform_", "bernoulli", "bernoulli_", "exponential_", "random_", "dropout"}


class DeviceError(RuntimeError):
    """CUDA would have refused this."""


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return torch.func.debug_unwrap(tensor).untyped_storage()


def _tagged(tensor):
    return hasattr(_storage(tensor), "on_device")


def _tag(value):
    for tensor in tensors_in(value):
        _storage(tensor).on_device = True
    return value


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _placed(result, source, on_device):
    """A move always copies."""
    if _storage(result) is _storage(source) and _tagged(source) != on_device:
        result = result.clone()
    return _tag(result) if on_device else result


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return _attribute(func, args[0])
        if name in ANYWHERE:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return _move(name, *args, **kwargs)
        if (device := kwargs.get("device")) is not None and (name in FROM_DATA or _is_cuda(device)):
            kwargs = kwargs | {"device": CPU if _is_cuda(device) else device}
        if name in FROM_DATA or name == "new_tensor":
            return _from_data(name, func, args, kwargs, device)
        tensors = tensors_in(args[:1] if name == "__deepcopy__" else [args, kwargs])
        there = list(map(_tagged, tensors))
        if not (any(there) if device is None else _is_cuda(device)):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise DeviceError("A tensor on cuda:0 cannot become a NumPy array.")
            return func(*args, **kwargs).copy()
        if name in ("__getitem__", "__setitem__"):
            _check_indexing(*args)
            result = func(*args)
            return _tag(result) if there[0] else result
        if device is None and not all(there):
            _check_mixing(name, tensors, there)
        if kwargs.get("generator") is not None:
            raise DeviceError(f"{name} on cuda:0 was given a generator of the CPU.")
        with self._own_draws() if name in DRAWS else contextlib.nullcontext():
            return _tag(func(*args, **kwargs))

    @contextlib.contextmanager
    def _own_draws(self):
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if not (isinstance(tensor, Tensor) and _tagged(tensor)):
        return getter(tensor)
    answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
    return answers[name] if name in answers else _tag(getter(tensor))


def _move(name, tensor, *args, **kwargs):
    if name in ("cpu", "cuda"):
        return _placed(tensor, tensor, name == "cuda")
    if args and isinstance(args[0], Tensor):
        return _placed(tensor.to(*args, **kwargs), tensor, _tagged(args[0]))
    device = kwargs.pop("device", None)
    if args and not isinstance(args[0], torch.dtype):
        device, *args = args
    if device is not None and torch.device(device).type == "meta":
        return tensor.to(device, *args, **kwargs)
    on_device = _tagged(tensor) if device is None else _is_cuda(device)
    return _placed(tensor.to(CPU, *args, **kwargs), tensor, on_device)


def _from_data(name, func, args, kwargs, device):
    result, source = func(*args, **kwargs), args[0]
    on_device = isinstance(source, Tensor) and _tagged(source) if device is None else _is_cuda(device)
    if isinstance(source, Tensor):
        return _placed(result, source, on_device)
    return _tag(result.clone()) if on_device else result  # It may share an array's memory.


def _check_mixing(name, tensors, there):
    scalars = all(tagged or not tensor.dim() for tensor, tagged in zip(tensors, there, strict=True))
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    if not (name in TAKE_SCALARS and scalars) or (in_place and not there[0]):
        raise DeviceError(f"{name} was given tensors on both cuda:0 and the CPU.")


def _check_indexing(tensor, index, value=None):
    """Host indices serve anywhere, and a slice may be assigned from anywhere."""
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [x for x in parts if isinstance(x, list) or getattr(x, "ndim", 0)]
    if not _tagged(tensor) and any(map(_tagged, tensors_in(arrays))):
        raise DeviceError("A tensor on the CPU was given indices on cuda:0.")
    if arrays and isinstance(value, Tensor) and value.dim() and _tagged(value) != _tagged(tensor):
        raise DeviceError("Indexed assignment was given tensors on both cuda:0 and the CPU.")


@contextlib.contextmanager
def pretend_gpu():
    """Within this, torch and Lightning see one CUDA device. Other threads and processes see none."""
    mode = PretendGpu()
    generator = mode.generator
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (7, 0),
        "mem_get_info": (2**33, 2**33),
        **dict.fromkeys(["set_device", "synchronize", "empty_cache"]),
    }
    functions = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda *_: generator.get_state(),
        "set_rng_state": lambda state, *_: generator.set_state(state),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state_all": lambda states: generator.set_state(*states),
    }
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch("torch._C._cuda_clearCublasWorkspaces", lambda: None, create=True),
        mode,
    ):
        yield
