"""`data.text`: reading descriptions, encoding them, and asking by meaning."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from support import ON_CPU, settings, train, write_splits, write_tsv
from text_support import build_encoder, library_triples, text_of, vector_of

import kgtrain
from kgtrain.config.schema import DataConfig, TextConfig
from kgtrain.data.features import with_features
from kgtrain.data.formats.descriptions import read_descriptions
from kgtrain.data.text_encoder import TextEncoder
from kgtrain.evidence.words import WORD_FEATURES, WordIndex, describe_by_words
from kgtrain.kg.graph import KnowledgeGraph, names_array

NAMES = [*(f"paper::{n}" for n in range(303)), *(f"shelf::{n}" for n in range(12))]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    write_splits(folder / "data", library_triples(), held_out=70)
    write_tsv(folder / "text.tsv", [(name, text_of(name)) for name in NAMES])
    given = f"data.text={folder}/text.tsv", f"text.model={build_encoder(folder)}", "rerank.longest=2", "eval.every=0"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KGTRAIN_CACHE", str(folder / "cache"))
        result = train(folder / "data", folder / "run", *given)
    assert result["test"]["mrr"] > result["rerank"]["vectors"]["test"]["mrr"] + 0.3
    return folder


RDFS = "<http://www.w3.org/2000/01/rdf-schema#"
FILES = {
    "lines.txt": 'a\tAda: wrote "notes", and more\nb\nc\tCy\n',
    "header.tsv": '\ufeffentity\tdescription\r\na\tAda: wrote "notes", and more\r\nc\tCy\r\n',
    "pairs.csv": 'a,"Ada: wrote ""notes"", and more"\nc,Cy\n',
    "names first.txt": 'b\na\tAda\twrote "notes", and more\nc\tCy\n',
    "quoted.tsv": '"drug"\t"summary"\n"a"\t"Ada: wrote ""notes"", and more"\n"c"\t"Cy"\n',
    "series.csv": ',0\na,"Ada: wrote ""notes"", and more"\nb,\n,\nc,Cy\n',
    "reversed.csv": 'description,id\n"Ada: wrote ""notes"", and more",a\nCy,c\n',
    "labels.tsv": 'id\tname\tkind\na\tAda: wrote "notes", and more\tperson\nc\tCy\tperson\n',
    "abstracts.tsv": 'id\ttitle\tyear\tabstract\na\tAda\t1843\twrote "notes", and more\nc\tCy\t\t\n',
    "nodes.csv": 'id,name,description\na,Ada,"wrote ""notes"", and more"\nb,,\nc,Cy,\n',
    "nodes.jsonl": '{"id": "a", "description": "Ada: wrote \\"notes\\", and more"}\n{"id": "c", "description": "Cy"}\n',
    "graph.nt": f'<a> {RDFS}label> "Adda"@de .\n<a> {RDFS}label> "Ada"@en .\n<a> <knows> <b> .\n'
    f'<c> {RDFS}label> "Cy" .\n<a> {RDFS}comment> "wrote \\"notes\\", and more" .\n<b> <age> "3" .\n',
    "graph.ttl": f'@prefix r: {RDFS}> .\n<a> r:comment \'wrote "notes", and more\' ; r:label "Ada" .\n'
    '<c> r:label "Cy" .\n',
}


@pytest.mark.parametrize("file", FILES)
def test_every_source_gives_the_same_texts(file):
    Path(file).write_text(FILES[file])
    texts = {name: text for name, text, _ in read_descriptions(Path(file), DataConfig())}
    assert texts == {"a": 'Ada: wrote "notes", and more', "c": "Cy"}


@pytest.mark.parametrize("columns", [["id", "description"], ["id", "kind", "description"]])
@pytest.mark.parametrize("delimiter", "\t,")
def test_a_description_may_have_several_lines(columns, delimiter):
    texts = {"007": 'A spy.\nHe says "no",\toften.', "name": "name", "c": '"Cy" for short'}
    frame = pd.DataFrame({"id": texts.keys(), "kind": "person", "description": texts.values()})
    frame[columns].to_csv("texts", sep=delimiter, index=False)
    assert {name: text for name, text, _ in read_descriptions(Path("texts"), DataConfig())} == texts


@pytest.mark.parametrize(
    ("content", "cause"),
    [("a,Ada\nb,Bo, who sings\nc,Cy\n", "line 2.*double quotes"), ("id,name,bio\na,Ada,wrote\n", "`description`")],
)
def test_no_part_of_a_description_is_dropped(content, cause):
    Path("texts").write_text(content)
    with pytest.raises(kgtrain.InputError, match=cause):
        read_descriptions(Path("texts"), DataConfig())


def test_the_label_of_a_relation_makes_no_entity():
    Path("graph.nt").write_text(FILES["graph.nt"] + f'<knows> {RDFS}label> "knows" .\n')
    graph = KnowledgeGraph(names_array(["a", "b"]), names_array(["knows"]), np.array([[0, 0, 1]], np.int32))
    described = with_features(graph, DataConfig(text="graph.nt"), None, may_all_be_new=False)
    assert described.entities.to_pylist() == ["a", "b", "c"]


def test_the_run_answers_without_the_encoder_or_the_texts(cli, work, monkeypatch):
    monkeypatch.setattr("kgtrain.data.text_encoder.importlib.util.find_spec", lambda name: None)
    assert kgtrain.load(work / "run").predict("paper::301", "filed on", top=1)["tail"].to_pylist() == ["shelf::1"]
    assert cli("eval", work / "run", "--json").json["mrr"] > 0.5
    given = "--data", work / "data", f"data.text={work}/text.tsv"
    assert "pip install '.[text]'" in cli("train", *given, "--dry-run", status=2).err


def test_similar_finds_entities_by_meaning(cli, work):
    from sentence_transformers import SentenceTransformer

    found = kgtrain.load(work / "run").similar(text=["paper, old dune", "=1+1"], top=5).to_pylist()
    texts = ["paper, old dune", *map(text_of, NAMES)]
    vectors = SentenceTransformer(str(work / "encoder")).encode(texts, normalize_embeddings=True)
    cosines = dict(zip(NAMES, vectors[1:] @ vectors[0], strict=True))
    best = sorted(cosines.values(), reverse=True)[:5]
    assert best[-1] > np.median(list(cosines.values())) + 0.02
    assert [row["score"] for row in found[:5]] == pytest.approx(best, abs=0.005)
    assert [cosines[row["neighbour"]] for row in found[:5]] == pytest.approx(best, abs=0.005)
    assert cli("similar", work / "run", "--text", "=1+1", "--top", "1").out.splitlines()[1].startswith("'=1+1\t")


def test_new_entities_bring_text_and_other_weights_are_refused(cli, work):
    texts = {name: text_of(name) for name in ("paper::400", "paper::401")}
    write_tsv("new.tsv", [("paper::400", "cites", "paper::7")])
    command = "update", work / "run", "new.tsv", f"data.text={write_tsv('more.tsv', texts.items())}", "--freeze", "all"
    other = build_encoder(Path("other").absolute(), seed=1)
    assert "other weights" in cli(*command, f"text.model={other}", "--out", "grown", status=2).err
    assert "other weights" in cli("similar", work / "run", "--text", "dune", "--encoder", other, status=2).err
    shutil.copytree(work / "encoder", "copy")
    assert "Encoding 2 texts" in cli(*command, "text.model=copy", "--out", "grown", *ON_CPU).err
    for model in (kgtrain.load("grown"), kgtrain.load(work / "run").extended("new.tsv", text=texts)):
        assert model.predict(list(texts), "filed on", top=1)["tail"].to_pylist() == ["shelf::4", "shelf::5"]
        assert model.similar(text=texts["paper::401"], top=1)["description"].to_pylist() == [texts["paper::401"]]


def test_a_new_text_replaces_the_old_one_and_a_blank_one_is_refused(work):
    model, text = kgtrain.load(work / "run"), {"paper::301": text_of("paper::5")}
    changes = kgtrain.load_config(None, [f"data.text={write_tsv('new.tsv', text.items())}", *ON_CPU])
    kgtrain.update(work / "run", None, "grown", changes, freeze="all")
    in_memory, stored = (
        each.predict("paper::301", "filed on") for each in (model.extended(text=text), kgtrain.load("grown"))
    )
    assert stored["tail"][0].as_py() == "shelf::5"
    assert in_memory["score"].to_pylist() == pytest.approx(stored["score"].to_pylist(), abs=0.01)
    for ask in (lambda: model.similar(text=[" "]), lambda: model.extended(text={"new": ""})):
        with pytest.raises(kgtrain.InputError, match="blank"):
            ask()


def test_a_frozen_update_learns_a_new_kind_of_features(cli, work):
    given = f"data.features={write_tsv('vectors.tsv', [(name, *vector_of(name)[:12]) for name in NAMES])}"
    result = cli("update", work / "run", given, "--freeze", "all", *ON_CPU, "--out", "run", "--json")
    assert [each["width"] for each in result.json["rerank"]["features"]["sets"]] == [12, 32]
    assert kgtrain.load("run").predict("paper::301", "filed on", top=1)["tail"].to_pylist() == ["shelf::1"]


def test_shuffled_descriptions_gain_nothing(cli, work):
    write_tsv("text.tsv", zip(NAMES, map(text_of, np.random.default_rng(0).permutation(NAMES).tolist()), strict=True))
    given = "data.text=text.tsv", f"text.model={work}/encoder", "rerank.longest=2"
    assert not cli("train", "--data", work / "data", *settings(*given), "--json").json["rerank"]["features"]["used"]


def test_texts_are_cached_by_text_and_encoder_and_cuts_are_counted(work, caplog):
    caplog.set_level("INFO", "kgtrain")
    encoder, texts = TextEncoder(str(work / "encoder"), CPU), ["moss", "tide " * 14, "tide " * 15, "fern"]
    first = encoder.cached_vectors(names_array(texts[:3]))
    assert "1 text is cut to the encoder's length of 16" in caplog.text
    second = encoder.cached_vectors(names_array(texts[::-1]))
    assert "Encoding 1 text " in caplog.text
    np.testing.assert_array_equal(first, second[:0:-1])
    np.testing.assert_allclose(second, encoder.vectors(texts[::-1]), atol=0.03)
    other = TextEncoder(str(build_encoder(Path("other"), seed=1)), CPU)
    assert np.abs(other.cached_vectors(names_array(texts[:1])) - first[0]).max() > 0.1


def test_no_code_is_run_and_no_pickle_is_loaded(work):
    from safetensors.torch import load_file

    pickled, scripted = (Path(shutil.copytree(work / "encoder", name)) for name in ("pickled", "scripted"))
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    (scripted / "own.py").write_text("open('ran', 'w')\nclass Transformer: ...\n")
    modules = json.loads((scripted / "modules.json").read_text())
    (scripted / "modules.json").write_text(json.dumps([modules[0] | {"type": "own.Transformer"}, *modules[1:]]))
    for folder, cause in ((pickled, "loads no pickle"), (scripted, "runs none")):
        with pytest.raises(kgtrain.InputError, match=cause):
            TextEncoder(str(folder), CPU)
    assert not Path("ran").exists()


def test_an_incomplete_encoder_is_refused(work):
    cut, wordless = (Path(shutil.copytree(work / "encoder", name)) for name in ("cut", "wordless"))
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:999])
    for file in wordless.glob("tokenizer*"):
        file.unlink()
    for folder, cause in ((cut, "cannot be loaded"), (wordless, "no vocabulary"), (Path("gone"), "no such folder")):
        with pytest.raises(kgtrain.InputError, match=cause):
            TextEncoder(str(folder.absolute()), CPU)


def test_words_tell_that_one_text_names_another_entity():
    texts = "Poodles, a curly DOG", "dog: an animal", "hunting dog, kept by hunters", "", "Hündin (a dog)"
    whole = WordIndex.of(names_array(texts))
    grown = WordIndex.of(names_array(texts[:3])).extended(np.array([4]), names_array(texts[4:]), 5)
    column = WORD_FEATURES.index("share of the candidate's title in the anchor's opening")
    for index, anchor in ((whole, 0), (whole, 4), (grown, 4)):
        features = np.zeros((4, len(WORD_FEATURES)), np.float32)
        describe_by_words(index.words, anchor, np.zeros(len(index.stems), np.int8), np.array([1, 2, 3, -1]), features)
        dog, hunting = (index.words.weights[index.stems.to_pylist().index(stem)] for stem in ("dog", "huntin"))
        assert features[:, column] == pytest.approx([1, dog / (dog + hunting), 0, 0])


def test_the_default_encoder_knows_what_words_mean():
    try:
        encoder = TextEncoder(TextConfig().model, CPU)
    except kgtrain.InputError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    vectors = encoder.cached_vectors(pa.array(["a young dog", "puppy", "income tax"], pa.large_string()))
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.3
