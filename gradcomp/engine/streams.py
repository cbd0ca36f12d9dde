"""Keeps a step in order when its gradients come from several CUDA streams."""

from collections.abc import Iterable

import torch


class Streams:
    """A gradient's hook runs on the stream that made it, and so does any bucket that it starts."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._seen: dict[torch.device, set[torch.cuda.Stream]] = {
            device: set() for device in devices if device.type == "cuda"
        }

    def join(self) -> None:
        """Makes the current streams wait for all that were current at an earlier call."""
        for device, seen in self._seen.items():
            current = torch.cuda.current_stream(device)
            seen.add(current)
            for other in seen - {current}:
                current.wait_stream(other)
