"""The command's options, and its course."""

import argparse
import dataclasses
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from gradcomp.cli import CommandError
from gradcomp.cli.compare import ranks, report, rows, workload
from gradcomp.engine import gather_json
from gradcomp.engine.meter import Meter
from gradcomp.planning import units
from gradcomp.planning.link import USUAL_LATENCY, Link, measure_link
from gradcomp.transports import Transport

Value = TypeVar("Value")

_USUAL_RANKS, _MOST_RANKS = 8, 1024
_PROJECTED_RANKS = 8, 64, _MOST_RANKS
_PLOT_TYPES = ".png", ".svg", ".pdf", ".jpg"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        help="module:factory or file.py:factory, which returns a model, (model, inputs) or "
        "(model, inputs, optimizer)",
    )
    add(
        "--bandwidth",
        type=_explained(units.bits_a_second),
        help="such as 1Gbit, '100 Mbps' or 125MB/s; under a launcher it is measured",
    )
    add(
        "--latency",
        type=_explained(lambda text: units.seconds(text, "latency")),
        help="the round trip, as ping gives it, such as 20ms; by default measured, or else 0.1ms",
    )
    add(
        "--ranks",
        "--world-size",
        type=_explained(_ranks),
        help=f"from 2 to {_MOST_RANKS}; by default the launcher's, or else {_USUAL_RANKS}",
    )
    add("--input", type=_explained(_shape), help="one rank's random batch, such as 32x3x224x224")
    add(
        "--optimizer",
        type=lambda text: text.lower().removesuffix("w"),
        choices=["sgd", "adam"],
        help="by default the factory's, or else SGD with momentum",
    )
    add("--device", type=_explained(_device), help="by default cuda if there is one")
    add("--methods", nargs="*", metavar="NAME", help="only these, beside Dense, FP16 and Auto")
    add("--json", type=Path, default=Path("gradcomp-compare.json"), help="default: %(default)s")
    add("--plot", type=Path, default=Path("gradcomp-compare.png"), help="default: %(default)s")


def compare(options: argparse.Namespace) -> None:
    names = _chosen(options.methods)
    if options.plot.suffix.lower() not in _PLOT_TYPES:
        raise CommandError(f"--plot must end in one of {', '.join(_PLOT_TYPES)}")
    device = ranks.own_device(options.device)
    with ranks.joined(device) as transport:
        if transport.size == 1 and options.bandwidth is None:
            raise CommandError(
                "give --bandwidth, such as 1Gbit, or measure it by starting this command with "
                "torchrun, mpirun or horovodrun"
            )
        # Every rank does all of it, so that those on one machine slow each other as in training.
        load = _prepare(options, device, transport)
        comparison = _compared(options, names, load, transport)
        gather_json(transport, "no rank leaves before the others")
        if transport.rank == 0:
            _publish(comparison, options.json, options.plot)


def _prepare(
    options: argparse.Namespace, device: torch.device, transport: Transport
) -> workload.Workload:
    """If one rank fails then all do, or the others would wait for it."""
    problem = None
    try:
        for path in (options.json, options.plot) if transport.rank == 0 else ():
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                raise CommandError(f"{path} is a folder; name a file")
        load = workload.load(options.model, options.input, options.optimizer, device)
    except (CommandError, OSError) as error:
        problem = str(error)
    for rank, theirs in enumerate(gather_json(transport, problem)):
        if theirs is not None:
            raise CommandError(theirs if transport.size == 1 else f"on rank {rank}, {theirs}")
    return load


def _compared(
    options: argparse.Namespace,
    names: Sequence[str],
    load: workload.Workload,
    transport: Transport,
) -> report.Comparison:
    device = load.slots[0].device
    size = options.ranks or (transport.size if transport.size > 1 else _USUAL_RANKS)
    if options.bandwidth is None:
        link = measure_link(transport, device, Meter())
    else:
        link = Link(options.bandwidth, USUAL_LATENCY)
    if options.latency is not None:
        origin = "the first measured and the second given" if link.measured else link.origin
        link = dataclasses.replace(link, latency=options.latency, origin=origin)

    decision = rows.decision_for(load, link, size)
    found = [rows.row_for("Auto", decision.method(), load, link, size)]
    for name in names:
        try:
            found.append(rows.row_for(name, rows.method_for(name, load), load, link, size))
        except ValueError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    return report.Comparison(
        model=options.model,
        parameters=sum(slot.numel for slot in load.slots),
        device=str(device),
        ranks=size,
        link=link,
        is_projection=not link.measured or size != transport.size,
        pace=load.pace,
        rows=sorted(found, key=lambda row: row.step_seconds),
        decision=decision,
        projections=[rows.decision_for(load, link, n) for n in _PROJECTED_RANKS if n > size],
    )


def _publish(comparison: report.Comparison, json: Path, plot: Path) -> None:
    print(report.as_text(comparison), end="\n\n")
    report.write_json(comparison, json)
    if importlib.util.find_spec("matplotlib") is None:
        print(f"Wrote {json}. For the plot, run: pip install matplotlib")
    else:
        report.write_plot(comparison, plot)
        print(f"Wrote {json} and {plot}.")


def _chosen(asked: Sequence[str] | None) -> list[str]:
    if asked is None:
        return list(rows.METHODS)
    wanted = {part.strip().lower() for each in asked for part in each.split(",")} - {"", "auto"}
    if unknown := wanted - set(map(str.lower, rows.METHODS)):
        raise CommandError(f"no method {min(unknown)!r}; there are {', '.join(rows.METHODS)}")
    return [name for name in rows.METHODS if name.lower() in {"dense", "fp16", *wanted}]


def _explained(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """argparse would put words of its own in place of a ValueError's."""

    def parsed(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parsed


def _ranks(text: str) -> int:
    digits = re.sub(r"(?<=\d)[,_](?=\d{3}$)", "", text.strip())
    if not (digits.isdecimal() and 2 <= int(digits) <= _MOST_RANKS):
        raise ValueError(f"there must be from 2 to {_MOST_RANKS} ranks, not {text!r}")
    return int(digits)


def _shape(text: str) -> list[int]:
    lengths = re.split(r"\s*[,xX*\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip("()[], "))
    if not all(length.isdecimal() and int(length) for length in lengths):
        raise ValueError(f"the input must be a shape such as 32x3x224x224, not {text!r}")
    return list(map(int, lengths))


def _device(text: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text.lower()):
        raise ValueError(f"the device must be cpu, cuda or cuda:N, not {text!r}")
    return torch.device(text.lower())
