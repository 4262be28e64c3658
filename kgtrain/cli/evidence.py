"""The commands `rerank`, `explain` and `rules`."""

from typing import Any

import click

from kgtrain.cli import options


@click.command(cls=options.Command)
@options.run
@click.option("--combiner-from", metavar="RUN", help="Take the combiner of this re-ranked run of the same graph.")
@click.option("--time-limit", metavar="SECONDS", help="Fit the work into this time. Sets rerank.time_limit_seconds.")
@options.device
@options.as_json
@options.overrides
def rerank(run: str, time_limit: str | None, overrides: tuple[str, ...], as_json: bool, **how: Any) -> None:
    """Mine rules from a run's graph, and learn to re-rank the best candidates by them.

    From then on, eval, predict and score use the re-ranker. `kgtrain settings` lists the rerank.* settings.
    """
    limit = [f"rerank.time_limit_seconds={time_limit}"] if time_limit else []
    config = options.section("rerank", (*overrides, *limit))

    from kgtrain.api import reranking
    from kgtrain.report.text import describe_reranker

    options.show(reranking.rerank(run, config, **how), describe_reranker, as_json)


@click.command(cls=options.Command)
@options.run
@click.argument("head")
@click.argument("relation")
@click.argument("tail")
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, metavar="K", help="Paths to show.")
@click.option("--side", type=click.Choice(["tail", "head"]), default="tail", show_default=True, help="The end to rank.")
@options.rerank
@options.device
@options.as_json
def explain(run: str, device: str, as_json: bool, **question: Any) -> None:
    """Print a triple's rank, and the strongest paths between its ends."""
    from kgtrain.api.trained_model import load_for_command
    from kgtrain.report.text import describe_explanation

    options.show(load_for_command(run, device).explain(**question), describe_explanation, as_json)


@click.command(cls=options.Command)
@options.run
@click.option(
    "--relation", multiple=True, metavar="NAME", help="A list for this relation. Repeatable.  [default: one for all]"
)
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, metavar="K", help="Rules in a list.")
@options.as_json
def rules(run: str, as_json: bool, **question: Any) -> None:
    """Print the strongest rules of a run's graph, in words and each with an example."""
    from kgtrain.api.trained_model import load_for_command
    from kgtrain.report.text import describe_rules

    options.show(load_for_command(run, "cpu").rules(**question), describe_rules, as_json)


COMMANDS = [rerank, explain, rules]
