"""Settings that cannot go together. Every other combination works, and automatic settings never choose one of these."""

from collections.abc import Callable
from typing import NamedTuple

from kgtrain.config.schema import Config
from kgtrain.errors import InputError
from kgtrain.kg.graph import KnowledgeGraph
from kgtrain.models import Model


class Case(NamedTuple):
    """Resolved settings, with what they apply to."""

    config: Config
    model: Model
    graph: KnowledgeGraph

    @property
    def ranks_all(self) -> bool:
        return self.config.negatives.count == "all"

    @property
    def processes(self) -> int:
        return self.config.parallel.workers + self.config.parallel.updaters

    @property
    def has_ranks(self) -> bool:
        return self.config.parallel.ranks > 1

    @property
    def on_gpu(self) -> bool:
        return self.config.parallel.devices != "cpu"


class Conflict(NamedTuple):
    applies: Callable[[Case], object]
    message: str  # may use {model} and {dim}


CONFLICTS = {
    "odd width": Conflict(
        lambda case: case.model.has_halves and case.model.dim % 2,
        "model.dim={dim} is odd, and a row of {model} is two halves. Choose an even width.",
    ),
    "no relation query": Conflict(
        lambda case: case.config.loss.relation_weight and not case.model.overrides("relation_query"),
        "{model} has no relation query, so it cannot predict relations. Set loss.relation_weight=0.",
    ),
    "all with updaters": Conflict(
        lambda case: case.ranks_all and case.config.parallel.updaters,
        "negatives.count=all changes every row in every step, which no queue can carry. "
        "Set a number of negatives, or parallel.updaters=0.",
    ),
    "all on disk": Conflict(
        lambda case: case.ranks_all and case.config.parallel.table == "disk",
        "negatives.count=all reads every row in every step, so it cannot use parallel.table=disk. "
        "Set a number of negatives.",
    ),
    "typed without types": Conflict(
        lambda case: (case.config.negatives.typed or case.config.eval.typed) and case.graph.types is None,
        "negatives.typed and eval.typed need entity types. Set data.nodes, data.types or data.type_separator.",
    ),
    "typed anchors": Conflict(
        lambda case: case.config.negatives.typed and case.config.negatives.anchors,
        "negatives.anchors adds negatives of any type, so it cannot go with negatives.typed. Unset one of them.",
    ),
    "shared device table": Conflict(
        lambda case: case.config.parallel.table == "device" and case.on_gpu and case.processes > 1,
        "parallel.table=device keeps the rows in one process on one GPU. "
        "Use parallel.table=sharded with several GPUs, or host with parallel.updaters.",
    ),
    "heads": Conflict(
        lambda case: case.config.encoder.name == "gat" and case.model.dim % case.config.encoder.heads,
        "model.dim={dim} is no multiple of encoder.heads. Change one of them.",
    ),
    "encoded matrices": Conflict(
        lambda case: case.model.encoder and case.model.encoder.gives_relations and case.model.has_matrix_relations,
        "this encoder gives relation vectors, and a relation of {model} is a matrix. Choose another encoder.name.",
    ),
    "frozen under an encoder": Conflict(
        lambda case: case.model.encoder and case.config.init.freeze != "none",
        "an encoder changes every vector, so init.freeze cannot keep any. Drop one of the two.",
    ),
    "nothing to freeze": Conflict(
        lambda case: case.config.init.freeze != "none" and not (case.config.init.run or case.config.init.vectors),
        "init.freeze keeps rows that were taken over, so it needs --init-from or --init-vectors.",
    ),
    "nothing to train": Conflict(
        lambda case: case.config.train.epochs == 0 and (not case.config.init.run or case.config.init.is_transfer),
        "train.epochs cannot be 0 unless the run takes its entities over from another.",
    ),
    "sharded all": Conflict(
        lambda case: case.has_ranks and case.ranks_all,
        "negatives.count=all reads every row in every step, which is too much for torchrun's network. "
        "Set a number of negatives.",
    ),
    "sharded encoder": Conflict(
        lambda case: case.config.parallel.is_sharded and case.model.encoder,
        "an encoder needs the whole graph in one place, so it can have neither shards nor torchrun. "
        "Set encoder.name=none, or use parallel.table=host on one machine.",
    ),
    "sharded processes": Conflict(
        lambda case: case.has_ranks and (case.processes > 1 or case.config.parallel.partition_relations),
        "under torchrun each rank is one worker that updates its own shard. "
        "Unset parallel.workers, parallel.updaters and parallel.partition_relations.",
    ),
    "shards with a host's means": Conflict(
        lambda case: (
            case.config.parallel.table == "sharded"
            and (case.config.parallel.updaters or case.config.parallel.partition_relations)
        ),
        "with parallel.table=sharded, each card has its own updater and its own share of the relations. "
        "Unset parallel.updaters and parallel.partition_relations.",
    ),
    "sharded elsewhere": Conflict(
        lambda case: case.has_ranks and case.config.parallel.table == "disk",
        "parallel.table=disk does not work under torchrun. Unset it.",
    ),
    "model in a script": Conflict(
        lambda case: (case.processes > 1 or case.config.parallel.table == "sharded") and not is_importable(case.model),
        "other processes cannot import the class of {model}. Define it at the top of a module, "
        "or set parallel.workers=1 and parallel.updaters=0.",
    ),
}


def is_built_in(model: Model | type[Model]) -> bool:
    return model.__module__.startswith("kgtrain.")


def is_importable(model: Model) -> bool:
    return type(model).__module__ != "__main__" and "<locals>" not in type(model).__qualname__


def refuse_conflicts(case: Case) -> None:
    for conflict in CONFLICTS.values():
        if conflict.applies(case):
            raise InputError(conflict.message.format(model=case.model.name, dim=case.model.dim))
