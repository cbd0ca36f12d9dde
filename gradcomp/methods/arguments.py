"""Checks for constructors, so that a wrong argument raises where it is given."""

from collections.abc import Callable
from numbers import Integral, Real


def count(name: str, value: object, least: int = 0, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if most is not None and int(value) > most:
        raise ValueError(f"{name} must be at most {most}, not {value}")
    return int(value)


def number(name: str, value: object, allowed: Callable[[float], bool], expected: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not allowed(float(value)):
        raise ValueError(f"{name} must be {expected}, not {value}")
    return float(value)


def density(value: object) -> float:
    return number("density", value, lambda x: 0 < x <= 1, "above 0 and at most 1 (0.01 is 1%)")


def momentum(value: object) -> float | None:
    return None if value is None else number("momentum", value, lambda x: 0 <= x < 1, "in [0, 1)")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value
