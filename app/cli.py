"""The `embank` command. Each command imports what it needs, so that `--help` answers at once."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from app.errors import EmbankError

cli = typer.Typer(
    help="Train recommendation models whose embedding tables are larger than memory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Dotted keys with YAML values, such as cluster.workers=2."),
]


@cli.command()
def train(config: Annotated[Path, typer.Argument(help="A YAML config.")], overrides: Overrides = None) -> None:
    """Train the model that a config describes."""
    from app.config import load_config

    loaded = load_config(config, overrides or [])
    from app.workers import driver

    driver.train(loaded)


@cli.command()
def demo(overrides: Overrides = None) -> None:
    """Make a small synthetic click log in data/demo, and train on it."""
    from app.data.synthetic import demo_config, write_click_log

    write_click_log(Path("data/demo"))
    train(demo_config(), overrides)


@cli.command()
def movielens(
    source: Annotated[Path, typer.Argument(help="GroupLens's zip file, or the folder it unpacks to.")],
    out: Annotated[Path, typer.Argument(help="Where the two files go.")] = Path("data/movielens"),
) -> None:
    """Make train.parquet and eval.parquet for configs/movielens.yaml from a MovieLens download."""
    from app.data.movielens import convert_movielens

    convert_movielens(source, out)


class _CurrentStderr(logging.Handler):
    """A progress bar replaces `sys.stderr` while it shows, to keep other lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def main() -> None:
    log = logging.getLogger("app")
    log.addHandler(_CurrentStderr())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        cli(prog_name="embank")
    except EmbankError as error:
        log.error("Error: %s", error)
        sys.exit(error.exit_status)
