"""GradiVeQ (Yu et al., 2018)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradcomp import ops
from gradcomp.methods import arguments
from gradcomp.methods.base import Method, Options
from gradcomp.methods.nesting import Apart
from gradcomp.methods.qsgd import QSGD
from gradcomp.ops import lowrank
from gradcomp.protocol import AllReduce, Context, Exchange, Route
from gradcomp.segments import Layout, Segments, Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The state is a hundred slices, and so few samples say little about longer ones.
_LONGEST_SLICE = 1 << 15
_SAMPLES, _VECTORS = 0, 1  # the two counts that say what a tensor's state holds


class GradiVeQ(Method):
    """Learns a basis for each convolution from recent gradients, and sends only the coefficients.

    Other tensors, and all while it takes samples, go by 4-bit QSGD.

    Args:
        sampling_steps: The steps that give a basis its samples.
        projecting_steps: The steps for which that basis is then used.
        tolerance: The share of the samples' variance that the basis may leave out.
        seed: Chooses QSGD's random draws.
    """

    needs_shapes = True

    def __init__(
        self,
        sampling_steps: int = 100,
        projecting_steps: int = 400,
        tolerance: float = 0.01,
        *,
        seed: int = 0,
        **options: Unpack[Options],
    ) -> None:
        self.sampling_steps = arguments.count("sampling_steps", sampling_steps, least=2)
        self.projecting_steps = arguments.count("projecting_steps", projecting_steps, least=1)
        self.tolerance = arguments.number("tolerance", tolerance, lambda x: 0 <= x < 1, "in [0, 1)")
        self._quantizer = QSGD(seed=seed)
        options.setdefault("warmup_steps", 2500)
        super().__init__(**options)

    def settings(self) -> dict[str, float | str | None]:
        return {**super().settings(), "seed": self._quantizer.seed}

    def route(self, slot: Slot) -> Route:
        return Apart(super().route(slot), self._projects(slot))

    def exchange(self, context: Context) -> Exchange:
        layout = context.gradients.layout
        if not self._projects(layout.slots[0]):
            yield from self._quantizer.exchange(context)
            return
        turn = (context.step - self.warmup_steps) % (self.sampling_steps + self.projecting_steps)
        written = turn <= self.sampling_steps
        rows, counts = (
            context.state(piece, pieces, scaled=False, written=written)
            for piece, pieces in zip(
                ("slices", "counts"), layout.derived(_of_state, self.sampling_steps)
            )
        )
        if turn < self.sampling_steps:
            yield from self._quantizer.exchange(context)
            torch._foreach_copy_(rows.new.tensors, rows.old.tensors)
            for gradient, samples, before, after in zip(
                context.gradients.tensors, rows.new.tensors, counts.old.tensors, counts.new.tensors
            ):
                samples[turn].copy_(_slices(gradient)[0]).div_(context.loss_scale())
                # A tensor that has missed a step gets no basis, and goes dense until the next.
                after.zero_()[_SAMPLES] = (before[_SAMPLES] == turn) * (turn + 1) if turn else 1
        elif written:
            yield from self._learn(context, rows.old, counts.old, rows.new, counts.new)
            yield from _project(context, rows.new, counts.new)
        else:
            yield from _project(context, rows.old, counts.old)

    def _projects(self, slot: Slot) -> bool:
        slices = slot.shape[2] if len(slot.shape) == 4 else 0
        return slices > 1 and self.sampling_steps < slot.numel // slices <= _LONGEST_SLICE

    def _learn(
        self,
        context: Context,
        samples: Segments,
        taken: Segments,
        bases: Segments,
        counts: Segments,
    ) -> Exchange:
        """Ranks could differ in a decomposition's bits, so one says how to mix the samples."""
        layout, steps = samples.layout, self.sampling_steps
        mixes = torch.zeros(len(layout), steps, steps, dtype=layout.dtype, device=layout.device)
        for mix, rows, count in zip(mixes, samples.tensors, taken.tensors):
            if context.rank == 0 and count[_SAMPLES] == steps and rows.any():
                _mix_for_components(rows, self.tolerance, mix)
        mixes = yield AllReduce(mixes.flatten(), followed=True)
        for mix, rows, basis, count in zip(
            mixes.view(-1, steps, steps), samples.tensors, bases.tensors, counts.tensors
        ):
            count.zero_()[_VECTORS] = mix.any(1).sum()
            _combine(mix.t().contiguous(), rows, basis, 1, context.status)
            lowrank.orthonormalise(basis.view(-1), Segments.of([basis]).layout)


def _of_state(layout: Layout, samples: int) -> tuple[Layout, Layout]:
    rows, counts = [], []
    for slot in layout.slots:
        shape = torch.Size((samples, slot.numel // slot.shape[2]))
        rows.append(Slot(slot.name, shape, layout.state_dtype, slot.device))
        # Longer than it need be, so that a checkpoint with other samples loses both pieces.
        counts.append(Slot(slot.name, shape[:1], torch.int32, slot.device))
    return Layout(rows), Layout(counts)


def _slices(gradient: Tensor) -> Tensor:
    """One for each row of the kernel."""
    return gradient.movedim(2, 0).flatten(1)


def _mix_for_components(samples: Tensor, tolerance: float, mix: Tensor) -> None:
    """Fills the first rows of `mix` with what makes the samples' mean and principal components."""
    centred = samples.double() / samples.abs().amax()
    centred -= centred.mean(0)
    variances, vectors = (each.flip(-1) for each in torch.linalg.eigh(centred @ centred.t()))
    earlier = variances.cumsum(0) - variances
    count = int((earlier[:-1] < (1 - tolerance) * variances.sum()).sum())
    mix[0], mix[1 : count + 1] = 1 / len(mix), vectors.t()[:count]


def _project(context: Context, bases: Segments, counts: Segments) -> Exchange:
    gradients, dtype = context.gradients.tensors, bases.dtype
    lengths = torch.stack(counts.tensors)[:, _VECTORS].tolist()
    used = [basis[:length] for basis, length in zip(bases.tensors, lengths)]
    slices = (_slices(gradient).to(dtype) for gradient in gradients)
    parts = [basis @ each.t() if len(basis) else each for basis, each in zip(used, slices)]
    flat = torch.cat([part.flatten() for part in parts]).mul_(context.gain)
    flat = yield AllReduce(flat, [part.nbytes for part in parts])
    for gradient, basis, total in zip(gradients, used, flat.split([p.numel() for p in parts])):
        result = gradient.new_empty(gradient.movedim(2, 0).shape)
        if len(basis):
            _combine(total, basis, result, context.divisor, context.status)
        else:
            mean = (total / context.divisor).to(result.dtype)
            ops.unflatten(mean, Segments.of([result]), 1, context.status)
        gradient.copy_(result.movedim(0, 2))


def _combine(weights: Tensor, rows: Tensor, result: Tensor, divisor: int, status: Tensor) -> None:
    """result = weightsᵀ · rows / divisor, with the same bits on every rank."""
    factors = lowrank.Factors(len(rows), weights.flatten(), rows.flatten())
    lowrank.reconstruct(factors, Segments.of([result]), divisor, [1.0], status)
