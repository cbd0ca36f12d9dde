"""Reads the command line."""

import argparse
import sys
from collections.abc import Sequence

from gradcomp.cli import CommandError
from gradcomp.cli.compare import command
from gradcomp.cli.doctor import doctor
from gradcomp.cli.install import install_horovod
from gradcomp.cli.recipe import VERSION


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gradcomp")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Say what is available here, and how to get the rest."
    commands.add_parser("doctor", help=about, description=about)
    about = "Predict every method's bytes, memory and step time, for a model and a link."
    command.add_options(commands.add_parser("compare", help=about, description=about))
    about = f"Build Horovod {VERSION} for the installed torch, and install it."
    install = commands.add_parser("install-horovod", help=about, description=about)
    install.add_argument("--no-cuda", action="store_true", help="build without CUDA and NCCL")
    install.add_argument(
        "--rebuild", action="store_true", help="ignore the installed Horovod and the cache"
    )
    arguments = parser.parse_args(argv)

    try:
        if arguments.command == "doctor":
            doctor()
        elif arguments.command == "compare":
            command.compare(arguments)
        else:
            install_horovod(cuda=not arguments.no_cuda, rebuild=arguments.rebuild)
    except (CommandError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
