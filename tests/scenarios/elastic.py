"""An elastic job that goes back to a commit, loses a worker and gains one. Each logs every step.

horovodrun ... python -m tests.scenarios.elastic FOLDER, where FOLDER/hosts lists the hosts.
"""

import json
import os
import sys
import time
import zlib
from pathlib import Path

import horovod.torch as hvd
import torch

import gradcomp
from tests.scenarios.models import Net, momentum_sgd, sparse
from tests.scenarios.world import local_state

RESTORE, DEATH, GROWTH, END = 5, 9, 12, 16  # steps; every fourth is committed


def digest(tensors):
    return zlib.crc32(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors))


def main(folder):
    torch.set_num_threads(1)
    hvd.init()
    model, metric, auto = Net(), sparse("TopK"), gradcomp.Auto()
    method = gradcomp.PerLayer(
        {"trunk.*": sparse("DGC", warmup_steps=14)}, sparse("PowerSGD", rank=1)
    )
    optimizer = hvd.DistributedOptimizer(
        momentum_sgd(model.parameters()), model.named_parameters(), method
    )
    log, restored = (folder / f"{os.getpid()}.jsonl").open("w"), []

    @hvd.elastic.run
    def train(state):
        while state.step < END:
            if state.step == GROWTH and hvd.size() == 2:
                (folder / "hosts").write_text("localhost:3\n")
                while True:
                    time.sleep(0.1)
                    state.check_host_updates()
            optimizer.zero_grad()
            model(hvd.rank(), state.step).backward()
            if state.step == DEATH and os.environ["HOROVOD_HOSTNAME"] == "127.0.0.1":
                os._exit(1)
            optimizer.step()
            averaged = model.trunk[0].weight.detach() * (hvd.rank() + 1)
            gradcomp.average_([averaged], metric)
            gradcomp.average_([averaged], auto)
            entry = {
                "step": state.step,
                "size": hvd.size(),
                "counted": [each.state_dict()["streams"][0]["steps"] for each in (method, metric)],
                "planned_for": [decision.facts.ranks for decision in auto.decisions()],
                "shared": digest([*model.parameters(), averaged]),
                "own": digest(local_state(method, "residual").values()),
            }
            print(json.dumps(entry), file=log, flush=True)
            if state.step == RESTORE and not restored:
                restored.append(state.step)
                state.restore()
                continue
            state.step += 1
            if state.step % 4 == 0:
                state.commit()

    train(hvd.elastic.TorchState(model, optimizer, step=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
