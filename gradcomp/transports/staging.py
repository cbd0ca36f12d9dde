"""For networks that cannot read a GPU's memory."""

import torch
from torch import Tensor


def on_host(payload: Tensor) -> Tensor:
    """A CPU tensor as it is, and any other as a finished copy in pinned memory."""
    return payload if payload.is_cpu else room_on_host(payload).copy_(payload)


def room_on_host(room: Tensor) -> Tensor:
    """As `on_host`, without the contents."""
    return room if room.is_cpu else torch.empty_like(room, device="cpu", pin_memory=True)
