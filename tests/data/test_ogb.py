"""OGB's folders. The ogb package writes them, and its evaluator is the oracle. No real folder is opened."""

import gzip
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from reading_support import named, reading
from support import saved, settings

from kgtrain import InputError
from kgtrain.runs.folder import RunFolder

sys.modules["outdated"] = None  # Importing ogb would otherwise ask PyPI for a newer version.
from ogb.io import DatasetSaver  # noqa: E402
from ogb.linkproppred import Evaluator  # noqa: E402

COUNTS = {"protein": 30, "drug": 20}
STARTS = {"drug": 0, "protein": 20}
NEGATIVES = 12


def write_names(path, header, names):
    with gzip.open(path, "wt") as stream:
        stream.write("\n".join([header, *(f"{row},{name}" for row, name in reversed(list(enumerate(names))))]) + "\n")


def write_folder(name):
    """Gives it and its splits. The test split repeats a triple, and some negatives repeat in their list."""
    generator, is_typed, splits = np.random.default_rng(0), name == "biokg", {}
    cells = generator.permutation(2 * 20 * 20)
    for split, part in (("train", cells[:300]), ("valid", cells[300:330]), ("test", cells[[330, *range(330, 360)]])):
        fields = splits[split] = {"head": part // 40, "relation": part % 2, "tail": part // 2 % 20}
        if is_typed:
            fields |= {"head_type": ["drug"] * len(part), "tail_type": [("drug", "protein")[r] for r in part % 2]}
        for side in ("head", "tail") * (split != "train"):
            fields[f"{side}_neg"] = (fields[side][:, None] + generator.integers(1, 20, (len(part), NEGATIVES))) % 20
    (mapping := Path("mapping")).mkdir()
    (mapping / "README.md").touch()
    edges = np.stack([splits["train"]["head"], splits["train"]["tail"]])
    if is_typed:
        graph = {"edge_index_dict": {("drug", "binds", "protein"): edges}, "num_nodes_dict": COUNTS}
        for kind, count in COUNTS.items():
            write_names(mapping / f"{kind}_entidx2name.csv.gz", "ent idx,ent name", range(100, 100 + count))
        write_names(mapping / "relidx2relname.csv.gz", "rel idx,rel name", ["drug-drug", "drug-protein"])
    else:
        graph = {"edge_index": edges, "num_nodes": 25}
        write_names(mapping / "nodeidx2entityid.csv.gz", "node idx,entity id", [f"Q{row}" for row in range(25)])
        write_names(mapping / "reltype2relid.csv.gz", "reltype,rel id", ["P31", "P17"])
    saver = DatasetSaver(f"ogbl-{name}", is_hetero=is_typed, version=1)
    saver.save_graph_list([graph])
    # It saves only arrays, where ogbl-biokg has lists of types.
    saver.save_split({key: {f: np.array(each[f]) for f in each} for key, each in splits.items()}, "random")
    saver.copy_mapping_dir(mapping)
    return Path(saver.dataset_dir), splits


def as_three_files(folder, splits, **options):
    """As the downloads have them: with the module name of NumPy 1, and perhaps in torch's older format."""
    (folder / "split/random/split_dict.pt").unlink()
    for split, fields in splits.items():
        torch.save(fields, path := folder / f"split/random/{split}.pt", **options)
        if options:
            path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))


def metrics_of_ogb(name, run, fields):
    """DistMult's scores, by the ids that OGB's own examples use."""
    tables = {key: torch.tensor(array).double() for key, array in saved(run).items()}
    starts = {
        side: np.array([STARTS[kind] for kind in fields.get(f"{side}_type", ["drug"])]) for side in ("head", "tail")
    }
    scores = []
    for side, other in (("tail", "head"), ("head", "tail")):
        queries = (
            tables["entity"][fields[other] + starts[other]]
            * tables["relation"][2 * fields["relation"] + (side == "head")]
        )
        candidates = np.column_stack([fields[side], fields[f"{side}_neg"]]) + starts[side][:, None]
        scores.append((queries[:, None] * tables["entity"][candidates]).sum(2))
    scores = torch.cat(scores)
    result = Evaluator(f"ogbl-{name}").eval({"y_pred_pos": scores[:, 0], "y_pred_neg": scores[:, 1:]})
    return {key.removesuffix("_list"): pytest.approx(float(values.mean()), abs=1e-6) for key, values in result.items()}


@pytest.mark.parametrize(("name", "options"), [("biokg", {"_use_new_zipfile_serialization": False}), ("wikikg2", {})])
def test_train_and_eval_give_the_metric_of_ogb(cli, name, options):
    folder, splits = write_folder(name)
    together = reading(folder).graph.digests
    as_three_files(folder, splits, **options)
    assert reading(folder).graph.digests == together
    trained = cli("train", "--data", folder, "--out", "run", "--json", *settings("model.name=distmult")).json
    shutil.rmtree(folder)
    for split in ("valid", "test"):
        expected = metrics_of_ogb(name, "run", splits[split])
        for result in (trained[split], cli("eval", "run", "--split", split, "--json").json):
            assert {key: result[key] for key in expected} == expected
            assert (result["protocol"]["candidates"], result["protocol"]["entities"]) == ("given", NEGATIVES)
    assert cli("eval", "run", "--everything", "--json").json["protocol"]["candidates"] == "all"
    assert cli("eval", "run", "--side", "head", "--sample", 5, "--json").json["queries"] == 5
    np.save("run/graph/test_tail.npy", np.load("run/graph/test_head.npy"))
    assert "damaged" in cli("eval", "run", status=2).err


def test_shards_and_updates_keep_the_metric(cli):
    folder, splits = write_folder("biokg")
    sharded = settings("model.name=distmult", "parallel.table=sharded", "parallel.workers=2")
    result = cli("train", "--data", folder, "--out", "run", "--json", *sharded).json
    assert result["test"]["mrr"] == metrics_of_ogb("biokg", "run", splits["test"])["mrr"]
    Path("new.tsv").write_text("drug::100\tdrug-protein\tprotein::new\n")
    result = cli("update", "run", "new.tsv", "--out", "next", "train.steps=5", "--json").json
    assert result["test"]["mrr"] == metrics_of_ogb("biokg", "next", splits["test"])["mrr"]


def test_ids_count_within_each_type():
    folder, splits = write_folder("biokg")
    rows = zip(*(splits["train"][field] for field in ("head", "tail_type", "tail")), strict=True)
    expected = [(f"drug::{100 + head}", f"drug-{kind}", f"{kind}::{100 + tail}") for head, kind, tail in rows]
    assert named(reading(folder).graph) == expected


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value, 2))])
def test_no_pickle_runs_code(save):
    folder, _ = write_folder("wikikg2")
    save({"train": Touches()}, folder / "split/random/split_dict.pt")
    with pytest.raises(InputError, match="runs no code from a pickle"):
        reading(folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_neg": np.full((31, 3), 20)}, "head_neg holds an id that mapping/ has no name for"),
        ({"tail_neg": np.zeros((2, 3), int)}, "one row for each triple"),
        ({"tail_type": ["gene"] * 31}, "tail_type must give each triple a type"),
    ],
)
def test_splits_that_do_not_fit_their_names(changes, message):
    folder, splits = write_folder("biokg")
    as_three_files(folder, splits | {"test": splits["test"] | changes})
    with pytest.raises(InputError, match=message):
        reading(folder)


def test_the_gate_keeps_the_given_candidates_after_a_removal(cli):
    cli("train", "--data", write_folder("biokg")[0], "--out", "run", *settings("model.name=distmult"))
    graph = RunFolder.open("run").graph()
    Path("erased.txt").write_text(graph.entities[graph.test[0, 0]].as_py())
    cli("update", "run", "--remove-entities", "erased.txt", "--freeze", "all", "--out", "next", "parallel.devices=cpu")
    old, new = cli("compare", "run", "next", "--require", "not-worse", "--json").json["runs"]
    assert old["protocol"]["candidates"] == "given"
    assert old["mrr"] == new["mrr"]  # No row has changed, and both meet the same candidates.
