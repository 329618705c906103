"""Helpers that run the commands through their entry points."""

import contextlib
import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from psd_torch.cli import main

ROOT = Path(__file__).parents[1]
BIN_DIRECTORY = Path(sys.executable).parent
QUICK_LOGGED_OVERRIDES = ("trainer.max_steps=30", "training.dictionary.batch_size=128", "workers=0")
QUICK_LOGGED_OVERRIDES += ("training.frames.pool=12", "training.frames.passes=30")
QUICK_OVERRIDES = (*QUICK_LOGGED_OVERRIDES, "trainer.logger=false")
BASE_OVERRIDES = ("workers=0", "trainer.logger=false")  # for a run that learns no features


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The single error line of a failed command."""
        assert self.status == 1 and "Traceback" not in self.err
        (line,) = [line for line in self.err.splitlines() if line.startswith("Error: ")]
        assert self.err.endswith(line + "\n")
        return line


def run_cli(command, *arguments):
    """Run `psd-<command>` in this process, which avoids importing torch again."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", [f"psd-{command}", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            getattr(main, command)()
        except SystemExit as system_exit:
            status = system_exit.code or 0
    return CommandResult(status, out.getvalue(), err.getvalue())


def run_cli_checked(command, *arguments):
    """Run `psd-<command>` in this process and assert that it exits with status 0."""
    result = run_cli(command, *arguments)
    assert result.status == 0, result.err
    return result


def run_cli_evaluate(*arguments, output_directory="evaluation"):
    """Run `psd-evaluate` and return its parsed `report.json`."""
    run_cli_checked("evaluate", f"output_dir={output_directory}", *arguments)
    return json.loads(Path(output_directory, "report.json").read_text())


def start_process(program, *arguments, **environment):
    return subprocess.Popen(
        [BIN_DIRECTORY / program, *map(str, arguments)],
        env=os.environ | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_process(process):
    """Wait for `process`, assert that it exits with status 0, and return its output."""
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0, output
    return output


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_scalars(log_directory, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.value for event in EventAccumulator(str(log_directory)).Reload().Scalars(tag)]
