"""Finds objects that nothing handed to gradcomp refers to, such as a parameter's model."""

import gc
from typing import TypeVar

Kind = TypeVar("Kind")


def classes_of(root: type[Kind]) -> list[type[Kind]]:
    return [root, *(found for child in type.__subclasses__(root) for found in classes_of(child))]


def instances_of(root: type[Kind]) -> list[Kind]:
    """Each instance refers to its class. The search is too slow for every step."""
    classes = set(classes_of(root))
    holders = gc.get_referrers(*classes)
    # The class's own method order refers to it, so that is found unless gc.freeze() hides it.
    if not any(holder is root.__mro__ for holder in holders):
        gc.unfreeze()
        holders = gc.get_referrers(*classes)
        gc.collect()
        gc.freeze()
    return [holder for holder in holders if type(holder) in classes]
