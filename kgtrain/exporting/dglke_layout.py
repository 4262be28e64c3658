"""How DGL-KE lays a saved model out: the names of its files, its two config schemas, its widths and its phases."""

import json
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.schema import ModelConfig
from kgtrain.console import log
from kgtrain.data.dglke_names import MODEL_NAMES, WRITTEN_MAPS
from kgtrain.data.writing import warn_of_formulas, write_lines
from kgtrain.errors import InputError
from kgtrain.files import atomic, write_text
from kgtrain.kg.graph import KnowledgeGraph, pieces
from kgtrain.runs.arrays import write_array
from kgtrain.tables.store import row_blocks

_SIMPLE_BOUND = 20.0
# Its readers split lines at tabs, and trim all that Python takes for white space.
_UNFIT_FOR_A_MAP = r"[\t\r\n\x00]|^[\pZ\x0b\x0c\x1c-\x1f\x85\x{feff}]|[\pZ\x0b\x0c\x1c-\x1f\x85\x{feff}]$"
# The keys of the 0.1.2 release that have other names in the development tree.
_RELEASE_KEYS = {"model": "model_name", "emb_size": "hidden_dim", "max_train_step": "max_step", "emap_file": "emp_file"}


class Shape(NamedTuple):
    """What decides the meaning of DGL-KE's arrays. The fields are its flags."""

    dataset: str
    model_name: str
    hidden_dim: int
    gamma: float
    double_ent: bool
    double_rel: bool

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Shape":
        return cls(*(values[field] for field in cls._fields))

    @property
    def initial_range(self) -> float:
        return (self.gamma + 2) / self.hidden_dim

    def file(self, folder: Path, table: str) -> Path:
        return folder / f"{self.dataset}_{self.model_name}{'' if table == 'projection' else '_'}{table}.npy"

    def settings(self) -> dict[str, Any]:
        """The same score function, as kgtrain's settings."""
        name = "transe_l2" if self.model_name == "TransE" else self.model_name.lower()
        if name == "rotate" and (not self.double_ent or self.double_rel):
            raise InputError("RotatE needs --double_ent without --double_rel: an entity is complex, a relation is not.")
        if name not in ("rotate", "transr") and self.double_ent != self.double_rel:
            raise InputError(f"{self.model_name} needs both --double_ent and --double_rel, or neither.")
        if self.hidden_dim < 1 or self.initial_range <= 0:
            raise InputError("--hidden_dim must be at least 1 and --gamma above -2: they set the initial range.")
        particular: dict[str, dict[str, Any]] = {
            "rotate": {"model.phase_scale": math.pi / self.initial_range},
            "simple": {"model.score_clamp": _SIMPLE_BOUND},
            "transr": {"model.relation_dim": self.hidden_dim * (1 + self.double_rel)},
        }
        is_distance = name.startswith("trans") or name == "rotate"
        return particular.get(name, {}) | {
            "model.name": name,
            "model.dim": self.hidden_dim * (1 + self.double_ent),
            "model.gamma": self.gamma * is_distance,
            "model.reciprocal": False,
        }


def read_config(folder: Path) -> dict[str, Any]:
    """config.json in either schema, under the keys of the development tree."""
    path = folder / "config.json"
    try:
        values = {_RELEASE_KEYS.get(key, key): value for key, value in json.loads(path.read_bytes()).items()}
        shape = Shape.of(values)
        if (
            shape.model_name not in MODEL_NAMES
            or not isinstance(shape.hidden_dim, int)
            or not math.isfinite(shape.gamma)
        ):
            raise ValueError(f"the model {shape.model_name!r} of width {shape.hidden_dim!r} is not one of DGL-KE's")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Pass the folder that holds the .npy files.") from None
    except KeyError as error:
        raise InputError(f"{path} is not DGL-KE's config: it has no {error}.") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not DGL-KE's config: {error}.") from None
    return values


def write_model(
    folder: Path, flags: Mapping[str, Any], graph: KnowledgeGraph, tables: Mapping[str, np.ndarray]
) -> None:
    """The arrays, the maps and a config.json that has the keys of both schemas."""
    write_maps(folder, graph)
    warn_of_formulas(graph)
    for table, values in tables.items():
        with atomic(Shape.of(flags).file(folder, table)) as partial:
            write_array(partial, values.shape, (values[rows] for rows in row_blocks(len(values), values.shape[1])))
    values_by_key = {**flags, "emp_file": WRITTEN_MAPS[0], "rmap_file": WRITTEN_MAPS[1]}
    release = {old: values_by_key.get(new) for old, new in _RELEASE_KEYS.items()}
    write_text(folder / "config.json", json.dumps(values_by_key | release, indent=4) + "\n")


def write_maps(folder: Path, graph: KnowledgeGraph, delimiter: str = "\t") -> None:
    for file, names in zip(WRITTEN_MAPS, (graph.entities, graph.relations), strict=True):
        with atomic(folder / file) as partial, partial.open("wb") as stream:
            write_lines(stream, [pa.array(np.arange(len(names))), names], delimiter)


def _shape_of(model: ModelConfig, entity_width: int, relation_width: int) -> Shape:
    name = next((name for name in MODEL_NAMES if name.lower() == model.name), None)
    relation_width = entity_width if name == "RESCAL" else relation_width
    narrow = min(entity_width, relation_width)
    if name is None or max(entity_width, relation_width) not in (narrow, 2 * narrow):
        raise InputError(f"DGL-KE has no model like this {model.name}. Choose another --format.")
    return Shape("kgtrain", name, narrow, model.gamma, entity_width > narrow, relation_width > narrow)


def write_dglke(
    folder: Path, final: Path, model: ModelConfig, graph: KnowledgeGraph, vectors: Mapping[str, np.ndarray]
) -> None:
    """An export, with the triples as ids. `vectors` are as in `vector_sets`. `folder` will be renamed `final`."""
    for names in (graph.entities, graph.relations):
        if len(unfit := names.filter(pc.match_substring_regex(names, _UNFIT_FOR_A_MAP))):
            raise InputError(f"DGL-KE's maps cannot hold the name {unfit[0].as_py()!r}. Choose another --format.")
    tables = {"entity": vectors["entities"], "relation": vectors["relations"]}
    tables |= {"projection": vectors["projections"]} if "projections" in vectors else {}
    shape = _shape_of(model, tables["entity"].shape[1], tables["relation"].shape[1])
    settings = shape.settings()
    if "model.phase_scale" in settings:
        tables["relation"] = tables["relation"] / np.float32(settings["model.phase_scale"])
    if settings.get("model.score_clamp") != model.score_clamp:
        log.warning("DGL-KE bounds the scores of SimplE alone, at 20, so the largest scores will differ.")
    if model.reciprocal:
        log.warning(
            "DGL-KE has no reciprocal relations, so their rows are left out. Tail queries score as they do here, "
            "and head queries worse. Train with model.reciprocal=false for the same metrics there."
        )
    write_model(folder, shape._asdict(), graph, tables)
    for split, triples in graph.splits.items():
        with (folder / f"{split}.tsv").open("wb") as stream:
            for piece in pieces(triples):
                write_lines(stream, map(pa.array, piece.T))
    flags = f"--model_name {shape.model_name} --hidden_dim {shape.hidden_dim} --gamma {shape.gamma}"
    flags += "".join(f" --{name}" for name in ("double_ent", "double_rel") if getattr(shape, name))
    log.info(
        "To rank it there: dglke_eval %s --dataset kgtrain --format udd_hrt --model_path %s --data_path %s "
        "--data_files entities.tsv relations.tsv train.tsv valid.tsv test.tsv",
        flags,
        *[shlex.quote(str(final))] * 2,
    )
