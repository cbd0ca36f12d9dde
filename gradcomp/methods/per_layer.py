"""Different methods for different tensors."""

from __future__ import annotations

import copy
import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from gradcomp.methods.base import Method, Options
from gradcomp.methods.dense import Dense
from gradcomp.methods.nesting import Apart, check_inner
from gradcomp.protocol import Context, Exchange, Route
from gradcomp.segments import Slot

if TYPE_CHECKING:
    from typing_extensions import Unpack


Pattern = (
    str | re.Pattern[str] | range | tuple[int | None, ...] | Callable[[str, torch.Size], object]
)


class PerLayer(Method):
    """Gives each tensor the method of the first rule that matches it.

    Args:
        rules: A dict, or pairs, from pattern to method. A pattern is a name with the shell's
            wildcards, a compiled regular expression to search names for, a `range` of element
            counts, a shape in which None is any length, or a function of name and shape.
        default: For the other tensors. None is `Dense()`.
    """

    needs_shapes = pipelines = True

    def __init__(
        self,
        rules: Mapping[Pattern, Method] | Iterable[tuple[Pattern, Method]],
        default: Method | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(rules, Iterable):
            raise TypeError(f"rules must be a dict or a list of (pattern, method), not {rules!r}")
        pairs = list(map(_checked, rules.items() if isinstance(rules, Mapping) else rules))
        self._patterns = [pattern for pattern, _ in pairs]
        self._methods = [method for _, method in pairs] + [Dense() if default is None else default]
        for method in self._methods:
            check_inner(self, method)
        self._matched: set[int] = set()
        options.setdefault("min_numel", 0)
        super().__init__(**options)

    def settings(self) -> dict[str, float | str | None]:
        rules = zip(map(_describe, self._patterns), self._methods)
        listed = ", ".join(f"{pattern}: {method}" for pattern, method in rules)
        return {"rules": listed, "default": repr(self._methods[-1]), **super().settings()}

    def inner_methods(self) -> Sequence[Method]:
        return self._methods

    def survey(self, slots: Sequence[Slot]) -> dict[str, object]:
        chosen = list(map(self._rule_for, slots))
        self._matched.update(chosen)
        for number, pattern in enumerate(self._patterns):
            if number in self._matched:
                continue
            if any(_matches(pattern, slot) for slot in slots):
                cause = "matches only tensors that earlier rules take"
            else:
                some = ", ".join(f"{slot.name!r} {tuple(slot.shape)}" for slot in slots[:3])
                cause = f"matches none of the {len(slots)} tensors, which begin {some}"
            raise ValueError(f"PerLayer's rule {_describe(pattern)} {cause}")
        found: dict[str, object] = {}
        for number, method in enumerate(self._methods):
            theirs = [slot for slot, rule in zip(slots, chosen) if rule == number]
            inner = method.survey(theirs) if theirs else {}
            for slot in theirs:
                key = f"the rule for {slot.name!r}"
                found[key] = (number, inner[key]) if key in inner else number
        return found

    def route(self, slot: Slot) -> Route:
        return Apart(super().route(slot), self.method_for(slot).route(slot))

    def is_inseparable(self, slot: Slot) -> bool:
        return self.method_for(slot).is_inseparable(slot)

    def compensated(self) -> Method:
        twin = copy.copy(self)
        twin._methods = [method.compensated() for method in self._methods]
        return twin

    def exchange(self, context: Context) -> Exchange:
        slot = context.gradients.layout.slots[0]
        return self.method_for(slot).route(slot)(context)

    @property
    def overlaps(self) -> bool:
        return all(method.overlaps for method in self._methods)

    def prepare(self, contexts: Sequence[Context]) -> None:
        owners = [self.method_for(context.gradients.layout.slots[0]) for context in contexts]
        for method in {id(owner): owner for owner in owners}.values():
            if not method.overlaps:
                method.prepare([each for each, owner in zip(contexts, owners) if owner is method])

    def _rule_for(self, slot: Slot) -> int:
        matching = (i for i, pattern in enumerate(self._patterns) if _matches(pattern, slot))
        return next(matching, len(self._patterns))

    def method_for(self, slot: Slot) -> Method:
        return self._methods[self._rule_for(slot)]


def _checked(rule: object) -> tuple[Pattern, Method]:
    if not isinstance(rule, tuple | list) or len(rule) != 2:
        raise TypeError(f"each of the rules must be (pattern, method), not {rule!r}")
    pattern, method = rule
    if isinstance(pattern, tuple | list):
        if all(length is None or (type(length) is int and length >= 0) for length in pattern):
            return tuple(pattern), method
    elif isinstance(pattern, str | re.Pattern | range) or (
        callable(pattern) and not isinstance(pattern, type)
    ):
        return pattern, method
    raise TypeError(
        "a rule's pattern must be a name such as '*.bias', a compiled regular expression, a range "
        f"of sizes, a shape such as (None, 768), or a function of name and shape, not {pattern!r}"
    )


def _matches(pattern: Pattern, slot: Slot) -> bool:
    if isinstance(pattern, str):
        return slot.name == pattern or fnmatch.fnmatchcase(slot.name, pattern)
    if isinstance(pattern, re.Pattern):
        return pattern.search(slot.name) is not None
    if isinstance(pattern, range):
        return slot.numel in pattern
    if isinstance(pattern, tuple):
        fits = (wanted in (None, length) for wanted, length in zip(pattern, slot.shape))
        return len(pattern) == len(slot.shape) and all(fits)
    return bool(pattern(slot.name, slot.shape))


def _describe(pattern: Pattern) -> str:
    """Without an address, which would differ between ranks."""
    return (
        getattr(pattern, "__name__", type(pattern).__name__) if callable(pattern) else repr(pattern)
    )
