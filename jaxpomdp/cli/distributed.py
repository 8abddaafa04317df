"""Running `train` as one of several processes."""

import contextlib
import os
import sys
from collections.abc import Iterator

import click

from jaxpomdp.cli.signals import handle_signals
from jaxpomdp.sweeps.processes import join


@contextlib.contextmanager
def joined(coordinator: str | None, processes: int | None, process_id: int | None) -> Iterator[None]:
    join(coordinator, processes, process_id)
    handle_signals()  # JAX has just taken SIGTERM for itself.
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)  # The collectives library greets on stdout, which belongs to the result.
    try:
        yield
    except (ConnectionError, SystemExit) as stop:
        # An ordinary exit would wait minutes for the other processes. The checkpoint is written by now.
        if isinstance(stop, ConnectionError):
            click.echo(f"\nError: {stop}", err=True)
        os._exit(stop.code if isinstance(stop, SystemExit) and isinstance(stop.code, int) else 2)
    finally:
        os.dup2(kept, 1)
