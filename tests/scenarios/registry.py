"""Collects scenarios by the ways in that they apply to."""

import functools


class Registry:
    def __init__(self):
        self.plain = {}  # by label, functions of a world
        self.for_every_method = []  # functions of a world and a method's name

    def scenario(self, *variants):
        """Registers the function once for each variant, which is its second argument."""

        def register(function):
            for variant in variants:
                label = f"{function.__name__}[{variant}]"
                self.plain[label] = functools.partial(_with_variant, function, variant)
            if not variants:
                self.plain[function.__name__] = function
            return function

        return register

    def every_method(self, function):
        self.for_every_method.append(function)
        return function


def _with_variant(function, variant, world):
    function(world, variant)


EVERYWHERE = Registry()
BEFORE_THE_STEP = Registry()  # where the optimizer exchanges, and not backward as in DDP
