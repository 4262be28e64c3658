"""The commands `predict`, `score` and `similar`, which print TSV."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from kgtrain.cli import options

top = click.option(
    "--top", type=click.IntRange(1), default=10, show_default=True, metavar="K", help="Results in a list."
)
of_type = click.option("--type", metavar="TYPE", help="Only candidates of this entity type.")
labels = click.option("--labels", metavar="FILE", help="A name and its display label on each line. Adds columns.")
SLOTS = click.Choice(["head", "relation", "tail"])


def _print(tables: Iterable[Any], *, json_fields: dict[str, Any] | None = None) -> None:
    from kgtrain.data.writing import write_json_rows, write_tables

    with suppress(BrokenPipeError):  # The reader has all that it wants, as `head` soon does.
        if json_fields:
            write_json_rows(sys.stdout.buffer, tables, "predictions", **json_fields)
        else:
            write_tables(sys.stdout.buffer, tables)


def _labels(file: str | None) -> dict[str, str] | None:
    from kgtrain.data.formats.lists import read_pairs

    return read_pairs(Path(file), "label") if file else None


def _names(slot: str, typed: tuple[str, ...], file: str | None) -> str | list[str] | None:
    from kgtrain.data.formats.lists import read_names

    if typed and file:
        raise click.UsageError(f"give {slot} names or a file of them, but not both.")
    return read_names(Path(file)) if file else typed[0] if len(typed) == 1 else list(typed) or None


@click.command(cls=options.Command)
@options.run
@click.option("--head", multiple=True, metavar="NAME", help="A head. Repeatable.")
@click.option("--heads", metavar="FILE", help="A head on each line.")
@click.option("--relation", multiple=True, metavar="NAME", help="A relation. Repeatable.")
@click.option("--relations", metavar="FILE", help="A relation on each line.")
@click.option("--tail", multiple=True, metavar="NAME", help="A tail. Repeatable.")
@click.option("--tails", metavar="FILE", help="A tail on each line.")
@top
@click.option(
    "--known",
    type=click.Choice(["exclude", "exclude-train", "mark", "keep"]),
    default="exclude",
    show_default=True,
    help="What to do with the triples of any split. exclude-train hides only those that the model trained on.",
)
@click.option(
    "--exclude", multiple=True, metavar="FILE", help="Hide these: an entity on each line, or triples. Repeatable."
)
@click.option("--ask", type=SLOTS, help="The slot to rank.  [default: one that is open, or else a list; tails first]")
@click.option("--per", type=SLOTS, multiple=True, help="A list for each of these.  [default: the other given slots]")
@click.option("--overall", is_flag=True, help="One list over all queries.")
@click.option("--best-per-candidate", is_flag=True, help="One list, with each candidate once, at its best score.")
@of_type
@click.option("--untyped", is_flag=True, help="Let open slots take any type, and not only the relation's own.")
@click.option("--evidence", is_flag=True, help="Add each row's best path, and the confidence of its rule.")
@options.rerank
@labels
@options.skip_unknown
@options.device
@options.as_json
def predict(
    run: str, device: str, labels: str | None, per: tuple[str, ...], overall: bool, as_json: bool, **question: Any
) -> None:
    """Print the best triples. Each of head, relation and tail is a name, a list, or left open."""
    if per and overall:
        raise click.UsageError("--per and --overall cannot go together.")
    slots = [_names(slot, question.pop(slot), question.pop(f"{slot}s")) for slot in SLOTS.choices]

    from kgtrain.api.trained_model import load_for_command

    question |= {"per": () if overall else per or None, "labels": _labels(labels)}
    question["exclude"] = list(map(Path, question["exclude"]))
    model = load_for_command(run, device)
    fields = {"reranked": question["rerank"] and model.reranked} if as_json else None
    _print(model.predict_batches(*slots, **question), json_fields=fields)


@click.command(cls=options.Command)
@options.run
@click.argument("file")
@click.option(
    "--side",
    type=click.Choice(["tail", "head"]),
    default="tail",
    show_default=True,
    help="The query whose score is given. They differ with reciprocal relations or a re-ranker.",
)
@click.option("--probability", is_flag=True, help="Add the chance that each is true. It needs `kgtrain calibrate`.")
@options.rerank
@labels
@options.skip_unknown
@options.device
@options.overrides
def score(run: str, file: str, device: str, labels: str | None, overrides: tuple[str, ...], **how: Any) -> None:
    """Print the score of each triple in a file, in its order and with its other columns."""
    from kgtrain.api.trained_model import load_for_command

    _print(
        [load_for_command(run, device).score(file, reading=options.reading(overrides), labels=_labels(labels), **how)]
    )


@click.command(cls=options.Command)
@options.run
@click.argument("names", nargs=-1, metavar="NAME...")
@click.option("--names", "file", metavar="FILE", help="A name on each line.")
@click.option(
    "--text", multiple=True, metavar="WORDS", help="Find entities by their descriptions' meaning. Repeatable."
)
@click.option("--encoder", metavar="NAME|FOLDER", help="For --text: another copy of the run's text.model.")
@top
@click.option(
    "--metric",
    type=click.Choice(["cosine", "dot", "l1", "l2", "ext_jaccard"]),
    default="cosine",
    show_default=True,
    help="Distances are negated, so that higher is nearer.",
)
@click.option("--among", metavar="FILE", help="Only the candidates in this list.")
@of_type
@click.option("--relations", is_flag=True, help="Compare relations instead of entities.")
@labels
@options.skip_unknown
@options.device
def similar(
    run: str, names: tuple[str, ...], file: str | None, among: str | None, device: str, labels: str | None, **how: Any
) -> None:
    """Print each name's nearest neighbours."""
    if not (wanted := _names("the", names, file) or ()) and not how["text"]:
        raise click.UsageError("give a name, a file of names after --names, or words after --text.")

    from kgtrain.api.trained_model import load_for_command

    _print(
        [load_for_command(run, device).similar(wanted, among=_names("the", (), among), labels=_labels(labels), **how)]
    )


COMMANDS = [predict, score, similar]
