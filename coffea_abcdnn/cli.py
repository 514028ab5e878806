"""The `abcdnn` command. Commands import what they need, so that help and config errors come at once."""

import gc
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from coffea_abcdnn import __version__
from coffea_abcdnn.core.errors import InputError

__all__ = ["app", "main"]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

OutputOption = Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder for the results.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(__version__)
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Data-driven background estimates: ABCDnn, extended ABCD and hemisphere mixing."""


@app.command()
def run(
    config: Annotated[Path, typer.Argument(help="A YAML config.")],
    output: OutputOption,
    step: Annotated[str | None, typer.Option(help="Stop after this step, such as extract or estimate.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Reuse no step of an earlier run.")] = False,
) -> None:
    """Predict the signal region, resuming from finished steps."""
    from coffea_abcdnn.workflow.config import Config

    checked = Config.load(config)

    from rich.console import Console

    from coffea_abcdnn.workflow import runs

    if (result := runs.run(checked, output, step=step, fresh=fresh)) is not None:
        Console().print(result)
        typer.echo(f"Report: {Path(output, 'report.html')}")


@app.command()
def demo(output: OutputOption) -> None:
    """Run both examples on their small samples.

    ABCDnn's results go into DIR, and hemisphere mixing's into DIR/mixing.
    """
    from coffea_abcdnn.examples import examples_folder

    run(examples_folder() / "configs" / "ttjj.yaml", output)
    run(examples_folder() / "configs" / "hh4b.yaml", str(Path(output, "mixing")))


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")]) -> None:
    """Copy the example configs, processors and samples, to edit."""
    import shlex

    from coffea_abcdnn.examples import copy_examples

    copy_examples(folder)
    typer.echo("Next: " + shlex.join(["abcdnn", "run", str(folder / "configs/ttjj.yaml"), "-o", str(folder / "out")]))


@app.command()
def apply(
    config: Annotated[Path, typer.Argument(help="A YAML config that lists the simulation.")],
    model: Annotated[str, typer.Argument(help="A run's model.safetensors.")],
    output: OutputOption,
) -> None:
    """Write a trained model's friend columns for simulation."""
    from coffea_abcdnn.workflow.config import Config

    checked = Config.load(config)

    from coffea_abcdnn.methods.abcdnn.model import Model
    from coffea_abcdnn.workflow.runs import apply_model

    apply_model(checked, Model.load(model), output)
    typer.echo(f"The friend files are listed in {Path(output, 'friends.json')}")


@app.command()
def combine(runs: Annotated[list[Path], typer.Argument(help="The runs' folders.")], output: OutputOption) -> None:
    """Join several runs (years, channels) into one fit."""
    from coffea_abcdnn.workflow.runs import combine_runs

    combine_runs(runs, output)
    typer.echo(f"Wrote the datacard and the workspace into {output}")


@app.command()
def limit(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run or a combination.")],
    review: Annotated[
        list[str] | None,
        typer.Option(metavar="SIGNAL", help="Show this signal's pulls, impacts and post-fit plots. Can be repeated."),
    ] = None,
    against: Annotated[str | None, typer.Option(metavar="PARAMETER", help="The x axis of the limit's figure.")] = None,
) -> None:
    """Set a limit on each signal, and add the fit's statistics to the report."""
    from rich.console import Console

    from coffea_abcdnn.report.limits import write_limits

    Console().print(statistics := write_limits(folder, review=review, against=against))
    if statistics.report:
        typer.echo(f"Report: {statistics.report}")


def main() -> None:
    gc.set_threshold(100_000)  # Python's default spends a second on searching the libraries' objects for garbage.
    log = logging.getLogger("coffea_abcdnn")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    finally:
        gc.freeze()  # And another at the exit.
