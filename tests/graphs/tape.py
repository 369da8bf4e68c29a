"""A CUDA graph's semantics on a CPU: a tape of operations on fixed memory, with all of the Python frozen."""

import weakref
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.internals.autograd import borrowed

ALLOCATIONS = {getattr(torch.ops.aten, name) for name in ("empty", "empty_like", "empty_strided")}


def pinned(tensor):
    """The same memory, whatever later happens to the tensor. As in a graph, that does not count as holding it."""
    alias = borrowed(tensor) if tensor.numel() else torch.empty_like(tensor)
    alias.kept = tensor.untyped_storage()
    return alias


def storages(values):
    tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
    return {each.untyped_storage()._cdata: each.untyped_storage() for each in tensors}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.before, self.made, self.indices = [], {}, {}, {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is torch.ops.aten._local_scalar_dense.default or operation is torch.ops.aten.nonzero.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        read = storages((args, kwargs))
        for key in read.keys() - self.before.keys() - self.made.keys():
            self.before[key] = read[key], read[key].clone()
        arguments = tree_map_only(torch.Tensor, pinned, (args, kwargs))
        result = operation(*args, **kwargs)
        new = {key: storage for key, storage in storages(result).items() if key not in read}
        self.made |= new
        self.indices |= storages([each for each in tree_leaves(result) if getattr(each, "dtype", None) == torch.long])
        if operation.overloadpacket in ALLOCATIONS:
            result.untyped_storage().fill_(0)  # a valid index, until the real values are copied in
        elif new or (operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags):
            self.operations.append((operation, *arguments, tree_map_only(torch.Tensor, pinned, result)))
        return result

    def rewind(self):
        """A capture computes nothing, so what it allocated holds rubbish."""
        for storage, saved in self.before.values():
            storage.copy_(saved)
        for key, storage in self.made.items():
            storage.fill_(0 if key in self.indices else 255)  # the backward pass's capture reads the indices
        self.before = self.made = self.indices = None

    def replay(self):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):  # otherwise an LSTM keeps no workspace
            for operation, args, kwargs, results in self.operations:
                for result, value in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(result, torch.Tensor) and value is not None and result.data_ptr() != value.data_ptr():
                        result.copy_(value)


class TapeRewinder:
    """Puts the saving and restoring of the generator's state on the tape."""

    def __init__(self, recorder):
        self.recorder, self.states = recorder, {}

    def _on_replay(self, action):
        self.recorder.tape.operations.append((action, (), {}, None))

    @contextmanager
    def marked(self, region):
        self._on_replay(lambda: self.states.update({region: torch.get_rng_state()}))
        yield

    @contextmanager
    def rewound(self, region):
        with self.marked("later"):
            self._on_replay(lambda: torch.set_rng_state(self.states[region]))
        try:
            yield
        finally:
            self._on_replay(lambda: torch.set_rng_state(self.states["later"]))

    def prepare(self, state):
        pass


class TapeRecorder:
    """Its memory is `limit` bytes, of which each graph takes a MiB."""

    limit = 2**40
    borrowed = staticmethod(pinned)

    def __init__(self, device, on_capture):
        self.device, self.capturing, self.tapes = device, False, weakref.WeakSet()

    def reserved(self):
        return len(self.tapes) * 2**20

    allocated = ever_allocated = peak = reserved
    growing, free_scratch = staticmethod(nullcontext), staticmethod(bool)

    def sharing_scratch(self, eager_too):
        return nullcontext()

    def spare(self):
        return self.limit - self.reserved()

    def free_cache(self):
        pass

    forget_scratch = free_cache

    def is_capturing(self):
        return self.capturing

    def random_offset(self):
        return hash(torch.get_rng_state().numpy().tobytes())

    def rewinder(self, starts):
        return TapeRewinder(self)

    def capture(self, work, pool, rewinder=None):
        self.tape = tape = Tape()
        self.capturing = True
        self.tapes.add(tape)
        try:
            with torch.random.fork_rng([]), tape:
                return tape.replay, work()
        finally:
            self.capturing, self.tape = False, None
            tape.rewind()
