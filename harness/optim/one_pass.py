"""The base of optimizers that unscale, skip, update and write half weights in one pass over memory."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.internals.distributed import local
from harness.internals.pytorch import SkipsByItself, lasting_like
from harness.optim.passes import followed, placed_like
from harness.optim.tables import NOT_WARMED_UP, Batch, Row, capturing, group_rows

Group = dict[str, Any]
Copies = Mapping[Tensor, Tensor]
# Takes the kernel's rule, the rule's own numbers, and each tensor's bias corrections. False if Triton fails.
Kernel = Callable[[str, tuple, Tensor | None], bool]
_FORM = attrgetter("dtype", "shape")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


class OnePassOptimizer(SkipsByItself, Optimizer):
    """Keeps its moments in fp32 whatever the parameters' dtype, and updates fp32 masters where it has them.

    A subclass names its moments and gives its arithmetic twice: as a call of the kernel, and in torch operations.
    """

    def __init__(self, params: Any, defaults: Group) -> None:
        self.masters: dict[Tensor, Tensor] = {}
        self._batches: dict[int, tuple[list[Any], tuple[list[Batch], list[int]]]] = {}
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "masters": self.masters, "_batches": {}}

    def _moments(self, group: Group) -> tuple[str, ...]:
        raise NotImplementedError

    def _call_kernel(self, kernel: Kernel, group: Group, params: list[Tensor], skip: Tensor | None) -> bool:
        """If it returns false, nothing has changed."""
        raise NotImplementedError

    def _update(self, group: Group, state: dict[str, Tensor], weight: Tensor, grad: Tensor) -> None:
        """Updates `state` and the full-precision `weight` in place, leaving `grad` as it is."""
        raise NotImplementedError

    def _state_of(self, group: Group, param: Tensor) -> dict[str, Tensor]:
        state = self.state[param]
        for name in self._moments(group):
            if state.get(name) is None:
                if capturing(param.device):
                    raise RuntimeError(NOT_WARMED_UP)
                state[name] = lasting_like(param, torch.promote_types(param.dtype, torch.float32)).zero_()
        return state

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes a step. As GradScaler arranges, it divides gradients by `grad_scale` and skips on `found_inf`."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self.update(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        return loss

    @torch.no_grad()
    def update(
        self, divisor: Tensor | None, skip: Tensor | None, write_back: bool = True, copies: Copies | None = None
    ) -> None:
        """The step itself.

        Args:
            divisor: Gradients are divided by it as they are read.
            skip: Unless it is 0, nothing changes.
            write_back: Leave the divided gradients in `.grad`, unless they are narrower than their parameters.
            copies: Half-precision copies of fp32 parameters, to be written in the same pass.
        """
        copies = copies or {}
        for number, group in enumerate(self.param_groups):
            params = [param for param in group["params"] if param.grad is not None]
            grads = [local(param.grad) for param in params]
            batches, rest = self._sorted(number, params, grads, copies)
            for batch in batches:
                batch.addresses[1] = tuple(map(Tensor.data_ptr, map(grads.__getitem__, batch.members)))
                scalars = _on(batch.device, divisor), _on(batch.device, skip)
                rest = rest if self._launch(group, batch, params, *scalars, write_back) else rest + batch.members
            for param in map(params.__getitem__, rest):
                self._run_in_torch(group, param, _on(param.device, divisor), _on(param.device, skip), write_back)
                if param in copies:
                    copies[param].data.copy_(param)
            # Autograd cannot see a kernel's writes.
            torch.autograd.graph.increment_version(params)

    def _sorted(
        self, number: int, params: list[Tensor], grads: list[Tensor], copies: Copies
    ) -> tuple[list[Batch], list[int]]:
        """Sorting takes far longer than the update of a small tensor, so it is redone only when something moves."""
        group = self.param_groups[number]

        def signature() -> list[Any]:
            states = [tensor for state in map(self.state.__getitem__, params) for tensor in state.values()]
            twins = [twin for known in (self.masters, copies) if known for twin in map(known.get, params)]
            addresses = [local(tensor).data_ptr() for tensor in (*params, *states, *twins) if tensor is not None]
            return [self._moments(group), *addresses, *map(_FORM, grads), *map(Tensor.stride, grads)]

        if any(grad.is_sparse or grad.is_complex() for grad in grads):
            raise RuntimeError(f"{type(self).__name__} takes dense, real gradients only. Use a torch optimizer.")
        if number not in self._batches or self._batches[number][0] != signature():
            sorted_rows = group_rows([self._row(group, *pair, copies) for pair in zip(params, grads, strict=True)])
            self._batches[number] = (signature(), sorted_rows)
        return self._batches[number][1]

    def _row(self, group: Group, param: Tensor, grad: Tensor, copies: Copies) -> Row:
        """The weight, its gradient and its moments. A half weight that has an fp32 twin is followed by that."""
        state, row = self._state_of(group, param), [copies.get(param, param), grad]
        for name in self._moments(group):
            state[name] = placed_like(param, state[name])
            row.append(state[name])
        if param in self.masters:
            self.masters[param] = placed_like(param, self.masters[param])
            row.append(self.masters[param])
        elif param in copies:
            row.append(param)
        return list(map(local, row))

    def _launch(
        self,
        group: Group,
        batch: Batch,
        params: list[Tensor],
        divisor: Tensor | None,
        skip: Tensor | None,
        write_back: bool,
    ) -> bool:
        members, lr = [params[number] for number in batch.members], group["lr"]
        lr_at = lr if isinstance(lr, Tensor) and lr.device == batch.device else None

        def kernel(rule: str, numbers: tuple, corrections: Tensor | None) -> bool:
            weights, grads, *state = batch.tables()
            has_masters = len(state) > len(self._moments(group))
            masters = state.pop() if has_masters else weights
            firsts, seconds = [*state, weights, weights][:2]
            return batch.launch(
                "update",
                *(weights, grads, masters, firsts, seconds, corrections),
                *(lr_at, float(lr) if lr_at is None else 0.0, float(group["weight_decay"]), numbers, divisor, skip),
                RULE=rule,
                GRAD_DTYPE=batch.dtypes[1],
                MASTERS=has_masters,
                FOLLOW=members[0] in self.masters,  # other code may have written the half weight
                WRITE_BACK=write_back and _holds_true_values(members[0]),
            )

        return self._call_kernel(kernel, group, members, skip)

    def _run_in_torch(
        self, group: Group, param: Tensor, divisor: Tensor | None, skip: Tensor | None, write_back: bool
    ) -> None:
        assert param.grad is not None
        stored_grad, true_values = local(param.grad), _holds_true_values(param)
        state = {name: local(each) for name, each in self.state[param].items()}
        master, param = self.masters.get(param), local(param)
        undo = []
        if skip is not None and param.is_cpu:
            if skip.item():
                return
        elif skip is not None:  # reading the flag would wait for the device, so update first and undo after
            undo = [(tensor, tensor.clone()) for tensor in (param, master, *state.values()) if tensor is not None]
        dtype = torch.promote_types(param.dtype, torch.float32)
        grad = stored_grad.to(dtype)
        if divisor is not None:
            grad = grad * divisor.to(dtype).reciprocal()
            if write_back and true_values:
                stored_grad.copy_(grad)
        if master is not None:
            master.copy_(followed(master, param))
        weight = param.to(dtype) if master is None else master
        self._update(group, state, weight, grad)
        if weight is not param:
            param.copy_(weight)
        for tensor, before in undo:
            assert skip is not None
            torch.where(skip != 0, before, tensor, out=tensor)

    def state_dict(self) -> dict[str, Any]:
        masters = {at: self.masters[param] for at, param in enumerate(parameters_of(self)) if param in self.masters}
        return {**super().state_dict(), "masters": masters}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads in place and in fp32. torch would narrow the moments, and move tensors that a graph points at."""
        old_groups, state = self.param_groups, self.state
        super().load_state_dict({**state_dict, "state": {}})
        self.state = state
        for group, old, saved in zip(self.param_groups, old_groups, state_dict["param_groups"], strict=True):
            group.update({key: old[key] for key in self.defaults if key in old and key not in group})
            lr = float(group["lr"])
            group["lr"] = old["lr"].fill_(lr) if isinstance(old["lr"], Tensor) else lr
            for param, index in zip(group["params"], saved["params"], strict=True):
                self._load_param(group, param, state_dict["state"].get(index, {}))
                if param in self.masters and index in state_dict.get("masters", {}):
                    self.masters[param].copy_(state_dict["masters"][index])
                    param.copy_(self.masters[param])

    def _load_param(self, group: Group, param: Tensor, saved: dict[str, Any]) -> None:
        for name, tensor in self._state_of(group, param).items() if saved or self.state.get(param) else ():
            value = torch.as_tensor(0.0 if saved.get(name) is None else saved[name])
            tensor.copy_(value if tensor.ndim else value.squeeze())  # apex's capturable step count has the shape [1]


def _holds_true_values(param: Any) -> bool:
    return param.grad.itemsize >= param.itemsize


def _on(device: torch.device, scalar: Tensor | None) -> Tensor | None:
    if scalar is None or (scalar.device == device and not scalar.ndim):
        return scalar
    return scalar.to(device).reshape(())
