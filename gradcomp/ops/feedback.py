"""The arguments of the prologue that all encoders share."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradcomp.segments import Layout, Segments, State


@dataclass(frozen=True)
class Feedback:
    """What turns each gradient g into the value v that waits to be sent.

        g = gain * g
        u = beta * u + g,  then g = u, or g + beta * u with `nesterov`     (if there is momentum)
        v = residual + g                                                   (if there is a residual)

    The sequences have a value for each tensor.
    """

    gain: Sequence[float]
    residual: State | None = None
    momentum: State | None = None
    beta: Sequence[float] = ()
    nesterov: Sequence[bool] = ()

    def columns(
        self, gradients: Segments, needs_residual: bool = False
    ) -> dict[str, Sequence[float]]:
        """The kernel's arguments, after checking that the state fits `gradients`."""
        if needs_residual and self.residual is None:
            raise ValueError("this primitive needs a residual")
        layout = gradients.layout
        columns: dict[str, Sequence[float]] = {"gain": self.gain}
        if self.momentum:
            columns.update(beta=self.beta, nesterov=self.nesterov)
        for name, state in (("residual", self.residual), ("momentum", self.momentum)):
            if state is None:
                continue
            for side in state:
                check_state(name, side, layout)
            columns[name], columns[f"new_{name}"] = state.old.pointers, state.new.pointers
        return columns


def check_state(name: str, state: Segments, layout: Layout) -> None:
    found = state.layout.sizes, state.layout.device, state.dtype
    if found != (layout.sizes, layout.device, layout.state_dtype):
        raise ValueError(f"the {name} does not match the gradients")
