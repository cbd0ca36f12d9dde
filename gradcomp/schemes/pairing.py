"""Which methods a scheme can use, and how much their codecs lose."""

import torch

from gradcomp import ops
from gradcomp.methods import Method, PerLayer, RandomK, SignSGD, Threshold
from gradcomp.methods.base import check_method
from gradcomp.methods.coded import Coded
from gradcomp.methods.nesting import all_within
from gradcomp.methods.own_momentum import Temporal
from gradcomp.segments import Segments, Slot, State

Codec = Coded | RandomK

_PROBE = 256, 256


def check_keeps_values(method: Method, scheme: str) -> None:
    """A scheme sends weights or their changes, so a method must not treat them as gradients."""
    check_method(method)
    for part in all_within(method):
        name = type(part).__name__
        if not part.nests:
            reason = "it plans for gradients that leave during backward; name a method"
        elif isinstance(part, SignSGD):
            reason = "a vote has no magnitude; use ScaledSign"
        elif isinstance(part, Temporal) or getattr(part, "momentum", None):
            reason = "its momentum would come on top of the optimizer's; use a method with none"
        elif getattr(part, "clip_norm", None):
            reason = "clip_norm would clip the weights' changes; clip gradients before step()"
        else:
            continue
        raise ValueError(f"{scheme} cannot use this {name}: {reason}")


def codecs_for_neighbours(method: Method, scheme: str) -> list[Codec]:
    """Those within `method`. Raises ValueError if it has a part that needs all ranks at once."""
    check_keeps_values(method, scheme)
    codecs = []
    for part in all_within(method):
        name = type(part).__name__
        if isinstance(part, Threshold):
            raise ValueError(
                f"{scheme} cannot use {name}: a fixed quantum cannot keep up with the weights"
            )
        if isinstance(part, Codec):
            codecs.append(part)
        elif not (part.is_exact or isinstance(part, PerLayer)):
            raise ValueError(
                f"{scheme} cannot use {name}, which averages over all ranks at once; "
                "it takes a codec such as QSGD, ScaledSign or TopK"
            )
    return codecs


def codec_for(method: Method, slot: Slot, step: int) -> Codec | None:
    """None if this tensor goes dense in this step."""
    if slot.numel < max(1, method.min_numel) or step < method.warmup_steps:
        return None
    if isinstance(method, PerLayer):
        return codec_for(method.method_for(slot), slot, step)
    if isinstance(method, Codec) and method.route(slot) != method.exchange_small:
        return method
    return None


def lost_share(codec: Codec, with_residual: bool) -> float:
    """Of the squared norm of normal noise."""
    generator = torch.Generator("cpu").manual_seed(0)
    values = torch.randn(_PROBE, generator=generator, dtype=torch.float32, device="cpu")
    given = Segments.of([values])
    decoded, old, new = (Segments.of([torch.zeros_like(values)]) for _ in range(3))
    coder = codec.coder(given.layout)
    payload = values.new_empty(sum(coder.sizes(given.layout)), dtype=torch.uint8)
    coder.encode(given, ops.Feedback([1.0], State(old, new) if with_residual else None), 0, payload)
    coder.decode(payload, 1, decoded, 1, [1.0], values.new_zeros(1, dtype=torch.int32))
    return float((decoded.tensors[0] - values).square().sum() / values.square().sum())
