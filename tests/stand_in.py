"""A second device, backed by CPU tensors, that keeps a GPU's rules: no mixing of devices, and waits that are counted.

It also replays a captured function as a CUDA graph would: the same operations on the same memory, without the Python.
It cannot show that a CUDA kernel is right. Installing it changes the whole process, and cannot be undone.
"""

from contextlib import contextmanager

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
NAME = "privateuseone"
# The host needs their result, or the shape of their result.
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.is_nonzero}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FACTORIES = "empty.memory_format empty_strided arange arange.start arange.start_step zeros ones full scalar_tensor"
_libraries = []


class State:
    waits = 0
    operations = 0
    replays = 0
    tape = None


def _wait(reason):
    if State.tape is not None:
        raise RuntimeError(f"{reason} waits for the device, which is not permitted while a graph is captured")
    State.waits += 1


def _is_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnDevice)


def _check(function, args, kwargs):
    kind = function.overloadpacket
    others = (args, kwargs)
    if kind is aten.copy_:
        is_blocking = not (args[2:] and args[2]) and not kwargs.get("non_blocking")
        if _is_host(args[0]) or (_is_host(args[1]) and args[1].ndim and (is_blocking or State.tape is not None)):
            _wait("A copy between devices")
        return
    if kind in _INDEXING:
        if any(index is not None and (_is_host(index) or index.dtype == torch.bool) for index in args[1]):
            _wait("An index from the host, or a mask,")
        others = (args[0], args[2:])
    if kind in _WAITING:
        _wait(function)
    is_written = function._schema.is_mutable and _is_host(args[0])
    if is_written or any(_is_host(one) and one.ndim for one in tree_leaves(others)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {function}")


def _run(function, args, kwargs):
    State.operations += 1
    args, kwargs = tree_map(lambda one: one.held if isinstance(one, OnDevice) else one, (args, kwargs))
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu")}
    result = function(*args, **kwargs)
    if State.tape is not None and not function.is_view:
        State.tape.append((function, args, kwargs, result))
    return result


def _wrapped(result):
    return tree_map(lambda one: OnDevice(one) if isinstance(one, torch.Tensor) else one, result)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=torch.device(NAME, 0), **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # In inference mode, such operations as `to` and `item` arrive whole.
        if torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), "CompositeImplicitAutograd") and (
            function.overloadpacket
            in (aten.to, aten.item, aten.is_nonzero, aten.type_as, aten.contiguous, aten.reshape)
        ):
            return function.decompose(*args, **kwargs)
        _check(function, args, kwargs)
        result = _run(function, args, kwargs)
        if (kwargs.get("device") or torch.device(NAME)).type == "cpu":
            if function.overloadpacket is aten._to_copy:
                _wait("A copy to the host")
            return result
        if function._schema.is_mutable and _is_host(args[0]):
            return args[0]
        if function._schema.is_mutable and result is None:
            return None
        return return_and_correct_aliasing(function, args, kwargs, _wrapped(result))


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)

    @contextmanager
    def device(self, _):
        yield


def capture(function, device, pool):
    State.tape = []
    try:
        output = function()
        tape = State.tape
    finally:
        State.tape = None

    def replay():
        State.replays += 1
        for operation, args, kwargs, result in tape:
            fresh = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return output.clone()

    return replay


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(values, device=)` comes this way."""
    _wait("A tensor made from a list")
    target.held.copy_(source)
    return target


def install():
    """From here on, it is the machine's one GPU."""
    from gepard_train import devices
    from gepard_train.synthesis import graphs

    backend_registration._setup_privateuseone_for_python_backend(backend_module=_Module())
    torch.__future__.set_swap_module_params_on_conversion(True)
    library = torch.library.Library("aten", "IMPL")
    for name in _FACTORIES.split():
        packet, _, overload = name.partition(".")
        function = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, lambda *a, _f=function, **k: OnDevice(_run(_f, a, k)), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    _libraries.append(library)
    device = torch.device(NAME, 0)
    devices._find_gpus = lambda: devices.Gpus([device])
    devices.gpus.cache_clear()
    graphs.capture = capture
    graphs.memory_pool = lambda place: None if place.type == "cpu" else object()
    return device
