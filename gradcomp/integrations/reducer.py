"""Takes the place of a DDP model's reducer. All use of DDP's private names is here.

A communication hook would leave DDP copying every gradient into its buckets and back, and would
see neither unused parameters nor accumulation. So the reducer goes, along with its buckets. DDP
still decides which backward passes are averaged, and still synchronizes buffers.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.parallel import distributed
from torch.nn.parallel.distributed import DistributedDataParallel

from gradcomp.integrations.hooks import remove_all, uncompiled
from gradcomp.integrations.parallel_models import ddp_models_with

_PRIVATE_NAMES = (
    "_accum_grad_hooks",
    "_comm_hooks",
    "_check_global_requires_backward_grad_sync",
    "_match_all_reduce_for_bwd_pass",
    "_match_unused_params_allreduce",
    "_remove_autograd_hooks",
    "_sync_final_model",
    "_use_python_reducer",
)


class Listener(Protocol):
    in_join: bool
    counts_joined_ranks: bool  # in the divisor of the mean
    accumulating: bool  # whether the last forward was under `no_sync`

    def arm(self) -> None:
        """The next backward is to be averaged."""

    def begin_backward(self) -> None:
        """A backward has reached an output whose forward called `arm`."""

    def stand_by(self) -> None:
        """This rank has joined, and the others are about to average."""

    def compare_steps(self, active: bool) -> None:
        """Called on all ranks when a join ends."""


class StandIn:
    """What DDP and Lightning call on a reducer."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        begin = uncompiled(lambda _: listener.begin_backward())
        self.hook_outputs = uncompiled(lambda output: _hook_outputs(begin, output))

    def prepare_for_backward(self, _: object) -> None:
        self.listener.arm()

    def _set_forward_pass_work_handle(self, _: object, divide_by_initial_size: bool) -> None:
        self.listener.counts_joined_ranks = divide_by_initial_size

    def _nothing(self) -> None:
        pass

    prepare_for_forward = _rebuild_buckets = _push_all_rebuilt_params = _nothing
    _delay_all_reduce = _set_static_graph = _check_reducer_finalized = _nothing


class _Logger:
    """DDP's own would keep the reducer alive."""

    def __init__(self, data: object) -> None:
        self._get_ddp_logging_data = lambda: data

    def _set_comm_hook_name(self, name: str) -> None:
        raise RuntimeError(f"gradcomp averages this model's gradients, so {name} would not be used")

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_: None


def stand_in_of(ddp: Any) -> StandIn | None:
    """None for a copy of a compressed model too, which has made a reducer of its own."""
    return ddp.reducer if isinstance(getattr(ddp, "reducer", None), StandIn) else None


def replace_reducer(ddp: Any, listener: Listener) -> None:
    if missing := [name for name in (*_PRIVATE_NAMES, "reducer") if not hasattr(ddp, name)]:
        raise RuntimeError(
            f"gradcomp does not know this DistributedDataParallel of torch {torch.__version__}, "
            f"which lacks {', '.join(missing)}"
        )
    if ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook"):
        raise ValueError("this model has a communication hook already; gradcomp takes its place")
    ddp._remove_autograd_hooks()
    remove_all(ddp._accum_grad_hooks)
    # Plain functions, so that the model can still be copied and pickled.
    ddp.register_forward_hook(_watch_outputs)
    stand_in, old = StandIn(listener), weakref.ref(ddp.reducer)
    _install(ddp, stand_in)
    if old() is not None:  # Accelerate's regional compilation runs a shallow copy of the model
        for twin in ddp_models_with(set(ddp.parameters())):
            if twin.reducer is old():
                _install(twin, stand_in)


def _install(ddp: Any, stand_in: StandIn) -> None:
    ddp._use_python_reducer = False
    ddp.reducer, ddp.logger = stand_in, _Logger(ddp.logger._get_ddp_logging_data())
    for function in (
        _match_all_reduce_for_bwd_pass,
        _match_unused_params_allreduce,
        _check_global_requires_backward_grad_sync,
        _sync_final_model,
    ):
        setattr(ddp, function.__name__, _WeaklyBound(function, ddp))


class _WeaklyBound:
    """With no cycle, a model that is let go stops averaging at the same moment on every rank."""

    def __init__(self, function: Callable[..., Any], ddp: object) -> None:
        self._function, self._ddp = function, weakref.ref(ddp)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._ddp(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WeaklyBound, (self._function, self._ddp())


def _watch_outputs(ddp: DistributedDataParallel, _: object, output: object) -> None:
    """Unlike DDP, this lets two forwards be followed by two backwards."""
    if (stand_in := stand_in_of(ddp)) and torch.is_grad_enabled():
        stand_in.listener.accumulating = not ddp.require_backward_grad_sync
        if ddp.require_backward_grad_sync:
            stand_in.hook_outputs(output)


def _hook_outputs(hook: Callable[[Tensor], None], output: object) -> None:
    tensor: Tensor
    for tensor in distributed._find_tensors(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(hook)


# What `join` calls on the model.


def _check_global_requires_backward_grad_sync(ddp: Any, is_joined_rank: bool) -> Any:
    if stand_in := stand_in_of(ddp):
        stand_in.listener.in_join = True
    return type(ddp)._check_global_requires_backward_grad_sync(ddp, is_joined_rank)


def _match_all_reduce_for_bwd_pass(ddp: Any) -> None:
    if stand_in := stand_in_of(ddp):
        stand_in.listener.stand_by()
    else:
        type(ddp)._match_all_reduce_for_bwd_pass(ddp)


def _match_unused_params_allreduce(ddp: Any) -> None:
    if not stand_in_of(ddp):
        type(ddp)._match_unused_params_allreduce(ddp)


def _sync_final_model(ddp: Any, is_last_joiner: bool) -> None:
    if stand_in := stand_in_of(ddp):
        stand_in.listener.compare_steps(active=False)
        stand_in.listener.in_join = False
    type(ddp)._sync_final_model(ddp, is_last_joiner)
