"""The contract of a ranker: `eval`, `predict`, `score` and `explain` agree on one order.

The oracle is the table of every entity's `score` for each query, from which plain NumPy works the ranks out.
"""

import numpy as np
import pytest
from support import ROOT, write_tsv

import kgtrain
from kgtrain.kg.trained_rows import TrainedRows
from kgtrain.ranking.ranker import Ranker
from kgtrain.runs.folder import RunFolder

# A stored run, and whether to re-rank. A new ranker needs a line here.
RANKERS = {
    "dot product": ("reranked-format-2", False),
    "distance, without reciprocal relations": ("imported-format-2", False),
    "ensemble": ("ensemble-format-2", False),
    "re-ranker": ("reranked-format-2", True),
    "re-ranker of an ensemble": ("ensemble-format-2", True),
}
SIDES = pytest.mark.parametrize("side", ["tail", "head"])


class Case:
    def __init__(self, name, rerank):
        folder = ROOT / "tests/stored_runs" / name
        self.model, self.rerank, graph = kgtrain.load(folder, "cpu"), rerank, RunFolder.open(folder).graph()
        self.entities, relations = self.model.entities, self.model.relations

        def named(triples):
            return [(self.entities[head], relations[relation], self.entities[tail]) for head, relation, tail in triples]

        self.test, self.known = named(graph.test), {each for split in graph.splits.values() for each in named(split)}
        trained = {self.entities[each] for each in graph.train[:, ::2].ravel()}
        looped = {relation for head, relation, tail in named(graph.train) if head == tail}
        self.is_listed = lambda triple: {*triple[::2]} <= trained and (triple[0] != triple[2] or triple[1] in looped)
        self.askable = [number for number, triple in enumerate(self.test) if self.is_listed(triple)][:8]
        # `eval` ranks untrained rows too, as the published protocols do. So the oracle needs their scores.
        self._unguarded = kgtrain.load(folder, "cpu")
        self._unguarded._run.trained = TrainedRows.all_but(graph, {"entities": [], "relations": []})
        self.scores = {
            side: np.array([self._scores(triple, side) for triple in self.test]) for side in ("tail", "head")
        }

    def completions(self, triple, side):
        head, relation, tail = triple
        return [(head, relation, other) if side == "tail" else (other, relation, tail) for other in self.entities]

    def _scores(self, triple, side):
        table = self._unguarded.score(self.completions(triple, side), side=side, rerank=self.rerank)
        return table["score"].to_numpy()

    def ranks(self, side, competes):
        ranks = []
        for triple, scores in zip(self.test, self.scores[side], strict=True):
            triples = self.completions(triple, side)
            others = [other != triple and competes(number, other) for number, other in enumerate(triples)]
            gaps = scores[others] - scores[triples.index(triple)]
            ranks.append(1 + (gaps > 0).sum() + (gaps == 0).sum() / 2)
        return np.array(ranks)


@pytest.fixture(scope="module", params=RANKERS)
def case(request):
    return Case(*RANKERS[request.param])


def test_every_ranker_is_held_to_the_contract():
    def loaded(name, rerank):
        return kgtrain.load(ROOT / "tests/stored_runs" / name, "cpu")._run.ranker(rerank)

    assert {type(loaded(*each)) for each in RANKERS.values()} == set(Ranker.__subclasses__())


@SIDES
def test_eval_counts_the_entities_that_score_higher(case, side):
    write_tsv("lists.tsv", [case.entities[::3]] * len(case.test))
    for options, competes in [
        ({"side": side}, lambda _, triple: triple not in case.known),
        ({"side": side, "raw": True}, lambda *_: True),
        ({f"{side}_candidates": "lists.tsv"}, lambda number, _: number % 3 == 0),
    ]:
        result, ranks = case.model.evaluate(rerank=case.rerank, **options), case.ranks(side, competes)
        assert result["reranked"] == case.rerank
        assert (result["mrr"], result["mr"]) == pytest.approx((np.mean(1 / ranks), ranks.mean()), abs=1e-12)


@SIDES
@pytest.mark.parametrize(("known", "top"), [("keep", 1000), ("exclude", 1000), ("exclude", 3)])
def test_predict_lists_the_entities_by_their_scores(case, side, known, top):
    for triple, scores in ((case.test[number], case.scores[side][number]) for number in case.askable):
        triples = case.completions(triple, side)
        order = [each for each in np.argsort(-scores, kind="stable") if case.is_listed(triples[each])]
        order = [each for each in order if known == "keep" or triples[each] not in case.known]
        slots = dict(zip(("head", "relation", "tail"), triple, strict=True)) | {side: None}
        listed = case.model.predict(**slots, top=top, known=known, rerank=case.rerank)
        assert listed[side].to_pylist() == [case.entities[each] for each in order[:top]]
        np.testing.assert_array_equal(listed["score"].to_numpy(), scores[order[:top]])


@SIDES
def test_explain_gives_the_same_rank_and_score(case, side):
    ranks = case.ranks(side, lambda _, triple: triple not in case.known and case.is_listed(triple))
    for triple, rank, scores in ((case.test[n], ranks[n], case.scores[side][n]) for n in case.askable):
        explained = case.model.explain(*triple, side=side, rerank=case.rerank)
        assert explained["rank"] == rank
        assert explained["score"] == pytest.approx(scores[case.completions(triple, side).index(triple)], rel=1e-6)
