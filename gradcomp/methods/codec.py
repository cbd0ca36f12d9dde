"""The base for a method of your own, in plain torch."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcomp import ops
from gradcomp.methods.coded import Coded
from gradcomp.methods.coder import Coder
from gradcomp.methods.feedback import feedback_for
from gradcomp.ops.reference.common import accumulate, random_key, write
from gradcomp.protocol import Context
from gradcomp.segments import Layout, Segments

_ALIGNMENT = 8
_TYPICAL = 1 << 16  # elements

_Form = list[tuple[torch.Size, torch.dtype]]


class Codec(Coded):
    """A subclass writes `encode` and `decode` for one tensor. Error feedback, loss scaling,
    overflows, buckets, both exchanges and checkpoints come with the class.
    """

    error_feedback = True

    @abstractmethod
    def encode(self, values: Tensor, generator: torch.Generator) -> Tensor | Sequence[Tensor]:
        """What to send for flat, finite `values`, which are float32 or float64.

        Shapes and types may depend on the length and type of `values`, but not on their contents.
        """

    @abstractmethod
    def decode(self, parts: Sequence[Tensor], numel: int) -> Tensor:
        """The flat values that `parts` stand for, with the same bits on every rank."""

    def feedback(self, context: Context) -> tuple[ops.Feedback, Sequence[float]]:
        return feedback_for(context, residual=self.error_feedback)  # always without the loss scale

    def coder(self, layout: Layout) -> Coder:
        return layout.derived(self._coder)

    def _coder(self, layout: Layout) -> "_InTorch":
        return _InTorch(layout, self)


class _InTorch(Coder):
    """A tensor's part is a flag for an overflow, then the codec's tensors, each padded."""

    def __init__(self, layout: Layout, codec: Codec) -> None:
        self._codec, self._dtype, self._device = codec, layout.state_dtype, layout.device
        self._forms: dict[int, _Form] = {}

    @property
    def bits(self) -> float:
        return 8 * self.size(_TYPICAL) / _TYPICAL

    def sizes(self, layout: Layout) -> Sequence[int]:
        return list(map(self.size, layout.sizes))

    def size(self, numel: int) -> int:
        return sum(_padded_sizes(self._form(numel)))

    def encode(self, tensors: Segments, feedback: ops.Feedback, key: int, payload: Tensor) -> None:
        layout = tensors.layout
        places = payload.zero_().split(list(self.sizes(layout)))
        for i, (waiting, residual, _) in enumerate(accumulate(tensors, feedback)):
            parts = self._encode(waiting.nan_to_num(0, 0, 0), random_key(key, layout.keys[i]))
            parts.insert(0, waiting.isfinite().all().byte())
            if _form_of(parts) != self._form(len(waiting)):
                raise ValueError(
                    f"{type(self._codec).__name__}.encode gave {_form_of(parts)[1:]} for "
                    f"{layout.names[i]!r}, but {self._form(len(waiting))[1:]} for other values of "
                    "that length; shapes and types must not depend on the values"
                )
            for place, part in zip(self._parts(places[i], len(waiting)), parts):
                place.copy_(part)
            if residual is not None:
                residual.copy_(waiting - self._decode(places[i], len(waiting)))

    def decode(
        self,
        payloads: Tensor,
        peers: int,
        output: Segments,
        divisor: float,
        scale: Sequence[float],
        status: Tensor,
    ) -> None:
        sizes = list(self.sizes(output.layout))
        places = [payload.split(sizes) for payload in payloads.tensor_split(peers)]
        for i, tensor in enumerate(output.flat()):
            total = torch.zeros_like(tensor, dtype=self._dtype)
            for theirs in places:
                total += self._decode(theirs[i], len(tensor)) * (scale[i] / divisor)
            write(tensor, total, status)

    def _encode(self, values: Tensor, seed: int) -> list[Tensor]:
        parts = self._codec.encode(values, torch.Generator(self._device).manual_seed(seed))
        parts = [parts] if isinstance(parts, Tensor) else parts
        if not isinstance(parts, Sequence) or not all(isinstance(each, Tensor) for each in parts):
            raise TypeError(f"{type(self._codec).__name__}.encode must return tensors")
        return list(parts)

    def _decode(self, place: Tensor, numel: int) -> Tensor:
        finite, *parts = self._parts(place.clone(), numel)  # the codec may work in place
        values = self._codec.decode(parts, numel)
        if not isinstance(values, Tensor) or values.shape != (numel,):
            raise ValueError(f"{type(self._codec).__name__}.decode must return {numel} flat values")
        return values.to(self._dtype).where(finite.bool(), torch.nan)

    def _form(self, numel: int) -> _Form:
        if numel not in self._forms:
            probe = torch.linspace(-1, 2, numel, dtype=self._dtype, device=self._device)
            self._forms[numel] = [(torch.Size(), torch.uint8), *_form_of(self._encode(probe, 0))]
        return self._forms[numel]

    def _parts(self, place: Tensor, numel: int) -> list[Tensor]:
        form = self._form(numel)
        pairs = zip(place.split(_padded_sizes(form)), form)
        return [data.view(dtype)[: shape.numel()].view(shape) for data, (shape, dtype) in pairs]


def _form_of(parts: Sequence[Tensor]) -> _Form:
    return [(part.shape, part.dtype) for part in parts]


def _padded_sizes(form: _Form) -> list[int]:
    return [-(-shape.numel() * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for shape, dtype in form]
