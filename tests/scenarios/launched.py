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
    "delays|apart_from_the_rest|broadcast|groups|join_equals|behind|mean_gradient.*(DPSGD|3LC)"
    r"|in_flight\[(delayed|DCD)\]"
)
# These start many engines, or have 1,000 tensors.
SLOW = [
    promises.collectives_follow_buckets_not_tensors,
    promises.a_checkpoint_of_rank_0_or_another_world_keeps_only_the_step_count,
    promises.a_checkpoint_from_before_the_first_step_starts_again,
    promises.a_checkpoint_of_another_model_raises_on_every_rank,
    promises.checkpoints_from_different_steps_raise_on_every_rank,
    promises.ranks_that_differ_all_raise,
    promises.autocast_does_not_reach_the_codec,
]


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
    usual: the same, but training loops and the slow promises with one method of each kind.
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
            for label, entry in plain(registry).items():
                if re.search(BORNE_ON_BY_RANKS, label):
                    found[label] = entry
        return found
    names = METHODS if suite.startswith("all") else OF_EACH_KIND
    if suite.endswith("resumed"):
        return for_methods([training.resume_in_the_middle_of_warm_up], names)
    found = plain(COLLECTIVES) | plain(ON_ANY_TRANSPORT) | for_methods(SLOW, names)
    found |= for_methods([each for each in PROMISES if each not in SLOW], METHODS)
    found |= for_methods(PROMISES, ["OneBit-sharded"], prefix="average_: ")
    for registry in way_in(way).REGISTRIES:
        found |= for_methods(registry.for_every_method, names) | plain(registry)
    return found | for_methods([training.train_and_save], names)


def plain(registry):
    return {label: (function,) for label, function in registry.plain.items()}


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
