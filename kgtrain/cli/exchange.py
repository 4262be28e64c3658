"""The commands that take a model out or bring one in: `export`, `report`, `import` and `dglke`."""

from pathlib import Path
from typing import Any

import click

from kgtrain.cli import options


@click.command(cls=options.Command)
@options.run
@click.option("--format", type=click.Choice(["npy", "tsv", "parquet", "word2vec", "dglke"]), required=True)
@click.option("--out", required=True, metavar="PATH", help="A new folder for npy and dglke, and else a new file.")
@click.option("--table", metavar="NAME", help="entities, relations, inverse_relations...  [default: entities, or all]")
@click.option("--type", metavar="TYPE", help="Only the entities of this type.")
def export(run: str, out: str, **how: Any) -> None:
    """Write a model's vectors with their names."""
    from kgtrain.api.trained_model import load_for_command

    load_for_command(run, "cpu").export(out, **how)
    print(out)


@click.command(cls=options.Command)
@options.run
@click.option("--out", metavar="FILE", help="A new file.  [default: report.html in the run folder, which is replaced]")
@click.option("--negatives", metavar="FILE", help="False triples for the test split, to draw the reliability curve on.")
@click.option("--at", type=click.IntRange(1), multiple=True, metavar="K", help="Add Recall@K and NDCG@K. Repeatable.")
@options.device
def report(run: str, out: str | None, device: str, negatives: str | None, at: tuple[int, ...]) -> None:
    """Write one self-contained HTML page on a run."""
    from kgtrain.report.gathering import write_report

    print(write_report(run, out, device, negatives, at))


@click.command("import", cls=options.Command)
@click.argument("folder", metavar="DGLKE_FOLDER")
@click.option("--out", required=True, metavar="RUN", help="A new run folder.")
@click.option("--data", metavar="PATH|NAME", help="The triples that it was trained and tested on.")
@options.overrides
@options.as_json
def import_model(folder: str, out: str, data: str | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Make a run folder of a model that DGL-KE saved."""
    from kgtrain.dglke import saved

    result = saved.import_model(Path(folder), Path(out), options.reading(overrides, data))
    options.show(result, "{run}: {model}, {entities:,} entities, {relations:,} relations".format_map, as_json)


@click.group()
def dglke() -> None:
    """DGL-KE's commands, with its flags and its files."""


def _add_dglke_command(name: str) -> None:
    @dglke.command(
        name, help=f"As dglke_{name}.", add_help_option=False, context_settings={"ignore_unknown_options": True}
    )
    @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
    def command(arguments: tuple[str, ...]) -> None:
        from kgtrain.dglke.flags import parse

        flags = parse(name, arguments)

        from kgtrain.dglke import asking, training

        commands = {
            "train": training.train,
            "eval": training.evaluate,
            "predict": asking.predict,
            "emb_sim": asking.emb_sim,
        }
        commands[name](flags)


for _name in ("train", "eval", "predict", "emb_sim"):
    _add_dglke_command(_name)

COMMANDS = [export, report, import_model, dglke]
