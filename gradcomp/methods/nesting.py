"""What the methods that hold other methods share."""

from dataclasses import dataclass

from gradcomp.methods.base import Method
from gradcomp.protocol import Context, Exchange, Route


def check_inner(outer: Method, inner: object) -> None:
    name = type(outer).__name__
    if not isinstance(inner, Method):
        raise TypeError(f"{name} takes methods, such as gradcomp.DGC(), not {inner!r}")
    if inner.scaler is not None:
        raise ValueError(f"give scaler= to {name}, and not to the methods inside it")


@dataclass(frozen=True)
class Apart:
    """A route that shares buckets only with those of the same `inner` route."""

    outer: Route
    inner: Route

    def __call__(self, context: Context) -> Exchange:
        return self.outer(context)
