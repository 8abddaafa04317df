"""What the command does on Ctrl-C and SIGTERM."""

import signal
from types import FrameType

import click


def _stop(number: int, _: FrameType | None) -> None:
    click.echo(
        f"\nStopped by {signal.Signals(number).name}. A run with --out goes on if you repeat its command.", err=True
    )
    raise SystemExit(128 + number)


def handle_signals() -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, _stop)


def ignore_signals() -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
