"""A device that is simulated on the CPU. It is no GPU, and knows nothing of one's rounding.

It is as strict as a GPU about where tensors are, it has random numbers of its own, and it counts
what would slow a GPU down. Installing it hides any real GPU, so its tests have their own process.
"""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils import _pytree, backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten
NAME = "simulated"
KINDS, COUNTS = ("kernels", "uploads", "bytes uploaded", "waits"), Counter()
FORBIDDEN = set()  # types of number

_GENERATOR = torch.Generator()
_COPIES = (aten.copy_, aten._to_copy)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# The CPU has to wait for these, to learn their value, their shape, or whether they failed.
_WAITING = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2)
_WAITING += (aten.bincount, aten.allclose, aten._linalg_check_errors)
_FACTORIES = """empty.memory_format empty_strided arange arange.start arange.start_step eye eye.m
linspace logspace randperm randperm.generator tril_indices triu_indices""".split()
_LIBRARIES = []  # their kernels last only as long as they do


class OnDevice(torch.Tensor):
    """Says that it is on the device, and keeps its values in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype in FORBIDDEN:
            raise TypeError(f"This device has no {held.dtype}.")
        shape = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=f"{NAME}:0", **shape
        )
        self.held = held
        return self

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __deepcopy__(self, memo):
        twin = OnDevice(self.held.clone()).requires_grad_(self.requires_grad)
        return torch.nn.Parameter(twin, self.requires_grad) if "_is_param" in vars(self) else twin

    @property
    def data(self):
        return OnDevice(self.held)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        _account(func, args, kwargs)
        held, options = _pytree.tree_map_only(cls, lambda each: each.held, (args, kwargs))
        leaving = options.get("device") is not None and options["device"].type != NAME
        if not leaving and "device" in options:
            options["device"] = torch.device("cpu")
        with _own_random_numbers(func):
            result = func(*held, **options)
        if leaving or (func is aten.copy_.default and args[0].is_cpu):
            COUNTS["waits"] += func.overloadpacket in _COPIES
            return result
        result = _pytree.tree_map_only(torch.Tensor, cls, result)
        return _aliased(func, args, kwargs, result)


def _aliased(func, args, kwargs, result):
    for each in _pytree.tree_leaves(kwargs):  # an `out=` may have been resized
        if isinstance(each, OnDevice) and each.shape != each.held.shape:
            return_and_correct_aliasing(aten.resize_.default, (each, each.held.shape), {}, each)
    return return_and_correct_aliasing(func, args, kwargs, result)


def _account(func, args, kwargs):
    """Count the operation, and refuse what a GPU would."""
    kind, values = func.overloadpacket, _pytree.tree_leaves((args, kwargs))
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    strays = [each for each in tensors if each.is_cpu and each.ndim]
    COUNTS["kernels"] += not func.is_view
    COUNTS["waits"] += kind in _WAITING
    if kind in _INDEXING:
        if args[0].is_cpu:
            raise RuntimeError("A tensor on the CPU cannot be indexed by one on the device.")
        COUNTS["waits"] += any(i is not None and i.dtype == torch.bool for i in args[1])
        strays = [each for each in strays if not any(each is index for index in args[1])]
        _upload(*(index for index in args[1] if index is not None and index.is_cpu))
    if kind is aten.copy_:
        _upload(*[args[1]] * args[1].is_cpu)
    elif strays:
        raise RuntimeError(f"{func} got tensors on both the device and the CPU.")
    if any(isinstance(each, torch.Generator) for each in values):
        raise RuntimeError(f"{func} on the device got a generator of the CPU.")


def _upload(*tensors):
    COUNTS.update({"uploads": len(tensors), "bytes uploaded": sum(t.nbytes for t in tensors)})


@contextmanager
def _own_random_numbers(func):
    if torch.Tag.nondeterministic_seeded not in func.tags:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_GENERATOR.get_state())
        yield
        _GENERATOR.set_state(torch.get_rng_state())


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def manual_seed(self, seed):
        _GENERATOR.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        _GENERATOR.set_state(state)

    manual_seed_all = manual_seed


def install():
    """Make the device, and return it."""

    def factory(func):
        def make(*args, **options):
            with _own_random_numbers(func):
                return OnDevice(func(*args, **options | {"device": torch.device("cpu")}))

        return make

    def copy(source, target, non_blocking=False):  # torch.tensor(..., device=) comes this way
        _upload(source)
        target.held.copy_(source)
        return target

    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))
    for name in _FACTORIES:
        packet, _, overload = name.partition(".")
        library.impl(
            name, factory(getattr(getattr(aten, packet), overload or "default")), "PrivateUse1"
        )
    library.impl("_copy_from", copy, "PrivateUse1")
    return torch.device(NAME, 0)


@contextmanager
def counting():
    """What has happened in the block, once that has ended."""
    before, found = COUNTS.copy(), Counter()
    yield found
    found.update(COUNTS - before)
