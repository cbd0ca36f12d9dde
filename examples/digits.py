"""Trains a CNN on scikit-learn's handwritten digits, first dense and then with DGC.

Run it with `make demo`, or: horovodrun -np 8 --gloo python examples/digits.py
"""

import argparse

import horovod.torch as hvd
import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import gradcomp
from gradcomp.stats import format_bytes

BATCH = 128  # over all ranks
TEST_IMAGES = 360
RAMP = gradcomp.DGC().warmup_steps  # DGC's density falls to 0.1% over these first steps


def train(method: gradcomp.Method, steps: int) -> dict[str, str]:
    """Returns one column of the results."""
    torch.manual_seed(0)  # gives every rank the same split, weights and batches
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 1
    labels = torch.tensor(digits)
    order = torch.randperm(len(labels))
    test, training = order[:TEST_IMAGES], order[TEST_IMAGES:]

    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * 6 * 6, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(
        optimizer,
        named_parameters=model.named_parameters(),
        compression=method,  # the only line that gradcomp adds to a Horovod program
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    for step in trange(steps, desc=type(method).__name__, disable=hvd.rank() > 0, mininterval=1):
        if step == RAMP:
            ramp = method.stats()
        batch = training[torch.randperm(len(training))[:BATCH]]
        mine = batch[hvd.rank() :: hvd.size()]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[mine]), labels[mine]).backward()
        optimizer.step()
        schedule.step()

    accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
    total = method.stats()
    late_payload = (total.payload_bytes - ramp.payload_bytes) / (steps - RAMP)
    late_wire = (total.wire_bytes - ramp.wire_bytes) / (steps - RAMP)
    return {
        "Test accuracy": f"{accuracy:.1%}",
        "Payload, whole run": format_bytes(total.payload_bytes),
        "Payload a step, after the ramp": format_bytes(late_payload),
        "On the wire, whole run": format_bytes(total.wire_bytes),
        "On the wire a step, after the ramp": format_bytes(late_wire),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    if steps <= RAMP:
        parser.error(f"--steps must be more than the {RAMP} steps of DGC's ramp")

    hvd.init()
    torch.set_num_threads(1)  # the ranks share one machine
    dense = train(gradcomp.Dense(), steps)
    dgc = train(gradcomp.DGC(), steps)
    if hvd.rank() == 0:
        print(f"{hvd.size()} ranks, {steps} steps; bytes are for one rank")
        print(f"{'':34}{'Dense':>10}{'DGC':>10}")
        for row in dense:
            print(f"{row:34}{dense[row]:>10}{dgc[row]:>10}")


if __name__ == "__main__":
    main()
