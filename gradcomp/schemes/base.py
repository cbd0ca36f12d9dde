"""What all schemes share: the rank's own step, the handshake, agreement and checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradcomp import checkpoint
from gradcomp.checkpoint import Saved
from gradcomp.engine.flight import ring_bytes
from gradcomp.engine.handshake import Agreement, Past, gather_json, shake_hands
from gradcomp.engine.meter import Meter
from gradcomp.engine.plan import Plan
from gradcomp.engine.store import Store
from gradcomp.integrations import parallel_models
from gradcomp.integrations.broadcast import broadcast_parameters
from gradcomp.integrations.loss_scale import LossScale, scaler_step_in_progress
from gradcomp.integrations.session import Closure
from gradcomp.integrations.wrapper import OptimizerWrapper, names_of
from gradcomp.methods import Method
from gradcomp.schemes import consensus, holdings, local_step
from gradcomp.schemes.holdings import Holdings, Model
from gradcomp.schemes.weights import Weights
from gradcomp.stats import Stats
from gradcomp.transports import Transport
from gradcomp.transports.launcher import is_elastic_horovod

NamedParameters = Iterable[tuple[str, Tensor]] | None

_KEY = "gradcomp"  # in the wrapped optimizer's state_dict

_Call = TypeVar("_Call", bound=Callable[..., Any])


def _on_the_scheme_itself(call: _Call) -> _Call:
    """Lightning hands out a stand-in of the same class, which forwards reads but not writes."""

    @functools.wraps(call)
    def redirected(self: Scheme, *args: Any, **kwargs: Any) -> Any:
        return call(self._itself, *args, **kwargs)

    return cast(_Call, redirected)


class Scheme(OptimizerWrapper, ABC):
    """Each rank steps its own model, and a subclass then brings the models together.

    It runs from a handshake, at its first step, until `drain` or `load_state_dict`. Its exchanges
    have a private link; all that blocks goes by the user's transport.
    """

    def __init__(
        self, optimizer: Optimizer, method: Method, transport: Transport, named: NamedParameters
    ) -> None:
        if is_elastic_horovod():
            raise RuntimeError("under elastic Horovod, use hvd.DistributedOptimizer")
        if getattr(optimizer, "scaler", None) is not None:
            raise TypeError(
                f"{type(optimizer).__name__} steps a GradScaler, which must see every step; "
                f"make the {type(self).__name__} first, and then wrap or prepare that"
            )
        super().__init__(optimizer)
        self._itself = self
        self.compression, self.transport = method, transport
        self._weights = Weights(self._inner, names_of(named or ()))
        broadcast_parameters(self._weights.take_new(), transport=transport)
        self._link, self._buffers = transport.for_long_delays(), consensus.Buffers()
        self._store, self._meter = Store(), Meter()
        self._steps = 0  # calls of `step`, whether or not this rank's gradients were finite
        self._plan: Plan | None = None  # while it runs
        self._held: Holdings = {}
        self._loaded: list[Saved] = []  # the method's state and the scheme's, until a handshake
        self._is_stepping = self._is_averaged = False
        vars(self._inner)["_gradcomp"] = self._refuse_direct_step
        self._inner.register_step_pre_hook(self._refuse_direct_step)
        method.streams.append(_Statistics(self))
        transport.before_closing(functools.partial(_settle_at_exit, weakref.ref(self)))

    # What a subclass writes.

    @abstractmethod
    def _settings(self) -> dict[str, object]:
        """What all ranks must share."""

    def _fingerprint(self) -> int:
        """Of the settings without which its saved state means nothing."""
        return 0

    @abstractmethod
    def _begin(self, plan: Plan, saved: Holdings | None) -> None:
        """Fills `_held`: from what `_to_save` once gave, if anything."""

    @abstractmethod
    def _communicate(self, model: Model) -> None:
        """After the rank's own step, which `_steps` has counted."""

    @abstractmethod
    def _settle(self) -> None:
        """Waits for all that is in flight, and keeps the results for their proper steps."""

    @abstractmethod
    def _apply_all(self, model: Model) -> None:
        """The results that were kept."""

    @abstractmethod
    def _forget(self) -> None:
        """Lets go of all that it keeps outside `_held`."""

    def _to_save(self) -> Holdings:
        return self._held

    def _own_bytes(self) -> int:
        return holdings.nbytes(self._held.values())

    # What users call.

    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        """Steps this rank's model, unless its gradients are not finite, and then communicates.

        All ranks must call it equally often.
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(Scheme.step)(self, closure, **options)
        self._check_not_averaged("step")
        if self._plan is None:
            self._start()
        if self._weights.has_grown():
            self.drain()
            self._start()
        self._is_stepping = True
        try:
            taken, loss = local_step.step_if_finite(
                self.optimizer, self._has_finite_gradients, closure, **options
            )
        finally:
            self._is_stepping = False
        self._steps += 1
        totals = self._meter.totals
        totals.steps += taken
        totals.skipped_steps += not taken
        totals.dense_wire_bytes += ring_bytes(self._weights.nbytes, self.transport.size)
        with self._weights.opened() as model:
            self._communicate(model)
        return loss

    @_on_the_scheme_itself
    def drain(self, model: nn.Module | None = None) -> None:
        """Ends all exchanges, and gives every rank the mean model, with its buffers.

        All ranks call it together, and may then train on. `model` is found if it is left out.
        """
        self._check_not_averaged("drain")
        buffers = self._buffers.named(model, self._weights.listed())
        if self._plan is None:
            self._start()
        self._meet()
        with self._weights.opened() as weights:
            self._apply_all(weights)
        self._stop()
        consensus.agree_(self._differing(buffers), buffers, self.transport)

    @_on_the_scheme_itself
    @contextlib.contextmanager
    def averaged_parameters(self, model: nn.Module | None = None) -> Iterator[None]:
        """Within it, parameters and buffers are the ranks' means. Training is not disturbed.

        All ranks enter it together. `model` is found if it is left out.
        """
        buffers = self._buffers.named(model, self._weights.listed())
        if self._plan is None and any(gather_json(self.transport, bool(self._loaded))):
            self._start()  # which may have to hand rank 0's weights round
        self._meet()
        tensors = self._differing(buffers)
        own = {name: tensor.clone() for name, tensor in tensors.items()}
        was_averaged, self._is_averaged = self._is_averaged, True
        try:
            consensus.agree_(tensors, buffers, self.transport)
            yield
        finally:
            self._is_averaged = was_averaged
            for name, tensor in tensors.items():
                tensor.copy_(own[name])

    def stats(self) -> Stats:
        """This rank's totals so far."""
        stats = self._meter.read(list(self._weights.shapes()), self._store)
        stats.state_bytes += self._own_bytes()
        return stats

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.zero_grad(*args, **kwargs)

    @_on_the_scheme_itself
    def state_dict(self) -> dict[str, Any]:
        """The optimizer's, with this rank's state under "gradcomp". One rank may call it alone."""
        self._settle()
        place = self.transport.rank, self.transport.size, self._steps, self._weights.shapes()
        streams = self._loaded or [
            Saved(*place, pieces, self._fingerprint(), choice="")
            for pieces in (self._store.pieces(), holdings.to_pieces(self._to_save()))
        ]
        return {**self.optimizer.state_dict(), _KEY: checkpoint.dump(self._label(), streams)}

    @_on_the_scheme_itself
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continues exactly, if every rank loads its own, and otherwise from rank 0's weights.

        While it runs, all ranks must call it together.
        """
        loaded = checkpoint.parse(self._label(), state_dict[_KEY]) if _KEY in state_dict else []
        for saved in loaded:
            if conflict := saved.conflict(self._weights.latest_shapes(), partial=False):
                raise ValueError(conflict)
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != _KEY})
        if loaded:
            self._settle()
            self._stop()
            self._loaded = loaded

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # GradScaler would otherwise skip `step` on a rank that overflows, and leave others waiting.
        if (call := scaler_step_in_progress()) is None:
            return False
        if not LossScale(call.scaler, call.optimizer).is_taken_out():
            call.scaler.unscale_(call.optimizer)
        return True

    # The rest.

    def _start(self) -> None:
        weights, loaded = self._weights, self._loaded
        agreed, own = self._shake_hands(), None
        if loaded and agreed.keeps_state and loaded[1].fingerprint == self._fingerprint():
            own = loaded[1].local or None
        if own is not None:  # with the tensors of its time; `step` notices any others
            agreed = dataclasses.replace(agreed, slots=[s for s in agreed.slots if s.name in own])
        plan = Plan(self.compression, agreed, gradual=False)
        weights.plan([bucket.layout for bucket in plan.buckets])

        if not agreed.keeps_state:
            self._copy_from_rank_0(weights.by_name | weights.take_new())
            self._store = Store()
        else:
            weights.take_new(among=loaded[0].shapes if loaded else ())  # which have been loaded
            self._copy_from_rank_0(weights.take_new() if own is None else {})
            self._store = Store(loaded[0].local if loaded else self._store.pieces())
        self._plan, self._steps, self._loaded = plan, agreed.steps, []
        self._begin(plan, None if own is None else holdings.from_pieces(own, weights.layouts))

    def _shake_hands(self) -> Agreement:
        method, weights, loaded = self.compression, self._weights, self._loaded
        slots, problem, surveyed = weights.slots(), None, {}
        if not self._steps:  # DDP may have wrapped the model since
            parallel_models.check_model_is_plain(set(weights.listed()))
        try:
            surveyed = method.survey(slots)
        except ValueError as error:
            problem = str(error)
        settings = {"the scheme": self._label(), **method.settings(), **self._settings()}
        frozen = set(weights.frozen()).difference(loaded[1].local if loaded else ())
        share = functools.partial(gather_json, self.transport, meter=self._meter)
        past = Past(self._steps, loaded[0] if loaded else None, survivor=False)
        return shake_hands(share, settings, surveyed, slots, frozen, past, problem)

    def _stop(self) -> None:
        self._forget()
        self._meter.settle()
        self._plan, self._held = None, {}

    def _meet(self) -> None:
        counts = gather_json(self.transport, self._steps)
        if len(set(counts)) > 1:
            raise RuntimeError(
                f"ranks differ in their calls of step(): {counts}; all must call it equally "
                "often, even for a batch that is left out"
            )
        self._settle()

    def _differing(self, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
        return consensus.differing({**self._weights.known(), **buffers}, self.transport)

    def _origin(self) -> Model:
        """Rank 0's weights, in the type of state. All ranks call it together."""
        origin = holdings.zeros(self._weights.layouts)
        with self._weights.opened() as model:
            holdings.copy(model, to=origin)
        named = {name: each["x"] for name, each in holdings.to_pieces({"x": origin}).items()}
        self._copy_from_rank_0(named)
        return origin

    def _copy_from_rank_0(self, tensors: dict[str, Tensor]) -> None:
        if tensors and (apart := consensus.differing(tensors, self.transport)):
            broadcast_parameters(apart, transport=self.transport)

    def _has_finite_gradients(self) -> bool:
        if vars(self).get("found_inf", False):  # a scaler's, from before any clipping
            return False
        return local_step.are_finite(self._weights.bucket_gradients())

    def _label(self) -> str:
        return f"{type(self).__name__} with {type(self.compression).__name__}"

    def _check_not_averaged(self, call: str) -> None:
        if self._is_averaged:
            raise RuntimeError(f"call {call}() outside `with averaged_parameters()`")

    def _refuse_direct_step(self, *_: object) -> None:
        if not self._is_stepping:
            raise RuntimeError(
                f"step the {type(self).__name__}, not the optimizer inside it, "
                "or this rank would train alone"
            )


def _settle_at_exit(alive: weakref.ref[Scheme]) -> None:
    """A slower rank may still need this one's part of an exchange, as for a last checkpoint."""
    if (scheme := alive()) is not None:
        with contextlib.suppress(Exception):  # such as from a transport that has been shut down
            scheme._settle()


class _Statistics:
    """Shows a scheme to its method's `stats`. The state is in the scheme's own checkpoint."""

    def __init__(self, scheme: Scheme) -> None:
        self.stats = scheme.stats

    def snapshot(self) -> None:
        return None

    def match(self, unclaimed: list[Saved]) -> None:
        pass

    def restart(self) -> None:
        pass
