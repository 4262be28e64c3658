"""A run that is open for questions."""

import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from kgtrain.calibration.features import FeatureExtractor
from kgtrain.calibration.fitting import Calibration, describe_meaning
from kgtrain.calibration.missing_answers import MissingAnswers
from kgtrain.config.schema import Config
from kgtrain.console import log
from kgtrain.data.lookup import NameLookup
from kgtrain.devices.choosing import CPU, accelerator, devices_named, using
from kgtrain.devices.processor import threads
from kgtrain.errors import InputError
from kgtrain.evidence.adjacency import Adjacency
from kgtrain.evidence.by_features import FeatureEvidence, KeyTable
from kgtrain.evidence.candidates import CandidateFinder
from kgtrain.evidence.explaining import Explainer
from kgtrain.evidence.limits import MiningLimits
from kgtrain.evidence.neighbour_features import Vectors
from kgtrain.evidence.reranker import FittedReranker, Shortlister
from kgtrain.evidence.tied import TiedCandidates
from kgtrain.evidence.words import WordIndex
from kgtrain.files import PathLike
from kgtrain.kg.graph import HEAD, TAIL, KnowledgeGraph, no_triples
from kgtrain.kg.index import GraphIndex, GraphScan
from kgtrain.kg.known import Queries
from kgtrain.kg.learned import among_hashed, hashed, with_inherited
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.kg.twins import Twins
from kgtrain.machine import usable_cores
from kgtrain.models import Model
from kgtrain.models.ensemble import Ensemble, Member
from kgtrain.models.tables import ENTITY
from kgtrain.ranking.ensemble import scorer_for
from kgtrain.ranking.ranker import Ranker
from kgtrain.ranking.reranking import Reranker
from kgtrain.ranking.spreading import SpareDevices
from kgtrain.ranking.top import Nonsense
from kgtrain.ranking.vectors import VectorRanker
from kgtrain.runs.attachments import CALIBRATION, RERANKER, Stored
from kgtrain.runs.folder import CHECKPOINTS, RunFolder
from kgtrain.runs.manifest import Manifest
from kgtrain.runs.snapshots import saved_model
from kgtrain.runs.trained_rows import trained_rows
from kgtrain.training.folding import FoldIn
from kgtrain.training.neighbours import encode_all
from kgtrain.training.recipe import build_model, fp32_kernels


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    with using(device), threads(usable_cores()):
        yield


@dataclass
class LoadedRun:
    """The files are mapped or read at once, since a trainer may replace them. All else is built when first needed.

    The first four fields suffice for a model that has no folder.
    """

    config: Config
    graph: KnowledgeGraph
    tables: Mapping[str, Tensor]  # on the host
    device: torch.device
    spare_devices: Sequence[torch.device] = ()
    is_asked_once: bool = True  # If so, an index or a copy of the tables would cost more than it saves.
    name: str = "this run"
    manifest: Manifest = field(default_factory=lambda: Manifest(status="finished"))
    fingerprint: int = 0
    stored_reranker: Stored = field(default_factory=Stored)
    stored_calibration: Stored = field(default_factory=Stored)
    shortlister: Shortlister | None = None  # of its re-ranker, once that is built
    _notes: set[str] = field(default_factory=set)

    @classmethod
    def open(cls, run: PathLike, device: str | int, *, is_asked_once: bool = True) -> "LoadedRun":
        return RunFolder.read(run, lambda folder: cls.read(folder, device, is_asked_once=is_asked_once))

    @classmethod
    def read(cls, folder: RunFolder, device: str | int, *, is_asked_once: bool = True) -> "LoadedRun":
        (chosen, *spare), config, graph = devices_named(device), folder.config(), folder.graph()
        snapshot = saved_model(folder, model := _model_of(config, folder.manifest), graph)
        if model.encoder and snapshot.path.parent.name == CHECKPOINTS:  # A checkpoint has only the encoder's inputs.
            tables = snapshot.load(model.tables)
            with using(chosen):
                tables |= encode_all(model, graph, tables, chosen)
        else:
            tables = snapshot.load(model.scoring_tables)
        return cls(
            config,
            graph,
            tables,
            chosen,
            spare_devices=spare,
            is_asked_once=is_asked_once,
            name=str(folder.path),
            manifest=folder.manifest,
            fingerprint=snapshot.fingerprint,
            stored_reranker=RERANKER.read(folder, snapshot.fingerprint),
            stored_calibration=CALIBRATION.read(folder, snapshot.fingerprint),
        )

    def _note_once(self, level: int, note: str) -> None:
        if note not in self._notes:
            self._notes.add(note)
            log.log(level, "%s", note)

    # The graph

    @cached_property
    def index(self) -> GraphScan:
        return GraphScan(self.graph) if self.is_asked_once else GraphIndex(self.graph)

    def lookup(self, skip_unknown: bool = False) -> NameLookup:
        return NameLookup(self.index, skip_unknown=skip_unknown)

    @cached_property
    def trained(self) -> TrainedRows:
        return trained_rows(self.manifest, self.config, self.graph)

    def query_lookup(self, skip_unknown: bool = False, ranker: Ranker | None = None) -> NameLookup:
        """For the names of a question, which need trained rows, or else features that the ranker uses.

        Held-out triples are ranked with or without.
        """
        trained = ranker.answerable(self.trained) if ranker else self.trained
        return NameLookup(self.index, skip_unknown=skip_unknown, trained=trained)

    def nonsense(self, ranker: Ranker) -> Nonsense:
        return Nonsense(np.flatnonzero(~ranker.answerable(self.trained).entities), ~self.graph.has_self_loops)

    @cached_property
    def adjacency(self) -> Adjacency:
        if not len(self.graph.train):
            raise InputError("this run has no training triples, and so no paths. Import its model again, with --data.")
        return Adjacency.of(self.graph.train, len(self.graph.entities))

    @cached_property
    def twins(self) -> Twins:
        return Twins.of(self.graph.train)

    @cached_property
    def missing_answers(self) -> MissingAnswers:
        return MissingAnswers(self.adjacency)

    # The rankers

    @cached_property
    def model(self) -> Model:
        return _model_of(self.config, self.manifest)

    @cached_property
    def entity_rows(self) -> Vectors:
        return (table := self.tables[ENTITY].numpy()), table[:0]

    @cached_property
    def fold_in(self) -> FoldIn:
        return FoldIn(self.vectors.scorer, self.trained.entities, self.twins)

    @cached_property
    def vectors(self) -> Ranker:
        """With the tables on the device, unless they would crowd it. They then pass through it in blocks."""
        tables, device, kernels_for = self.tables, self.device, cache(partial(fp32_kernels, self.config))
        with using(device):
            size = sum(table.nbytes for table in tables.values())
            if device != CPU and not self.is_asked_once and 2 * size < accelerator().card(device.index).free_bytes:
                tables = {name: table.to(device) for name, table in tables.items()}
            scorer = scorer_for(self.model, tables, kernels_for(device))
        return VectorRanker(scorer, SpareDevices(self.spare_devices, kernels_for) if self.spare_devices else None)

    def ranker(self, rerank: bool = True) -> Ranker:
        """The best that the run has, or without `rerank` its vectors alone."""
        return self._best_ranker if rerank else self.vectors

    @cached_property
    def _best_ranker(self) -> Ranker:
        return self.ranker_with(self.fitted_reranker) if self.fitted_reranker else self.vectors

    def ranker_with(self, fitted: FittedReranker) -> Ranker:
        if not fitted.combiner:
            log.info("The re-ranker did not beat the vectors, so these rank alone.")
            return self.vectors
        self._note_once(
            logging.INFO,
            f"Re-ranked by paths{' and features' * bool(fitted.network)}. --no-rerank gives the vectors alone.",
        )
        self.shortlister = shortlister = Shortlister(
            self.vectors.scorer, self.candidate_finder(fitted), fitted.combiner
        )
        # An older re-ranker keeps its scores, since its run's probabilities were fitted to them.
        log_chances = self.missing_answers.log_chances if fitted.summary.get("across_queries") else None
        return Reranker(
            self.vectors,
            self._as_validated(fitted),
            self.adjacency.answers,
            shortlister,
            log_chances,
            shortlister.described,
        )

    def graph_as_learned(self, rerank: bool = True) -> KnowledgeGraph:
        """The graph by which `ranker(rerank)` is judged. A borrowed combiner has learned another run's triples."""
        fitted = self.sound_reranker if rerank else None
        return self.graph_as_learned_by(fitted)

    def graph_as_learned_by(self, fitted: FittedReranker | None) -> KnowledgeGraph:
        graph = self._as_validated(fitted)
        if not (fitted and fitted.combiner) or fitted.fitted_on is None:
            return graph
        # This run's validation triples are ranked out of fold, whichever run the combiner was fitted to.
        valid = hashed(graph, graph.valid if graph.is_validated else no_triples())
        return with_inherited(graph, fitted.fitted_on[~among_hashed(fitted.fitted_on, valid)])

    def _as_validated(self, fitted: FittedReranker | None) -> KnowledgeGraph:
        is_fitted_here = self.was_calibrated or (fitted and fitted.fitted_on is None)
        is_unused = self.config.ignores_validation and not is_fitted_here
        return replace(self.graph, is_validated=False) if is_unused else self.graph

    # The rules

    @cached_property
    def fitted_reranker(self) -> FittedReranker | None:
        """None if the run has none that fits its model. A damaged one is refused."""
        stored = self.stored_reranker
        if stored.damage:
            raise stored.damage
        if stored.is_stale:
            log.warning(
                "the re-ranker is stale, as the model has changed, so the vectors rank alone. Run: kgtrain rerank %s",
                shlex.quote(self.name),
            )
        return FittedReranker.from_arrays(stored.arrays) if stored.arrays else None

    @property
    def sound_reranker(self) -> FittedReranker | None:
        """The same for a caller that can do without, and so need not hear why there is none."""
        return self.fitted_reranker if self.stored_reranker.arrays else None

    def candidate_finder(self, fitted: FittedReranker) -> CandidateFinder:
        tied = TiedCandidates(self.adjacency, fitted.ties, self.twins if fitted.ties else None)
        by_features = fitted.network and FeatureEvidence(self.graph, fitted.network, self.key_table(fitted), self.words)
        return CandidateFinder(
            self.graph, self.adjacency, self.entity_rows, fitted.rules, fitted.limits, tied, by_features
        )

    def key_table(self, fitted: FittedReranker) -> KeyTable:
        assert fitted.keys is not None
        return KeyTable.of(fitted.keys)

    @cached_property
    def words(self) -> WordIndex | None:
        return None if self.graph.texts is None else WordIndex.of(self.graph.texts)

    @cached_property
    def explainer(self) -> Explainer:
        """Rules follow from the graph alone, so a run without a re-ranker can mine them as it goes."""
        if fitted := self.sound_reranker:
            return Explainer(self.graph, self.adjacency, fitted.limits, fitted.rules)
        limits = MiningLimits.of(self.config.rerank.model_copy(update={"effort": 1.0}), self.graph)
        return Explainer(self.graph, self.adjacency, limits, {})

    # The probabilities

    @cached_property
    def feature_extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self.graph, self.adjacency, self.missing_answers)

    @property
    def was_calibrated(self) -> bool:
        return CALIBRATION.name in self.manifest.attachments

    @cached_property
    def _calibration(self) -> Calibration | None:
        """Without the maps of a re-ranker that has been replaced since."""
        if self.stored_calibration.damage:
            raise self.stored_calibration.damage
        if not self.stored_calibration.arrays:
            return None
        calibration = Calibration.from_arrays(self.stored_calibration.arrays)
        is_current = calibration.summary["reranker"] == self.stored_reranker.file
        return calibration if is_current else calibration.of_ranker(self.vectors)

    def calibration(self, ranker: Ranker) -> Calibration:
        if calibration := self._calibration_of(ranker):
            return calibration
        raise InputError(self._why_uncalibrated())

    def calibration_if_any(self, ranker: Ranker) -> Calibration | None:
        """For a command that can do without. It warns of a stale one, and still refuses a damaged one."""
        if not (calibration := self._calibration_of(ranker)) and self.was_calibrated:
            self._note_once(logging.WARNING, self._why_uncalibrated())
        return calibration

    def _calibration_of(self, ranker: Ranker) -> Calibration | None:
        return self._calibration if self._calibration and self._calibration.of_ranker(ranker).maps else None

    def _why_uncalibrated(self) -> str:
        if not self.was_calibrated:
            return "this run has no probabilities yet. Fit them with `kgtrain calibrate`."
        changed = "model" if self.stored_calibration.is_stale else "re-ranker"
        return f"the probabilities are stale, as the {changed} has changed. Run `kgtrain calibrate` again."

    def probabilities(self, ranker: Ranker, side: str, triples: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """(n,) for the ranker's scores of triples as queries of that side.

        NaN where an entity has only features, since the fit has seen none such.
        """
        calibration = self.calibration(ranker)
        self._note_once(logging.INFO, describe_meaning(calibration.summary))
        features = self.feature_extractor.features(ranker, Queries.one_side(triples, side)[0], scores)
        has_rows = self.trained.entities[triples[:, [HEAD, TAIL]]].all(1)
        return np.where(has_rows, calibration.probabilities(ranker, side, features), np.nan)


def _model_of(config: Config, manifest: Manifest) -> Model:
    members = [Member(build_model(Config(model=member.model)), member.weight) for member in manifest.members]
    return Ensemble(members) if members else build_model(config)
