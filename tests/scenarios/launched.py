"""Runs a suite on one Horovod rank, and logs each scenario's result as a line of JSON.

horovodrun ... python -m tests.scenarios.launched SUITE FOLDER [PART OF A LABEL]
"""

import faulthandler
import json
import os
import sys
import traceback
from pathlib import Path

import horovod.torch as hvd
import pytest
import torch

import gradcomp
from tests.scenarios import training
from tests.scenarios.promises import PROMISES
from tests.scenarios.world import METHODS, World

SECONDS_A_SCENARIO = 120


# Between them these use every kind of round. They also run where a launch is slower.
OF_EACH_KIND = ["DGC", "PowerSGD", "Threshold-sharded"]


def for_methods(functions, kind, names=METHODS):
    return {
        f"{function.__name__}[{name}-{kind.__name__}]": (kind, function, name)
        for function in functions
        for name in names
        if name not in getattr(function, "exempt", ())
    }


def main_suite(names):
    return {
        **for_methods([*PROMISES, *training.FOR_EVERY_METHOD], training.OptimizerWorld, names),
        **for_methods(PROMISES, World, ["OneBit-sharded"]),
        **{label: (training.OptimizerWorld, f) for label, f in training.SCENARIOS.items()},
        **for_methods([training.train_and_save], World, names),
    }


SUITES = {
    "all": main_suite(METHODS),
    "kinds": main_suite(OF_EACH_KIND),
    "all-resumed": for_methods([training.resume_in_the_middle_of_warm_up], World),
    "kinds-resumed": for_methods([training.resume_in_the_middle_of_warm_up], World, OF_EACH_KIND),
    "alone": for_methods([training.one_rank_trains_as_if_alone], World),
}


def main(suite, folder, only=""):
    torch.set_num_threads(1)
    size = int(os.environ.get("HOROVOD_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])
    outer_ranks = hvd.ProcessSet([0, size - 1])
    hvd.init(process_sets=[outer_ranks] if size > 2 else [])
    with Path(folder, f"{suite}-{hvd.rank()}.jsonl").open("w") as log:
        for label, (kind, function, *arguments) in SUITES[suite].items():
            if only not in label:
                continue
            faulthandler.dump_traceback_later(SECONDS_A_SCENARIO, exit=True)
            world = kind(gradcomp.transports.running())
            world.folder, world.outer_ranks = Path(folder), outer_ranks
            world.methods = OF_EACH_KIND if suite == "kinds" else METHODS
            failure = None
            try:
                function(world, *arguments)
            except (Exception, pytest.fail.Exception):
                failure = traceback.format_exc()
            print(json.dumps([label, failure]), file=log, flush=True)
    hvd.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
