"""Runs a suite on one rank, and logs each scenario's result as a line of JSON.

LAUNCHER ... python -m tests.scenarios.launched WAY SUITE FOLDER [PART OF A LABEL]
"""

import faulthandler
import importlib
import json
import re
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch

import gradcomp
from tests.scenarios import promises, training
from tests.scenarios.collectives import COLLECTIVES
from tests.scenarios.promises import PROMISES
from tests.scenarios.schemes import ON_ANY_TRANSPORT
from tests.scenarios.world import METHODS, World

SECONDS_A_SCENARIO = 120

# Between them these use every kind of round. They also run where a launch is slower.
OF_EACH_KIND = ["DGC", "PowerSGD", "Threshold-sharded", "Hierarchical"]
SCHEMES_OF_EACH_KIND = r"\[(delayed|DPSGD)\]|PowerSGD|3LC|differ|behind"
AMONG_MANY = [
    promises.replicas_agree,
    promises.nothing_leaks,
    promises.a_step_with_an_overflow_never_happened,
    promises.awkward_shapes_give_the_right_mean,
    promises.each_gradient_keeps_its_type,
    promises.ranks_that_differ_all_raise,
    training.a_parameter_that_no_rank_uses_stays_put,
]
BORNE_ON_BY_RANKS = (
    "delays|apart_from_the_rest|broadcast|groups|join_equals|mean_gradient.*3LC"
    r"|mean_gradient\[delayed\]|timing.*PowerSGD"
)
# In a "usual" suite every method meets these, and one of each kind meets the other promises.
FOR_ALL_METHODS = [promises.replicas_agree, promises.nothing_leaks]


def for_methods(functions, names, prefix=""):
    return {
        f"{prefix}{function.__name__}[{name}]": (function, name)
        for function in functions
        for name in names
        if name not in getattr(function, "exempt", ())
    }


def way_in(way):
    """Its `connect()` gives the class of its worlds."""
    return importlib.import_module(f"tests.scenarios.on_{way}")


def scenarios(way, suite):
    """By label: a function of a world, and its other arguments.

    all: every scenario, with every method.
    usual: the same, but training loops, schemes and most promises with one method of each kind.
    many: what the number of ranks bears on.
    own: what only this way in has.
    """
    if suite == "alone":
        return for_methods([way_in(way).one_rank_trains_as_if_alone], METHODS)
    if suite == "own":
        return plain(way_in(way).OWN)
    if suite == "many":
        found = plain(COLLECTIVES) | for_methods(AMONG_MANY, OF_EACH_KIND)
        for registry in [*way_in(way).REGISTRIES, ON_ANY_TRANSPORT]:
            found |= plain(registry, BORNE_ON_BY_RANKS)
        return found
    names = METHODS if suite.startswith("all") else OF_EACH_KIND
    if suite.endswith("resumed"):
        return for_methods([training.resume_in_the_middle_of_warm_up], names)
    found = plain(COLLECTIVES) | for_methods(PROMISES, names)
    found |= for_methods(FOR_ALL_METHODS, METHODS)
    found |= plain(ON_ANY_TRANSPORT, "" if suite == "all" else SCHEMES_OF_EACH_KIND)
    found |= for_methods(PROMISES, ["OneBit-sharded"], prefix="average_: ")
    for registry in way_in(way).REGISTRIES:
        found |= for_methods(registry.for_every_method, names) | plain(registry)
    return found | for_methods([training.train_and_save], names)


def plain(registry, pattern=""):
    return {label: (each,) for label, each in registry.plain.items() if re.search(pattern, label)}


def main(way, suite, folder, only=""):
    torch.set_num_threads(1)
    if way != "horovod":
        sys.modules["horovod"] = None  # as if it were not installed
    kind, transport = way_in(way).connect(), gradcomp.transports.running()
    with Path(folder, f"{suite}-{transport.rank}.jsonl").open("w") as log:
        for label, (function, *arguments) in scenarios(way, suite).items():
            if only not in label:
                continue
            faulthandler.dump_traceback_later(SECONDS_A_SCENARIO, exit=True)
            world = (World if label.startswith("average_") else kind)(gradcomp.transports.running())
            world.folder = Path(folder)
            world.methods = METHODS if suite == "all" else OF_EACH_KIND
            failure, start = None, time.monotonic()
            try:
                function(world, *arguments)
            except (Exception, pytest.fail.Exception):
                failure = traceback.format_exc()
            print(json.dumps([label, failure, time.monotonic() - start]), file=log, flush=True)
    World(transport).gather("no rank leaves before the others")


if __name__ == "__main__":
    main(*sys.argv[1:])
