"""Runs pip with its output in a log, and shows only how far it has come."""

import re
import shlex
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from gradcomp.cli import CommandError

_PERCENT = re.compile(r"\s*\[ *(\d+)%\]")  # how CMake's makefiles begin each step
_COMPILER_ERROR = re.compile(r"\berror\b ?:|CMake Error")
_TAIL_LINES = 25
_BAR_WIDTH = 30


class Progress:
    """A bar on a terminal. Elsewhere a line, and one more for each quarter done."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._percent = 0
        self._terminal = sys.stdout.isatty()
        print(title, end="" if self._terminal else "\n", flush=True)

    def advance(self, percent: int) -> None:
        if percent <= self._percent:  # parallel jobs report out of order
            return
        if self._terminal:
            bar = "#" * (percent * _BAR_WIDTH // 100)
            print(f"\r{self._title} [{bar:<{_BAR_WIDTH}}] {percent}%", end="", flush=True)
        elif percent // 25 > self._percent // 25:
            print(f"  {percent}%", flush=True)
        self._percent = percent

    def close(self) -> None:
        if self._terminal:
            print()


def run_pip(
    title: str, log: Path, *arguments: str | Path, environment: Mapping[str, str] | None = None
) -> None:
    """Appends to the log. Raises with the end of the output if pip fails."""
    command = [sys.executable, "-m", "pip", "--no-input", *map(str, arguments)]
    tail: deque[str] = deque(maxlen=_TAIL_LINES)
    first_error = None
    progress = Progress(title)
    try:
        with (
            log.open("a", buffering=1, encoding="utf-8") as file,
            subprocess.Popen(
                command,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as process,
        ):
            assert process.stdout is not None
            file.write(f"$ {shlex.join(command)}\n")
            for line in process.stdout:
                file.write(line)
                tail.append(line)
                if match := _PERCENT.match(line):
                    progress.advance(int(match[1]))
                elif first_error is None and _COMPILER_ERROR.search(line):
                    first_error = line
    finally:
        progress.close()
    if process.returncode != 0:
        # A traceback from setuptools usually pushes the cause out of the tail.
        cause = f"{first_error}  ...\n" if first_error and first_error not in tail else ""
        raise CommandError(f"{title} failed:\n\n{cause}{''.join(tail)}\nThe full log is {log}")
