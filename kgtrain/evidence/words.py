"""The words that entities' texts share. An encoder blurs that one text names another entity, and these keep it.

A text's *title* is its first words, up to a comma, a colon or the like. Words are cut to a stem of a few letters.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from kgtrain.evidence.adjacency import Adjacency, all_edges, edges_by
from kgtrain.jit import helper, kernel
from kgtrain.kg.graph import find_ids

# The opening is the first words after the title. Whatever is late in either of the two counts as the rest.
_PARTS = "title", "opening", "rest"
_TITLE, _OPENING, _REST = range(3)
WORD_FEATURES = (
    *(
        f"share of the {one}'s title in the {other}'s {part}"
        for one, other in (("candidate", "anchor"), ("anchor", "candidate"))
        for part in _PARTS
    ),
    *(f"weight of the {end}'s title" for end in ("candidate", "anchor")),
    *("weight of the words in both texts", "the same as a cosine"),
)
# Where the groups of `WORD_FEATURES` start, after the first.
_OF_ANCHOR, _TITLES, _SHARED = 3, 6, 8
_STEM_LETTERS, _WORDS_IN_A_PART, _MOST_WORDS = 6, 8, 64
# A word that more texts than this have points at no entity.
_MOST_MENTIONS = 100


class Words(NamedTuple):
    """A graph whose first nodes are the V stems, with the entities after them. A relation is a part of a text."""

    graph: Adjacency
    weights: ndarray  # (V,) float32: the logarithm of how rare each is


class WordIndex(NamedTuple):
    stems: pa.LargeStringArray
    words: Words

    @classmethod
    def of(cls, texts: pa.LargeStringArray) -> "WordIndex":
        owners, parts, stems = _stems(texts)
        encoded = stems.dictionary_encode()
        count, ids = len(encoded.dictionary), encoded.indices.to_numpy()
        graph = Adjacency.of(np.stack([count + owners, parts, ids], axis=1).astype(np.int32), count + len(texts))
        mentions = np.diff(graph.first_edge[graph.first_group[: count + 1]])
        total = pc.not_equal(texts, "").true_count
        return cls(encoded.dictionary, Words(graph, np.log1p(total / mentions.clip(1)).astype(np.float32)))

    def extended(self, entities: ndarray, texts: pa.LargeStringArray, count: int) -> "WordIndex":
        """With the texts of some entities, of which there are now `count`. A new word matches nothing."""
        owners, parts, stems = _stems(texts)
        triples = np.stack([len(self.stems) + entities[owners], parts, find_ids(stems, self.stems)], axis=1)
        graph = self.words.graph.extended(triples[triples[:, 2] >= 0].astype(np.int32), len(self.stems) + count)
        return self._replace(words=self.words._replace(graph=graph))


def _stems(texts: pa.LargeStringArray) -> tuple[ndarray, ndarray, pa.LargeStringArray]:
    """For each word: its text's position, its part, and its stem."""
    halves = pc.extract_regex(pc.utf8_lower(texts), r"(?s)^\W*(?P<title>.*?)(?:[,:;(\n]|\.\s|$)(?P<body>.*)")
    owners, parts, stems = [], [], []
    for half, first in ((halves.field("title"), _TITLE), (halves.field("body"), _OPENING)):
        # Punctuation and the s of a plural become a space.
        spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(half, r"s?(?:[^\pL\pN]+|$)", " "))
        lists = pc.list_slice(pc.split_pattern(spaced, " "), 0, _MOST_WORDS)
        words, owner = pc.list_flatten(lists), pc.list_parent_indices(lists).to_numpy()
        is_late = np.arange(len(owner)) - np.searchsorted(owner, owner) >= _WORDS_IN_A_PART
        is_word = pc.not_equal(words, "").to_numpy(zero_copy_only=False)
        owners.append(owner[is_word])
        parts.append(np.where(is_late, _REST, first)[is_word])
        stems.append(pc.utf8_slice_codeunits(words.filter(is_word), 0, _STEM_LETTERS))
    return np.concatenate(owners), np.concatenate(parts), pa.concat_arrays(stems)


@helper
def mark_mentions(words: Words, anchor: int, marks: ndarray, value: int) -> None:
    """Set the (entities,) marks of those whose title has a word of the anchor's text, and the other way round."""
    graph, first_entity = words.graph, len(words.weights)
    for part in range(len(_PARTS)):
        start, stop = edges_by(graph, first_entity + anchor, 2 * part)
        for word in graph.neighbours[start:stop]:
            first, last = all_edges(graph, word) if part == _TITLE else edges_by(graph, word, 2 * _TITLE + 1)
            if last - first <= _MOST_MENTIONS:
                for node in graph.neighbours[first:last]:
                    marks[node - first_entity] = value


@helper
def _mark_parts(words: Words, entity: int, parts: ndarray, are_set: bool) -> tuple[float, float]:
    """Set or clear, for each of the text's words, a bit in the (V,) `parts` for each part that has the word.

    Gives the total weight of the title's words, and that of all.
    """
    title = whole = 0.0
    for part in range(len(_PARTS)):
        start, stop = edges_by(words.graph, len(words.weights) + entity, 2 * part)
        for word in words.graph.neighbours[start:stop]:
            parts[word] = parts[word] | 1 << part if are_set else 0
            title, whole = title + words.weights[word] * (part == _TITLE), whole + words.weights[word]
    return title, whole


@kernel
def describe_by_words(words: Words, anchor: int, parts: ndarray, candidates: ndarray, features: ndarray) -> None:
    """Write the features of the (C,) candidates into a (C, features) array of zeros. `parts` is all 0 between calls."""
    anchor_title, anchor_whole = _mark_parts(words, anchor, parts, True)
    for place in range(len(candidates)):
        if candidates[place] < 0:
            continue
        row, title, whole = features[place], 0.0, 0.0
        for part in range(len(_PARTS)):
            start, stop = edges_by(words.graph, len(words.weights) + candidates[place], 2 * part)
            for word in words.graph.neighbours[start:stop]:
                weight = words.weights[word]
                title, whole = title + weight * (part == _TITLE), whole + weight
                row[_SHARED] += weight * (parts[word] > 0)
                row[_OF_ANCHOR + part] += weight * (parts[word] >> _TITLE & 1) / max(1e-9, anchor_title)
                if part == _TITLE:
                    for other in range(len(_PARTS)):
                        row[other] += weight * (parts[word] >> other & 1)
        for other in range(len(_PARTS)):
            row[other] /= max(1e-9, title)
        row[_TITLES], row[_TITLES + 1] = np.log1p(title), np.log1p(anchor_title)
        row[_SHARED], row[_SHARED + 1] = np.log1p(row[_SHARED]), row[_SHARED] / max(1e-9, np.sqrt(whole * anchor_whole))
    _mark_parts(words, anchor, parts, False)
