"""Hooks on parameters and optimizers, for frameworks that do not call a `Session` themselves."""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradcomp.integrations.parameters import parameters_of
from gradcomp.integrations.session import Closure, Session


class GradientHooks:
    """Calls bound methods around each addition to a `.grad`, for as long as it is kept."""

    def __init__(
        self, after: Callable[[Tensor], None], before: Callable[[object], None] | None = None
    ) -> None:
        self._after = _weakly(after)
        self._before = before and _weakly(before)
        self._kinds: dict[Tensor, object] = {}  # of the parameters that are watched
        self._nodes: dict[Tensor, object] = {}  # autograd keeps a parameter's node only if we do
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, remove_all, self._handles)

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Call it again for those that have become trainable, or been cast or moved, since."""
        for parameter in parameters:
            kind = parameter.dtype, parameter.device
            if not parameter.requires_grad or self._kinds.get(parameter) == kind:
                continue
            if parameter not in self._kinds:
                self._handles.append(parameter.register_post_accumulate_grad_hook(self._after))
            self._kinds[parameter] = kind
            if self._before is not None:
                # The tensor's own hooks also fire in autograd.grad, which adds nothing.
                with torch.enable_grad():
                    node = torch.autograd.graph.get_gradient_edge(parameter).node
                self._nodes[parameter] = node
                self._handles.append(node.register_prehook(self._before))


def after_backward(callback: Callable[[], None]) -> None:
    """Call it during a backward. If that is a checkpoint's, it waits for the one around it."""
    handles: list[RemovableHandle] = []

    def in_outer_backward(_: object) -> None:
        remove_all(handles)
        after_backward(callback)

    def at_end() -> None:
        if (checkpoint := torch._C._current_autograd_node()) is None:
            callback()
        else:
            following = [node for node, _ in checkpoint.next_functions if node is not None]
            handles.extend(node.register_prehook(in_outer_backward) for node in following)

    torch.autograd.Variable._execution_engine.queue_callback(at_end)


def is_compiled_backward() -> bool:
    """In compiled autograd, `after_backward` has no effect."""
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(compiled, "in_compiled_autograd_region", False))


def follow_steps(
    optimizer: Optimizer, session: Session, synchronize: Callable[[], None]
) -> list[RemovableHandle]:
    """Makes each `optimizer.step` a step of `session`, however it is reached.

    `synchronize` is a bound method, which is called once the step's gradients are complete.
    """
    complete = _weakly(synchronize)

    def before(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        positional = len(args) > 1 and "closure" not in kwargs  # the first is the optimizer
        given = args[1] if positional else kwargs.get("closure")

        def completing() -> Any:
            loss = given()  # type: ignore[misc]
            complete()
            return loss

        if not callable(given):
            complete()
        closure: Closure | None = session.begin_step(completing if callable(given) else None)
        if closure is None:
            return None
        if positional:
            return (args[0], closure, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure}

    return [
        optimizer.register_step_pre_hook(before),
        optimizer.register_step_post_hook(lambda *_: session.end_step()),
    ]


def innermost(optimizer: Any) -> Optimizer:
    """The optimizer that does the work, inside any wrappers that have the same parameters."""
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"expected a torch optimizer, not {type(optimizer).__name__}")
    for inner in vars(optimizer).values():
        if (
            inner is not optimizer
            and hasattr(type(inner), "step")
            and parameters_of(inner) == parameters_of(optimizer)
        ):
            return innermost(inner)
    if not isinstance(optimizer, Optimizer) or "_optimizer_step_pre_hooks" not in vars(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} has no step hooks; pass the torch optimizer inside it"
        )
    return optimizer


def remove_all(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


def uncompiled(function: Callable[..., None]) -> Callable[..., None]:
    """torch's own guard is slow, so it is used only when tracing."""
    guarded = torch.compiler.disable(function)

    def call(*arguments: Any) -> None:
        (guarded if is_dynamo_compiling() else function)(*arguments)

    return call


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Also keeps it from being compiled."""
    bound: Any = method
    owner, function = weakref.ref(bound.__self__), bound.__func__

    def call(*arguments: Any) -> None:
        if (alive := owner()) is not None:
            function(alive, *arguments)

    return uncompiled(call)
