"""Reading the input of an update. It is another file than the run's, though the run's settings are its defaults."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.compute as pc

from kgtrain.config.schema import KEYS, DataConfig, tagged
from kgtrain.config.tags import Tag
from kgtrain.console import log, quietly
from kgtrain.data.formats.layouts import known_roles
from kgtrain.data.formats.report import FileReport, note_reading
from kgtrain.data.formats.table import joined
from kgtrain.data.formats.triples import RDF_FORMATS, Triples
from kgtrain.data.lookup import has_typed_names
from kgtrain.data.reading import Reading, read_graph
from kgtrain.data.respelling import are_entities_of, are_relations_of, check_numbers_of, without_guards
from kgtrain.errors import InputError, NoTriplesError
from kgtrain.kg.alignment import Alignment
from kgtrain.kg.duplicates import occur_in
from kgtrain.kg.editing import renamed
from kgtrain.kg.graph import HEAD, RELATION, TAIL, KnowledgeGraph, find_ids, names_array, no_triples, pieces


def has_input(config: DataConfig, triples: Mapping[str, Triples] | None) -> bool:
    return bool(triples or config.path or config.train)


def read_additions(
    old: KnowledgeGraph,
    config: DataConfig,
    triples: Mapping[str, Triples] | None,
    given: Collection[str],
    *,
    may_be_empty: bool,
) -> KnowledgeGraph:
    """The input, unsplit and without its table of nodes, which need not list the old entities again.

    `given` has the keys of the settings that the user gave for this input. The others are the run's.
    """
    try:
        if has_input(config, triples):
            new = _read(old, config, triples, given)
            check_numbers_of(new, old, config)
            entities = without_guards(new.entities, partial(are_entities_of, old))
            relations = without_guards(new.relations, partial(are_relations_of, old))
            return new if (entities, relations) == (new.entities, new.relations) else renamed(new, entities, relations)
    except NoTriplesError:
        if not may_be_empty:
            raise
        log.warning("the input holds no triples.")
    return KnowledgeGraph(names_array([]), names_array([]), no_triples())


def digest_of_details(additions: KnowledgeGraph) -> str:
    """Of the input's weights and times, in any order. The grown graph cannot always tell what those were."""
    details = (np.sort(each) for each in (additions.weights, additions.times) if each is not None)
    return hashlib.sha256(b"".join(each.tobytes() for each in details)).hexdigest()


def _read(
    old: KnowledgeGraph, config: DataConfig, triples: Mapping[str, Triples] | None, given: Collection[str]
) -> KnowledgeGraph:
    defaults = {key.removeprefix("data."): KEYS[key].default for key in tagged(Tag.ENTITY_DETAILS)}
    config = config.model_copy(update=defaults | {"split": None})
    if config.header is False and "data.header" not in given:
        config = config.model_copy(update={"header": None})
    skips_first_lines = config.header or config.skip
    reading = None
    if skips_first_lines and not {"data.header", "data.skip"} & {*given}:
        reading = _from_first_line(old, config, triples)
    reading = reading or read_graph(config, triples, keeps_types=has_typed_names(old))
    if any(report.detected.get("format") in RDF_FORMATS for report in _reports(reading)):
        return _with_separate_blank_nodes(old, reading.graph)
    return reading.graph


def _reports(reading: Reading) -> list[FileReport]:
    return [report for reports in reading.reports.values() for report in reports]


def _from_first_line(old: KnowledgeGraph, config: DataConfig, triples: Mapping[str, Triples] | None) -> Reading | None:
    """The input without a header or lines to skip, if its first line is a triple."""
    bare = config.model_copy(update={"header": False, "skip": 0})
    try:
        with quietly():
            reading = read_graph(bare, triples, keeps_types=has_typed_names(old))
    except InputError:
        return None
    if not _starts_with_a_triple(old, reading.graph, has_relations=not config.relation):
        return None
    note_reading(_reports(reading))
    return reading


def _starts_with_a_triple(old: KnowledgeGraph, new: KnowledgeGraph, *, has_relations: bool) -> bool:
    """A header's words are well known, or else neither the run nor another row has them."""
    first, rest = new.train[0], new.train[1:]
    if not len(rest):
        return True
    ends, relation = first[[HEAD, TAIL]], first[[RELATION]]
    if has_relations and find_ids(new.relations.take(relation), old.relations)[0] >= 0:
        return True
    if known_roles([names[0].as_py() for names in new.names_of(new.train[:1])]) >= 2:
        return False
    is_end_known = (find_ids(new.entities.take(ends), old.entities) >= 0).any() or np.isin(rest[:, ::2], ends).any()
    return bool(is_end_known or (has_relations and relation in rest[:, RELATION]))


def _with_separate_blank_nodes(old: KnowledgeGraph, new: KnowledgeGraph) -> KnowledgeGraph:
    """A blank node's label holds within its document. So the run's are other nodes, unless this is their document."""
    is_blank = pc.starts_with(new.entities, "_:")
    shared = find_ids(new.entities.filter(is_blank), old.entities)
    if not len(shared := shared[shared >= 0]) or _repeats_all_about(shared, old, new):
        return new
    # The suffix follows from the triples, so that the same input gives the same nodes again.
    suffix = "".join(new.digests[part][:4] for part in ("entities", "relations", "train"))
    log.info("The run has blank nodes with the same labels, so the names of the input's end in @%s.", suffix)
    return replace(new, entities=pc.if_else(is_blank, joined(new.entities, f"@{suffix}"), new.entities))


def _repeats_all_about(entities: np.ndarray, old: KnowledgeGraph, new: KnowledgeGraph) -> bool:
    """Whether `new` has every triple that `old` has of these entities of its own."""
    is_asked = np.zeros(len(old.entities), bool)
    is_asked[entities] = True
    about = [piece[is_asked[piece[:, ::2]].any(1)] for split in old.splits.values() for piece in pieces(split)]
    wanted = Alignment.between(old, new).translate(np.concatenate(about))
    return bool(occur_in(wanted, np.concatenate(list(new.splits.values()))).all())
