"""Results and plans as text for people."""

import json
from collections.abc import Iterator
from typing import Any

from kgtrain.calibration.fitting import describe_meaning
from kgtrain.config.files import config_text
from kgtrain.config.schema import KEYS, SECTIONS, Config, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import byte_size, counted, listed, printable, table
from kgtrain.ranking.baselines import BASELINE_TITLES
from kgtrain.ranking.evaluation import list_metrics, metric_cells, metric_names, metric_text, metric_title, summary
from kgtrain.training.plan import Plan

_SPLIT_NOTES = {
    "train": "; it is a training triple",
    "valid": "; it is held out for validation",
    "test": "; it is held out for testing",
}


def setting_text(value: object) -> str:
    """As it would be given on the command line."""
    if isinstance(value, list | tuple):
        return ",".join(map(setting_text, value))
    if isinstance(value, bool) or value is None:
        return json.dumps(value)
    return f"{value:g}" if isinstance(value, float) else printable(str(value))


def describe_plan(plan: Plan) -> str:
    """The graph, the settings that are chosen or not at their defaults, and the placement."""
    graph, parallel, given = plan.graph, plan.config.parallel, plan.config.flat()
    sizes = ", ".join(f"{len(triples):,} {split}" for split, triples in graph.splits.items())
    names = f"{counted(len(graph.entities), 'entity', 'entities')}, {counted(len(graph.relations), 'relation')}"
    lines = [f"Graph: {names}; triples: {sizes}", "Settings:"]
    for section in (name for name in SECTIONS if name not in ("data", "text", "parallel")):
        words = [
            f"{key}={setting_text(value)}"
            for key, value in given.items()
            if key.startswith(f"{section}.")
            and value not in ((), [])
            and (value != KEYS[key].default or key.endswith(".name") or (value and key in tagged(Tag.AUTOMATIC)))
        ]
        if words:
            lines.append("  " + " ".join(words))
    devices = "the CPU" if parallel.devices == "cpu" else "GPU " + ", ".join(map(str, parallel.devices))
    updaters = f" and {counted(parallel.updaters, 'updater')}" if parallel.updaters else ""
    workers = counted(parallel.ranks, "rank") if parallel.ranks > 1 else counted(parallel.workers, "worker")
    lines.append(
        f"{counted(plan.total_steps, 'step')} by {workers} on {devices}{updaters}, "
        f"with a {parallel.table} table ({plan.mode.reason})"
    )
    return "\n".join(lines)


def describe_protocol(result: dict[str, Any]) -> str:
    protocol = result["protocol"]
    triples = counted(protocol["triples"], "triple")
    if protocol["sampled"]:
        triples = f"a sample of {protocol['triples']:,} of {protocol['triples_chosen']:,} triples"
    if relations := protocol["relations"]:
        triples += f" of {' and '.join(map(repr, relations))}"
    of_type = " of the relation's types" if protocol["typed"] else ""
    of_list = "listed " if protocol["among"] else ""
    candidates = {
        "all": "all entities of the relation's types"
        if protocol["typed"]
        else f"all {protocol['entities']:,} entities",
        "listed": f"the entities{of_type} in a list of {protocol['entities']:,}",
        "sampled": f"a sample of {protocol['entities']:,} {of_list}entities{of_type}",
        "given": "the given candidates",
    }[protocol["candidates"]]
    sides = "both sides" if protocol["sides"] == "both" else f"{protocol['sides']} side"
    splits = "all splits" if "test" in protocol.get("filtered_by", ["test"]) else "train and valid"
    filtering = f"filtered by {splits}" if protocol["filtered"] else "raw"
    return f"{triples}, {sides}, against {candidates}, {filtering}, {protocol['ties']} rank for ties"


def _is_validation(result: dict[str, Any]) -> bool:
    """An older run's results do not say what they were filtered by."""
    protocol = result["protocol"]
    return "test" not in protocol["filtered_by"] if "filtered_by" in protocol else protocol["split"] == "valid"


def describe_interval(result: dict[str, Any]) -> str:
    return "95% interval of the MRR: {:.4f} to {:.4f}".format(*result["mrr_interval"])


def describe_lists(result: dict[str, Any]) -> Iterator[str]:
    if not (names := list_metrics(result)):
        return
    lists = counted(result["lists"], "list")
    if result["lists"] < result["lists_chosen"]:
        lists = f"a sample of {result['lists']:,} of {result['lists_chosen']:,} lists"
    intervals = ", ".join(
        "{} {:.4f} to {:.4f}".format(metric_title(name), *result[f"{name}_interval"]) for name in names
    )
    yield f"95% intervals over {lists}, one for each distinct query with all its answers: {intervals}"
    if refused := result["lists_refused"]:
        yield f"counted as 0: {counted(refused, 'list')} that predict refuses, as the query has an untrained name"


def describe_learned(result: dict[str, Any]) -> Iterator[str]:
    """How what the model has learned, and has not, bears on a ranking. The results of an older run do not say."""
    if window := result.get("window"):
        yield "times: from {} to {}".format(*window)
    if (later := result.get("later")) and (later["entities"] or later["queries_left_out"]):
        queries = counted(later["queries_left_out"], "query that starts from one is", "queries that start from one are")
        yield (
            f"only later: {counted(later['entities'], 'entity', 'entities')} that training never saw; {queries} "
            f"left out, and {counted(later['answers'], 'answer is', 'answers are')} ranked without a trained row"
        )
    if (apart := result.get("without_twins")) and (twins := result["queries"] - apart["queries"]):
        rest = f"MRR {apart['mrr']:.4f} on {counted(apart['queries'], 'query', 'queries')}" if apart["queries"] else ""
        yield (
            f"without twins: {rest or 'no query is left'}; the model has learned the answers to "
            f"{counted(twins, 'query', 'queries')} reversed, or under another relation"
        )
    if count := result.get("left_out"):
        validated = "" if result["protocol"]["split"] == "valid" else " or was validated on"
        yield f"left out: {counted(count, 'triple')} that the model has learned{validated}"
    if source := result.get("unknown_origin"):
        yield f"of unknown origin: the vectors from {printable(source)}, which may have learned these triples"


def describe_classification(result: dict[str, Any]) -> str:
    return (
        "accuracy {accuracy:.4f}  F1 {f1:.4f}  AUROC {auroc:.4f}  average precision {average_precision:.4f}  "
        "Brier score {brier:.4f}  calibration error {calibration_error:.4f}"
    ).format_map(result)


def describe_calibration(result: dict[str, Any]) -> str:
    valid = result["valid"]
    if result["negatives"] == "listed":
        others = "what predict lists"
        measured = (
            "over the top {top} of all queries, the probabilities add up to {expected:,.0f}, and {found:,.0f} rows "
            "are validation triples"
        ).format_map(valid)
    else:
        others, measured = f"{result['false']:,} {result['negatives']} false ones", describe_classification(valid)
    lines = [
        f"calibrated on {counted(result['true'], 'validation triple')} and {others}"
        + (", with the re-ranker" if result["reranked"] else ""),
        f"  out of fold: {measured}",
        describe_meaning(result),
    ]
    return "\n".join(lines)


def describe_ranking(result: dict[str, Any]) -> str:
    lines = [f"{result['protocol']['split']}: {summary(result)}", f"  {describe_protocol(result)}"]
    if result["mrr_interval"]:
        lines.append(f"  {describe_interval(result)}")
    lines += [f"  {note}" for note in (*describe_lists(result), *describe_learned(result))]
    if odd := result["protocol"].get("answers_of_other_types"):
        lines.append(f"  ranked last: {counted(odd, 'answer')} of a type that its relation never has in training")
    if result["reranked"]:
        lines.append("  re-ranked" + (", out of fold" if _is_validation(result) else ""))
    if unlisted := result["protocol"]["unlisted_answers"]:
        lines.append(f"  left out: {counted(unlisted, 'query', 'queries')} whose answer is not in the list")
    if (unseen := result["unseen"])["triples"] and "later" not in result:
        lines.append(
            f"  kept: {counted(unseen['triples'], 'triple')} with {counted(unseen['entities'], 'entity', 'entities')} "
            f"and {counted(unseen['relations'], 'relation')} that training never saw"
        )
    if result["tied"]:
        lines.append(f"  tied: in {result['tied']:.2%} of the queries, a candidate has exactly the answer's score")
    baselines = {name: title for name, title in BASELINE_TITLES.items() if name in result}
    lines += [f"  {title}: {summary(result[name])}" for name, title in baselines.items()]
    if counts := result.get("classification"):
        lines.append(f"{counts['true']:,} true against {counts['false']:,} false triples, as {counts['side']} queries:")
        lines.append(f"  {describe_classification(result)}")
    for kind in ("side", "relation"):
        if breakdown := result.get(f"by_{kind}"):
            rows = [
                [name, *_cells(row), *(f"{row[other]['mrr']:.4f}" for other in baselines)]
                for name, row in breakdown.items()
            ]
            lines += ["", table([[kind, *metric_names(result), "queries", *baselines], *rows])]
            for metric in list_metrics(result):
                lines += ["", _lists_by(kind, breakdown, metric, list(baselines))]
    return "\n".join([*lines, *_describe_fold_in(result)])


def _describe_fold_in(result: dict[str, Any]) -> Iterator[str]:
    if measured := result.get("fold_in"):
        span = "{mrr_interval[0]:.4f} to {mrr_interval[1]:.4f}"
        cells = "{triples}", "{mrr:.4f}", span, "{trained_mrr:.4f}", "{queries:,}"
        rows = [[cell.format_map(row) for cell in cells] for row in measured]
        yield "\nHeld-out queries about known entities that are folded in again, by the vectors alone:"
        yield table([["triples given", "mrr", "95% interval", "with the trained row", "queries"], *rows])


def _cells(result: dict[str, Any]) -> list[str]:
    return [*metric_cells(result, 4).values(), f"{result['queries']:,}"]


def _lists_by(kind: str, breakdown: dict[str, Any], metric: str, baselines: list[str]) -> str:
    rows = [
        [
            *(name, metric_text(row[metric]), " to ".join(map(metric_text, row[f"{metric}_interval"] or [None]))),
            *(f"{row['lists']:,}", *(metric_text(row[other][metric]) for other in baselines)),
        ]
        for name, row in breakdown.items()
    ]
    return table([[kind, metric, "95% interval", "lists", *baselines], *rows])


def describe_training(result: dict[str, Any]) -> str:
    speed = f"{result['train_seconds']:.1f} s, {result['examples_per_second']:,.0f} examples/s"
    best = f"; the best model is that of step {result['best_step']:,}" if result["best_step"] != result["steps"] else ""
    work = f"trained {counted(result['steps'], 'step')} in {speed}{best}"
    lines = [f"run: {result['run']}", work if result["steps"] else "no training: any new entities are folded in"]
    lines += [*_describe_warm_start(result.get("init", {})), *_describe_outcome(result), *_describe_fold_in(result)]
    if pair := result.get("comparison"):
        lines.append(
            "beside the old run, on {queries:,} {split} queries with one filter and one set of candidates: "
            "MRR {old_mrr:.4f} then and {new_mrr:.4f} now: {verdict}".format(
                **pair, verdict=_verdict(pair["mrr"], pair["interval"])
            )
        )
        lines += [f"  {_describe_difference(pair, metric)}" for metric in list_metrics(pair)]
    return "\n".join(lines)


def _verdict(gain: float, interval: list[float]) -> str:
    return "within noise" if interval[0] <= 0 <= interval[1] else "better" if gain > 0 else "worse"


def _describe_difference(pair: dict[str, Any], metric: str) -> str:
    gain, (low, high) = pair[metric], (bounds := pair["interval" if metric == "mrr" else f"{metric}_interval"])
    return f"{metric_title(metric)} {gain:+.4f}, from {low:+.4f} to {high:+.4f}: {_verdict(gain, bounds)}"


def describe_ensemble(result: dict[str, Any]) -> str:
    members = ", ".join(f"{printable(member['run'])} ({member['weight']:.0%})" for member in result["members"])
    return "\n".join([f"run: {result['run']}", f"an ensemble of {members}", *_describe_outcome(result)])


def _describe_outcome(result: dict[str, Any]) -> Iterator[str]:
    if fitted := result.get("rerank"):
        yield describe_reranker(fitted)
    yield from (describe_ranking(result[split]) for split in ("valid", "test") if result[split])
    for split in ("valid", "test"):
        if result[split] and result[split]["reranked"]:
            yield f"{split}, by the vectors alone: {summary(result['rerank']['vectors'][split])}"


def describe_comparison(result: dict[str, Any]) -> str:
    runs, first = result["runs"], result["runs"][0]
    extras = [name for name in ("accuracy", "auroc", "calibration_error") if name in first]
    rows = [
        [
            run["run"] + (", re-ranked" if run["reranked"] else ""),
            "{:.4f} to {:.4f}".format(*run["mrr_interval"]),
            *_cells(run),
            *(f"{run[name]:.4f}" for name in extras),
        ]
        for run in runs
    ]
    split = first["protocol"]["split"]
    lines = [f"{split}: {describe_protocol(first)}"]
    if newest := result["triples_of"]:
        lines.append(
            "  The runs have different {split} triples, so these are from the {triples:,} of {0}. "
            "{unknown:,} of those have a name that some run has not trained.".format(
                printable(newest["run"]), split=split, **newest
            )
        )
    lines += ["", table([["run", "95% interval", *metric_names(first), "queries", *extras], *rows])]
    names = [run["run"] for run in runs]
    lines += [
        f"{printable(run['run'])}: {note}" for run in runs for note in (*describe_lists(run), *describe_learned(run))
    ]
    for kind in (kind for kind in ("side", "relation") if f"by_{kind}" in first):
        for metric in ("mrr", *list_metrics(first)):
            rows = [
                [part, *(metric_text(run[f"by_{kind}"][part][metric]) for run in runs)] for part in first[f"by_{kind}"]
            ]
            lines += ["", table([[f"{metric_title(metric)} by {kind}", *names], *rows])]
    rows = [
        [key, *("-" if value is None else setting_text(value) for value in each)]
        for key, each in result["settings"].items()
    ]
    lines += ["", table([["setting", *names], *rows]) if rows else "Their settings are the same.", ""]
    for pair in result["differences"]:
        for metric in ("mrr", *list_metrics(pair)):
            lines.append(printable(f"{pair['run']} against {pair['against']}: {_describe_difference(pair, metric)}"))
    if result.get("passed"):
        lines.append(f"passed: no run is worse than {printable(names[0])} beyond noise")
    return "\n".join(lines)


def describe_reranker(result: dict[str, Any]) -> str:
    hidden, valid = result["hidden"], result["valid"]
    combiner = (
        "no combiner" if hidden is None else f"a combiner of {hidden} hidden units" if hidden else "a linear combiner"
    )
    steps = counted(result["settings"]["longest"], "step")
    lines = [f"re-ranker: {counted(result['rules'], 'rule')} of up to {steps}, and {combiner}"]
    if valid:
        lines += [
            f"  out of fold: {summary(valid)}",
            f"  the vectors: {summary(valid['vectors'])}",
            f"  a gain of {valid['gain']:+.4f}, with a standard error of {valid['standard_error']:.4f}, on "
            f"{counted(valid['triples'], 'validation triple')}, filtered by train and valid alone",
        ]
    if features := result.get("features"):
        measured = "a gain of {gain:+.4f} over paths alone, with a standard error of {standard_error:.4f}"
        outcome = measured.format_map(features) if "gain" in features else "no entity in a training triple has any"
        lines.append(f"  the features are {'used' if features['used'] else 'left out'}: {outcome}")
    if not result["used"]:
        lines.append("  That does not clearly beat the vectors, so their order is kept. `explain` uses the rules.")
    return "\n".join(lines)


def _describe_warm_start(init: dict[str, Any]) -> Iterator[str]:
    if "triples" in init:
        yield (
            "triples: {kept:,} kept, {added:,} added; left out: {known:,} known already, {held_out:,} held out"
        ).format_map(init["triples"])
        if "released" in init["triples"]:
            yield "the held-out window has moved on: {released:,} of the added triples were in it".format_map(
                init["triples"]
            )
    yield from _describe_removal(init)
    for kind in ("entities", "relations"):
        if kind in init:
            yield "{}: {kept:,} kept, {added:,} added, {dropped:,} dropped".format(kind, **init[kind])
    if unreachable := init.get("unreachable"):
        yield f"without a row, as no route leads to an old entity: {printable(listed(unreachable))}"
    if unseen := init.get("new_relations"):
        yield f"trained, as the old run never saw them: {printable(listed(unseen))}"
    if init.get("drift"):
        yield (
            "drift of the kept entities: cosine {mean_cosine:.3f} on average and {least_cosine:.3f} at least, "
            "distance {relative_distance:.1%} of their size"
        ).format_map(init["drift"])


def _describe_removal(init: dict[str, Any]) -> Iterator[str]:
    def sizes(counts: dict[str, int], suffix: str = "") -> str:
        entities, triples = (counts.get(kind + suffix, 0) for kind in ("entities", "triples"))
        return f"{counted(entities, 'entity', 'entities')} and {counted(triples, 'triple')}"

    if "triples" in (removed := init.get("removed", {})):
        twins = f" (with {counted(removed['twins'], 'twin')} of those listed)" if removed["twins"] else ""
        yield f"removed: {sizes(removed)}{twins}; not found: {sizes(removed, '_not_found')}"
    if bare := removed.get("without_triples"):
        yield f"untrained now, as no training triple is left: {counted(bare, 'entity', 'entities')}"
    if init.get("kept_out", {}).get("entities"):
        yield f"kept out of the input, as removed for good: {sizes(init['kept_out'])}"
    if init.get("afresh"):
        yield "trained afresh: no row comes from the old run, which is still as it was"
    elif removed.get("entities") or removed.get("triples"):
        yield (
            "The other rows were once trained with what is removed, and may still predict it. To be rid of that too, "
            "run `kgtrain update` on the new run with --afresh. Older runs hold it all, until you delete them."
        )


def describe_explanation(result: dict[str, Any]) -> str:
    def shown(triple: list[str], labels: list[str]) -> str:
        parts = (name if name == label else f"{label} ({name})" for name, label in zip(triple, labels, strict=True))
        return printable("{}  -[{}]->  {}".format(*parts))

    triple = [result[key] for key in ("head", "relation", "tail")]
    by = "re-ranked" if result["reranked"] else "by the vectors alone"
    lines = [
        shown(triple, [result["head_label"], result["relation"], result["tail_label"]]),
        f"rank {result['rank']:,} among the {result['side']}s, with the score {result['score']:.4f}, {by}"
        + _SPLIT_NOTES.get(result["split"], ""),
    ]
    if (features := result["features"]) and features["carried"]:
        rank = features["rank_without"]
        why = f"without them it would rank {rank:,} on its shortlist" if rank else "one of the two has no triple"
        lines.append(f"The entities' features carried this answer, rather than paths: {why}.")
    for number, path in enumerate(result["paths"], 1):
        lines += ["", f"{number}. {printable(path['rule'])}"]
        lines.append("   confidence {confidence:.3f}; support {support:,} of {tries:,} tries".format_map(path))
        lines += [f"     {shown(*pair)}" for pair in zip(path["triples"], path["labels"], strict=True)]
    least = "up" if result["shortest"] == 1 else result["shortest"]
    within = f"of {least} to {counted(result['longest'], 'step')}"
    if result["paths"]:
        found = ("" if result["searched_all"] else "at least ") + counted(result["paths_found"], "path")
        lines += ["", f"Shown: {len(result['paths']):,} of {found} {within}."]
    elif result["searched_all"]:
        lines += ["", f"There is no path {within} between these two in the training triples."]
    else:
        lines += ["", f"No path {within} was found. The search could follow only some edges of the largest hubs."]
    return "\n".join(lines)


def describe_rules(result: dict[str, Any]) -> str:
    lines = []
    for number, rule in enumerate(result["rules"], 1):
        lines.append(f"{number}. {printable(rule['words'])}")
        lines.append("   confidence {confidence:.3f}; it held in {support:,} of {tries:,} cases tried".format_map(rule))
        lines += [f"   such as: {printable(rule['example']['words'])}", ""] if rule["example"] else [""]
    if not lines:
        return "No rule was found: too few training triples have another path between their ends."
    source = (
        "The re-ranker mined these"
        if result["of_reranker"]
        else "The run has no re-ranker, so these were mined just now"
    )
    return "\n".join([*lines, f"{source}, from the training triples. A case counts if its X has that relation at all."])


def describe_dry_run(result: dict[str, Any]) -> str:
    """A config file that holds the resolved settings, with the estimates as comments."""
    places = {"memory": "memory", "gpu_memory": "memory on each GPU", "disk": "disk space"}
    needs = [f"{byte_size(size)} of {place}" for key, place in places.items() if (size := result[f"{key}_bytes"])]
    settings = config_text(Config.model_validate(result["settings"]))
    return f"{settings}# {counted(result['steps'], 'step')}, which need about {' and '.join(needs)}"
