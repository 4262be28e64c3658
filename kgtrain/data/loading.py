"""The graph to train on: what the input holds, with triples held out where it has no valid or test split."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from kgtrain.config.schema import DataConfig, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import log
from kgtrain.data.formats.triples import Triples
from kgtrain.data.reading import read_graph, with_implied
from kgtrain.data.split_mark import marked_ties
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.kg.splitting import hold_out_at_random, pooled
from kgtrain.kg.timeline import hold_out_latest


def load_graph(
    config: DataConfig,
    seed: int,
    given: Mapping[str, Triples] | None = None,
    earlier_split: Callable[[KnowledgeGraph], KnowledgeGraph | None] = lambda whole: None,
) -> KnowledgeGraph:
    """`seed` is for a split without `data.seed`. `given` has triples by split, in place of the files.

    Where the input has to be split and has no times, `earlier_split` is asked first.
    """
    reading = read_graph(config, given)
    reading.check_has_times(config)
    graph = reading.graph
    is_unsplit = reading.is_unsplit or (graph.times is not None and graph.pending is None)
    if config.split or (config.split is None and (is_unsplit or config.folds or config.split_type)):
        whole = pooled(graph, config)
        return (whole.times is None and earlier_split(whole)) or hold_out(whole, config, seed)
    split_settings = (key.removeprefix("data.") for key in tagged(Tag.SPLIT))
    if changed := [key for key in split_settings if getattr(config, key) != DataConfig.model_fields[key].default]:
        log.warning("data.%s has no effect, because kgtrain does not split this input.", changed[0])
    files = (report.path for reports in reading.reports.values() for report in reports)
    return replace(graph, split_ties=marked_ties(files))


def hold_out(whole: KnowledgeGraph, config: DataConfig, seed: int) -> KnowledgeGraph:
    """The latest triples if they have times, and otherwise random ones."""
    config = with_implied(config, whole.implied)
    return hold_out_at_random(whole, config, seed) if whole.times is None else hold_out_latest(whole, config)
