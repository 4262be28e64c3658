"""The one schema of a run's settings. Validation, overrides, help and the saved config all come from it."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kgtrain.config.tags import Tag
from kgtrain.config.values import (
    Count,
    Delimiter,
    Devices,
    Encoding,
    Factor,
    Keyword,
    Metric,
    Natural,
    NonNegative,
    Offset,
    Positive,
    PositiveFactor,
    Processes,
    Share,
    Size,
    Text,
    Texts,
    Words,
)
from kgtrain.errors import InputError, suggestion

SAMPLE = "geo"
DATA_SET_NAMES = (SAMPLE, "fb15k-237", "wn18rr", "codex-s", "codex-m", "umls", "kinship")


def setting(default: Any, description: str, *tags: Tag) -> Any:
    return Field(default, description=description, json_schema_extra={"tags": list(tags)})


def automatic(placeholder: Any, description: str, *tags: Tag) -> Any:
    """A setting that, unless it is given, is chosen from the graph or the machine when a run starts."""
    return setting(placeholder, description, Tag.AUTOMATIC, *tags)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    tags: ClassVar[tuple[Tag, ...]] = ()  # They apply to every setting of the section.


class DataConfig(Section):
    """Where the triples are and how to read them."""

    tags = (Tag.KEPT_BY_ENSEMBLE, Tag.ENVIRONMENT)

    path: Text | None = setting(None, "A folder, one file, or a data set's name.", Tag.PATH, Tag.INPUT)
    train: Texts = setting((), "Training files or globs, instead of `data.path`.", Tag.PATH, Tag.LIST, Tag.INPUT)
    valid: Texts = setting((), "Validation files or globs.", Tag.PATH, Tag.LIST, Tag.INPUT)
    test: Texts = setting((), "Test files or globs.", Tag.PATH, Tag.LIST, Tag.INPUT)
    inference: bool = automatic(
        False, "Read the second graph in an inductive benchmark's folder. On with `--freeze relations`."
    )
    delimiter: Delimiter | None = automatic(None, "One character, or `tab`, `comma`, `semicolon`, `pipe` or `space`.")
    columns: Words = automatic(
        (),
        "The head, relation and tail columns, by header name or by position from 1. Or an order such as `htr`.",
        Tag.COLUMNS,
    )
    layout: Annotated[Text, Keyword] | None = automatic(
        None, "One of the [known layouts](data.md#known-layouts).", Tag.COLUMNS
    )
    relation: Text | None = setting(None, "The relation of every row, for a list of pairs.", Tag.COLUMNS)
    truth: Text | None = automatic(None, "The column that marks a row true or false; `none` if all are true.")
    header: bool | None = automatic(None, "Whether the first row names the columns.")
    skip: Natural = setting(0, "Lines to skip at the top of each file.")
    quoting: bool | None = automatic(None, "Whether double quotes enclose fields, as in CSV, or are part of names.")
    encoding: Encoding | None = automatic(None, "Such as `latin-1` or `cp1252`.")
    weight: Text | None = automatic(None, "The column of edge weights, by name or position; `none` for no weights.")
    time: Text | None = setting(
        None, "The column of times, by name or position. The latest triples are then the ones held out."
    )
    date_order: Annotated[Literal["dmy", "mdy"], Keyword] | None = automatic(
        None, "Whether the day or the month comes first in a date such as 01/02/2024."
    )
    duplicates: Annotated[Literal["merge", "keep"], Keyword] = setting(
        "merge", "What to do with a triple that a split repeats. Merging adds up its weights."
    )
    entities: Text | None = automatic(
        None, "A file that maps ids to entity names, for triples that hold ids.", Tag.PATH
    )
    relations: Text | None = automatic(None, "The same for relations. Either map works without the other.", Tag.PATH)
    ids: bool | None = automatic(
        None,
        "Whether the triples hold the maps' ids, or their names. In a column of ids, `12` and `12.0` are one name, "
        "unless this is false.",
    )
    links: Text | None = automatic(
        None, "RecBole's `.link` file, which says what item each entity of a `.kg` file is.", Tag.PATH
    )
    type_separator: Text | None = setting(
        None, "An entity's type is the part of its name before this, such as `::`.", Tag.ENTITY_DETAILS
    )
    types: Text | None = setting(None, "A file with an entity and its type on each line.", Tag.PATH, Tag.ENTITY_DETAILS)
    nodes: Text | None = setting(
        None,
        "A table of entities: an id, and any of a label and a type. The sample's is `geo`.",
        Tag.PATH,
        Tag.ENTITY_DETAILS,
    )
    node_columns: Words = automatic(
        (), "Its id, label and type columns, by header name or by position; `_` for none.", Tag.ENTITY_DETAILS
    )
    features: Texts = setting(
        (),
        "Files of [named vectors](features.md) that say what entities are. They turn the re-ranker on.",
        Tag.PATH,
        Tag.LIST,
        Tag.FEATURES,
    )
    text: Text | None = setting(
        None,
        "A file of [descriptions](features.md#text), a node table or an RDF graph. It turns the re-ranker on.",
        Tag.PATH,
        Tag.FEATURES,
    )
    split: bool | None = automatic(
        None, "Hold out valid and test triples. On for a single file; off trains on all of `data.path`."
    )
    valid_share: Share = setting(0.05, "Share of the triples held out for validation.", Tag.SPLIT)
    test_share: Share = setting(0.05, "Share held out for testing.", Tag.SPLIT)
    split_relations: Texts = setting(
        (), "Hold out triples of these relations only. The shares are then of those.", Tag.LIST, Tag.SPLIT
    )
    split_pairs: bool = setting(False, "Keep all triples between two entities in one split.", Tag.SPLIT)
    split_type: Text | None = setting(
        None, "Hold out whole entities of this type. The shares are then of those.", Tag.SPLIT
    )
    folds: Annotated[Count, Field(ge=2, le=100)] | None = setting(
        None, "Deal the triples into this many folds, one of which is the test split.", Tag.SPLIT
    )
    fold: Count = setting(1, "That fold's number, from 1.", Tag.SPLIT)
    seed: Natural | None = setting(None, "Decides the split. It follows `train.seed` unless set.", Tag.SPLIT)

    @property
    def has_features(self) -> bool:
        return bool(self.features or self.text)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.path and (self.train or self.valid or self.test):
            raise ValueError("set data.path, or data.train with data.valid and data.test, but not both")
        if self.type_separator and self.types:
            raise ValueError("set data.type_separator or data.types, but not both")
        if self.valid_share + self.test_share >= 1:
            raise ValueError("data.valid_share and data.test_share leave nothing to train on")
        if self.folds and self.test_share != DataConfig.model_fields["test_share"].default:
            raise ValueError("with data.folds, one fold is the test split, so data.test_share cannot be set")
        if self.folds and self.valid_share + 1 / self.folds >= 1:
            raise ValueError("data.valid_share and data.folds leave nothing to train on")
        if self.fold > (self.folds or 1):
            raise ValueError(f"data.fold={self.fold} needs data.folds of at least that")
        if self.time_column and (self.folds or self.split_type):
            raise ValueError("data.time holds out the latest triples, so data.folds and data.split_type cannot be set")
        return self

    @property
    def time_column(self) -> str | None:
        """`none` is for a warm start, which would otherwise take the old run's column."""
        return None if self.time is None or self.time.lower() == "none" else self.time


class TextConfig(Section):
    """Encoding the descriptions in `data.text`."""

    tags = (Tag.RECIPE, Tag.KEPT_BY_ENSEMBLE, Tag.FREE_ON_RESUME)

    model: Text = setting(
        "sentence-transformers/all-MiniLM-L6-v2", "The encoder: a name on the Hugging Face hub, or a folder.", Tag.PATH
    )


class ModelConfig(Section):
    """The score function."""

    tags = (Tag.RECIPE, Tag.SEARCHABLE, Tag.TIMED)

    name: Annotated[str, Keyword] = setting(
        "complex", "One of the [models](models.md), such as `rotate` or `transe_l2`.", Tag.ROW_MEANING
    )
    dim: Size = automatic(200, "Floats in an entity row, for every model.", Tag.ROW_MEANING, Tag.KERNEL)
    relation_dim: Size | None = setting(
        None,
        "Floats in a relation row, for a model that leaves it open; `model.dim` unless set.",
        Tag.ROW_MEANING,
        Tag.KERNEL,
    )
    gamma: Offset = automatic(0.0, "Added to the score of a distance model. The others ignore it.")
    reciprocal: bool = setting(True, "Give each relation a second row, for head queries.", Tag.ROW_MEANING, Tag.KERNEL)
    init: Factor = automatic(1e-3, "Scale of the initial values.")
    init_distribution: Annotated[Literal["normal", "uniform"], Keyword] = setting(
        "normal", "`model.init` is the deviation of a normal distribution, or the bound of a uniform one."
    )
    phase_scale: Annotated[Factor, Field(ge=1e-30)] = automatic(
        1.0, "RotatE: radians per unit of a relation row. Larger turns faster.", Tag.ROW_MEANING
    )
    dropout: Annotated[float, Field(ge=0, lt=1)] = setting(0.0, "Share of looked-up values zeroed in training.")
    score_clamp: PositiveFactor | None = setting(None, "Bound on the size of a score. DGL-KE's SimplE has 20.")


class EncoderConfig(Section):
    """A graph network between the entity table and the score function."""

    tags = (Tag.RECIPE, Tag.SEARCHABLE)

    name: Annotated[Literal["none", "rgcn", "compgcn", "gat"], Keyword] = setting(
        "none", "The encoder.", Tag.ROW_MEANING
    )
    layers: Annotated[Count, Field(le=4)] = setting(1, "Rounds of message passing.", Tag.ROW_MEANING)
    neighbours: Size = setting(8, "Edges sampled into each entity, in each layer of a step.")
    lr: PositiveFactor = setting(0.005, "Adagrad's rate for the encoder's own weights.")
    own_dropout: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.0, "Share of a step's entities that go without their own row, and so rely on their neighbours."
    )
    bases: Size = setting(2, "R-GCN: the matrices that each edge type mixes.", Tag.ROW_MEANING)
    composition: Annotated[Literal["mul", "sub"], Keyword] = setting(
        "mul", "CompGCN: a neighbour and an edge type.", Tag.ROW_MEANING
    )
    heads: Size = setting(4, "GAT: attention heads, which divide `model.dim`.", Tag.ROW_MEANING)


class InitConfig(Section):
    """Starting from rows that are trained already."""

    run: Text | None = setting(None, "A run whose rows are taken over by name. `--init-from` sets it.", Tag.PATH)
    graph: bool = setting(False, "Keep that run's graph too, and add the input to it. `kgtrain update` sets it.")
    removes: bool = setting(False, "The update takes something out. `--remove` and `--remove-entities` set it.")
    afresh: bool = setting(False, "The update keeps no row, and trains as a fresh run does. `--afresh` sets it.")
    old_triples: Natural = setting(0, "How many training triples precede the new ones. An update sets it.")
    rehearsed: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0, "The share of those that an update of one epoch trains on again."
    )
    vectors: Text | None = setting(None, "A file of named entity vectors. `--init-vectors` sets it.", Tag.PATH)
    freeze: Annotated[Literal["none", "entities", "relations", "all"], Keyword] = setting(
        "none", "Which of the rows that were taken over never change. `--freeze` sets it."
    )

    @model_validator(mode="after")
    def _of_an_update(self) -> Self:
        if (self.removes or self.afresh or self.old_triples) and not self.graph:
            raise ValueError("init.removes, init.afresh and init.old_triples are for `kgtrain update`")
        if self.afresh and self.freeze != "none":
            raise ValueError("--afresh keeps no row, so it cannot go with --freeze")
        return self

    @property
    def is_transfer(self) -> bool:
        """Whether the run takes only relations, rules and a combiner over, to a whole new graph."""
        return self.freeze == "relations" and not self.graph


class LossConfig(Section):
    """How an answer's score is set against those of its negatives."""

    tags = (Tag.RECIPE, Tag.SEARCHABLE, Tag.TIMED)

    name: Annotated[Literal["softmax", "logsigmoid", "hinge"], Keyword] = automatic("softmax", "The loss.", Tag.KERNEL)
    pairwise: bool = setting(False, "Take the loss of each difference between the answer and one negative.", Tag.KERNEL)
    margin: Offset = setting(1.0, "The hinge's margin.")
    adversarial_temperature: Factor = automatic(
        0.0, "Weight negatives by the softmax of their scores times this. 0 is off."
    )
    relation_weight: Factor = automatic(0.0, "Weight of a second loss that predicts the relation.")
    recency: Share = automatic(
        0.0, "How far later triples outweigh earlier ones, from 0 to 1. It is 1 with `data.time`."
    )
    side_weight: Factor = automatic(1.0, "The weight of triples whose relation is not among `eval.relations`.")


class PenaltyConfig(Section):
    """A penalty on the rows of each example, as a mean over the batch."""

    tags = (Tag.RECIPE, Tag.SEARCHABLE, Tag.TIMED)

    name: Annotated[Literal["n3", "lp", "none"], Keyword] = setting(
        "n3",
        "`n3` cubes moduli, which are complex where the model's numbers are; `lp` is the sum of `abs(x)^p`.",
        Tag.KERNEL,
    )
    weight: Factor = automatic(0.0, "The penalty's weight.")
    p: Annotated[float, Field(ge=1, le=1e30)] = setting(3.0, "The power of `lp`.", Tag.KERNEL)
    distinct: bool = setting(
        False, "Penalise an entity once in a batch, however many examples have it, as DGL-KE does.", Tag.KERNEL
    )
    negatives: bool = setting(False, "Penalise the rows of the negatives too, as DGL-KE does.", Tag.KERNEL)


class NegativesConfig(Section):
    """The candidates that an answer is compared with."""

    tags = (Tag.RECIPE, Tag.SEARCHABLE, Tag.TIMED)

    count: Size | Annotated[Literal["all"], Keyword] = automatic(
        256, "Negatives drawn per positive, or `all`.", Tag.KERNEL
    )
    chunk: Count = automatic(256, "Positives that share one draw of negatives.", Tag.KERNEL)
    degree_fraction: Share = automatic(0.0, "Share of the negatives drawn by degree. The rest are uniform.")
    in_batch: bool = automatic(False, "Also use the chunk's own answers as negatives.", Tag.KERNEL)
    anchors: bool = automatic(
        False,
        "Also use the entities that the chunk's queries start from, so that none is taken for its own answer.",
        Tag.KERNEL,
    )
    by_relation: bool = automatic(
        False,
        "Give each chunk one relation, so that its own answers are hard negatives. On for a model with matrices.",
        Tag.KERNEL,
    )
    unseen: bool = setting(
        False,
        "Also draw entities that have no training triple, as DGL-KE does. They otherwise keep their first values.",
    )
    local_fraction: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.75, "Under torchrun: share of the uniform negatives that a rank draws from its own rows."
    )
    typed: bool = automatic(
        False, "Draw negatives from the answer's type. On where entities have types.", Tag.KEPT_BY_UPDATE
    )

    @property
    def from_chunk(self) -> int:
        """How many of a chunk's negatives are its own entities."""
        return (self.in_batch + self.anchors) * self.chunk


class TrainConfig(Section):
    """The length of a run and its optimiser."""

    tags = (Tag.SEARCHABLE, Tag.TIMED)

    epochs: NonNegative | None = automatic(
        None, "An epoch is each triple once on each side, over all workers. A warm start may have 0.", Tag.LENGTH
    )
    steps: Count | None = setting(None, "Batches over all workers, instead of `train.epochs`.", Tag.LENGTH)
    batch_size: Size = automatic(256, "Examples in a step. Rounded up to whole chunks.", Tag.RECIPE, Tag.KERNEL)
    lr: PositiveFactor = automatic(0.1, "Adagrad's rate.", Tag.RECIPE)
    matrix_lr_share: PositiveFactor = automatic(
        1.0, "The share of that rate at which a model's matrices learn.", Tag.RECIPE
    )
    schedule: Annotated[Literal["constant", "linear", "arch"], Keyword] = automatic(
        "linear", "`linear` falls to 0 at the end. `arch` first rises, to make up for Adagrad's own decay.", Tag.RECIPE
    )
    seed: Natural = setting(
        0, "Decides the initial values, the batches, and a split without `data.seed`.", Tag.KEPT_BY_UPDATE
    )
    patience: Count | None = setting(None, "Stop after this many validations without a better `eval.metric`.")
    optimizer: Annotated[Literal["row_adagrad", "adagrad"], Keyword] = automatic(
        "row_adagrad",
        "One accumulator a row, or one a coordinate, which doubles the tables' memory.",
        Tag.RECIPE,
        Tag.KERNEL,
        Tag.QUEUE,
    )
    repeats: Annotated[Literal["sum", "separate"], Keyword] = setting(
        "sum",
        "For a row used several times in a step: square the summed gradient, or add each square.",
        Tag.RECIPE,
        Tag.KERNEL,
        Tag.QUEUE,
    )
    precision: Annotated[Literal["auto", "fp32", "bf16"], Keyword] = setting(
        "auto", "Of the matrix products in training. Tables and ranking stay fp32.", Tag.KEPT_BY_UPDATE
    )
    kernels: Annotated[Literal["auto", "reference"], Keyword] = setting(
        "auto", "`reference` is plain torch.", Tag.KERNEL, Tag.QUEUE
    )
    checkpoint_seconds: Positive = setting(600.0, "Time between checkpoints.", Tag.FREE_ON_RESUME)
    time_limit_seconds: Positive | None = setting(
        None, "Save a checkpoint and stop after this long.", Tag.FREE_ON_RESUME, Tag.ONE_COMMAND
    )

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("set train.epochs or train.steps, but not both")
        return self


class ParallelConfig(Section):
    """Processes and devices."""

    tags = (Tag.FREE_ON_RESUME, Tag.ENVIRONMENT, Tag.TIMED)

    devices: Devices = setting("auto", "`auto`, `cpu`, or a list of GPU numbers such as `[0,1]`.")
    workers: Processes = automatic(1, "Worker processes.", Tag.QUEUE)
    ranks: Processes = automatic(
        1, "Processes that torchrun started. Set it only to size a cluster with `--dry-run`.", Tag.ONE_COMMAND
    )
    threads: Count = setting(1, "Threads for each worker's matrix products. More workers use cores better.")
    updaters: Annotated[Natural, Field(lt=2**15)] = automatic(0, "Updater processes; 0 for updates in place.")
    queue_depth: Annotated[Natural, Field(le=256)] = automatic(
        1, "Steps whose gradients may wait in a worker's queue. With 0 it waits for each update.", Tag.QUEUE
    )
    sync_interval: Natural = setting(0, "Steps of each worker between extra barriers; 0 for none.")
    partition_relations: bool = setting(False, "Deal triples to workers by relation, and keep relations on them.")
    table: Annotated[Literal["auto", "device", "sharded", "host", "disk"], Keyword] = setting(
        "auto", "Where the rows live: on one GPU, divided among the GPUs, in host memory or in files.", Tag.QUEUE
    )
    stall_seconds: Positive = setting(300.0, "End the run when a process makes no progress for this long.")
    pin_table: bool = automatic(
        False, "Pin a host table, so that GPUs read and write its rows by themselves.", Tag.KERNEL, Tag.QUEUE
    )
    cuda_graph: bool = automatic(False, "Record steps as CUDA graphs, and replay those.", Tag.KERNEL, Tag.QUEUE)
    peer_access: bool = automatic(
        False, "Let GPUs read each other's shards. Without it they exchange rows by NCCL.", Tag.QUEUE
    )

    @property
    def is_sharded(self) -> bool:
        return self.ranks > 1 or self.table == "sharded"

    @property
    def shards(self) -> int:
        """The number of shards that each table is divided into."""
        return self.ranks * self.workers if self.is_sharded else 1


class EvalConfig(Section):
    """Ranking during and after training."""

    tags = (Tag.KEPT_BY_ENSEMBLE,)

    every: NonNegative = automatic(0.0, "Epochs between validations; 0 for none.")
    every_steps: Count | None = setting(None, "Steps between validations, instead of `eval.every`.")
    final: bool = setting(True, "Rank the valid and test triples at the end.", Tag.KEPT_BY_UPDATE)
    sample: Natural = automatic(
        0, "Validate during training on a fixed, seeded sample of this many triples; 0 for all."
    )
    typed: bool = automatic(
        False, "Rank against the relation's types alone. On where `negatives.typed` is.", Tag.KEPT_BY_UPDATE
    )
    relations: Texts = setting(
        (), "Rank the triples of these relations only, in validation and at the end.", Tag.LIST, Tag.KEPT_BY_UPDATE
    )
    side: Annotated[Literal["both", "tail", "head"], Keyword] = setting(
        "both", "Ask for tails or for heads only.", Tag.KEPT_BY_UPDATE
    )
    metric: Metric = setting(
        "mrr",
        "What the best model, early stopping and `tune` follow: `mrr`, `recall@K` or `ndcg@K`, such as `recall@20`.",
        Tag.KEPT_BY_UPDATE,
    )
    among: Text | None = setting(None, "A file of the only candidates, with one entity on each line.", Tag.PATH)
    final_sample: Natural = automatic(0, "Like `eval.sample`, for the ranking at the end.")


class RerankConfig(Section):
    """Mining rules and fitting the [re-ranker](evidence.md), in `kgtrain rerank` or `train --rerank`."""

    tags = (Tag.FREE_ON_RESUME, Tag.RECIPE, Tag.KEPT_BY_ENSEMBLE)

    effort: Annotated[float, Field(ge=0.001, le=100)] | None = automatic(
        None, "1 takes up to about three minutes on two cores, and 6 up to twenty. It follows a time limit, or is 1."
    )
    time_limit_seconds: Positive | None = setting(None, "Finish by then, with fewer rules or triples if need be.")
    shortest: Annotated[Count, Field(le=2)] = setting(1, "2 leaves out paths of one step, and all that reveals them.")
    longest: Annotated[Count, Field(le=8)] | None = automatic(None, "Steps in a path.")
    fan_out: Annotated[Count, Field(le=10**5)] | None = automatic(None, "Paths that one rule follows from one entity.")
    rules: Annotated[Count, Field(le=10**4)] | None = automatic(None, "Rules to try for each relation and side.")
    hidden: Annotated[Natural, Field(le=1024)] | None = automatic(
        None, "The combiner's hidden units; 0 for a linear one."
    )

    @model_validator(mode="after")
    def _some_length(self) -> Self:
        if self.longest and self.longest < self.shortest:
            raise ValueError("rerank.longest is less than rerank.shortest")
        return self


# Giving one of these keys drops its alternatives from a lower layer, so that an override can replace a file's choice.
_ALTERNATIVES = {
    "train.epochs": ("train.steps",),
    "train.steps": ("train.epochs",),
    "data.path": ("data.train", "data.valid", "data.test"),
    "data.train": ("data.path",),
}


class Config(Section):
    """All settings of a run, as in `Config(model={"name": "rotate"}, train={"epochs": 10})`."""

    data: DataConfig = DataConfig()
    text: TextConfig = TextConfig()
    model: ModelConfig = ModelConfig()
    encoder: EncoderConfig = EncoderConfig()
    init: InitConfig = InitConfig()
    loss: LossConfig = LossConfig()
    penalty: PenaltyConfig = PenaltyConfig()
    negatives: NegativesConfig = NegativesConfig()
    train: TrainConfig = TrainConfig()
    parallel: ParallelConfig = ParallelConfig()
    eval: EvalConfig = EvalConfig()
    rerank: RerankConfig = RerankConfig()

    @property
    def ignores_validation(self) -> bool:
        """Whether neither the settings nor the model were chosen by the graph's validation triples."""
        return self.init.is_transfer and not (self.eval.every or self.eval.every_steps)

    def flat(self, *, given_only: bool = False) -> dict[str, Any]:
        """The settings by dotted key: all of them, or only those that were set."""
        sections = self.model_dump(mode="json", exclude_unset=given_only)
        return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}

    @property
    def rehearsed_share(self) -> float:
        """Of an update's old triples, those that it trains on. One that is given more time takes all."""
        return self.init.rehearsed if self.train.epochs == 1 else 1.0

    def settings_tagged(self, tag: Tag) -> dict[str, Any]:
        """The settings that have this tag, by dotted key."""
        values = self.flat()
        return {key: values[key] for key in tagged(tag)}

    def updated(self, changes: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> "Config":
        """A validated copy with settings changed by dotted key. `None` unsets one.

        `origins` says where each key was written, for error messages.
        """
        origins = origins or {}
        values = self.flat(given_only=True)
        for key, value in changes.items():
            if key not in KEYS:
                raise InputError(f"{origins.get(key, 'settings')}: {unknown_key(key)}")
            if value:
                for alternative in _ALTERNATIVES.get(key, ()):
                    values.pop(alternative, None)
        sections: dict[str, dict[str, Any]] = {}
        for key, value in {**values, **changes}.items():
            if value is not None:
                section, name = key.split(".")
                sections.setdefault(section, {})[name] = value
        try:
            return Config.model_validate(sections)
        except ValidationError as error:
            raise InputError(_explain(error, changes, origins)) from None


SECTIONS: dict[str, type[Section]] = {name: type(field.default) for name, field in Config.model_fields.items()}
KEYS = {f"{section}.{name}": field for section, kind in SECTIONS.items() for name, field in kind.model_fields.items()}


@cache
def tagged(tag: Tag) -> tuple[str, ...]:
    """The dotted keys of the settings that have this tag, in the schema's order."""
    return tuple(key for key in KEYS if tag in _tags_of(key))


def _tags_of(key: str) -> tuple[Tag, ...]:
    extra = cast("dict[str, list[Tag]]", KEYS[key].json_schema_extra)
    return (*SECTIONS[key.partition(".")[0]].tags, *extra["tags"])


def unknown_key(key: str) -> str:
    same_name = [known for known in KEYS if known.endswith("." + key.rpartition(".")[2].lower())]
    hint = f" Did you mean {' or '.join(same_name)}?" if same_name else suggestion(key.lower(), [*KEYS, *SECTIONS])
    return f"there is no setting {key!r}.{hint or ' `kgtrain settings` lists them all.'}"


def _explain(error: ValidationError, changes: Mapping[str, Any], origins: Mapping[str, str]) -> str:
    """One sentence on the first bad setting, with every form that it could take."""
    location = error.errors()[0]["loc"][:2]
    problems = [problem["msg"] for problem in error.errors() if problem["loc"][:2] == location]
    key = ".".join(map(str, location))
    if key not in KEYS:
        where = next((origin for name, origin in origins.items() if name.startswith(f"{key}.")), "settings")
        return f"{where}: {problems[0].removeprefix('Value error, ')}."
    forms = (problem.removeprefix("Value error, ").removeprefix("Input should be ") for problem in problems)
    expected = " or ".join(dict.fromkeys(form.split(", unable")[0] for form in forms))
    return f"{origins.get(key, 'settings')}: {key} cannot be {changes.get(key)!r:.80}. It should be {expected}."
