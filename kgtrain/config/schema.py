"""The one schema of a run's settings. Validation, overrides, help and the saved config all come from it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kgtrain.config.values import (
    Count,
    Delimiter,
    Devices,
    Encoding,
    Factor,
    Keyword,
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


def setting(default: Any, description: str) -> Any:
    return Field(default, description=description)


def automatic(placeholder: Any, description: str) -> Any:
    """A setting that, unless it is given, is chosen from the graph or the machine when a run starts."""
    return Field(placeholder, description=description, json_schema_extra={"automatic": True})


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataConfig(Section):
    """Where the triples are and how to read them."""

    path: Text | None = setting(None, "A folder, one file, or a data set's name.")
    train: Texts = setting((), "Training files or globs, instead of `data.path`.")
    valid: Texts = setting((), "Validation files or globs.")
    test: Texts = setting((), "Test files or globs.")
    delimiter: Delimiter | None = automatic(None, "One character, or `tab`, `comma`, `semicolon`, `pipe` or `space`.")
    columns: Words = automatic(
        (), "The head, relation and tail columns, by header name or by position from 1. Or an order such as `htr`."
    )
    layout: Annotated[Text, Keyword] | None = automatic(None, "One of the [known layouts](data.md#known-layouts).")
    relation: Text | None = setting(None, "The relation of every row, for a list of pairs.")
    truth: Text | None = automatic(None, "The column that marks a row true or false; `none` if all are true.")
    header: bool | None = automatic(None, "Whether the first row names the columns.")
    skip: Natural = setting(0, "Lines to skip at the top of each file.")
    quoting: bool | None = automatic(None, "Whether double quotes enclose fields, as in CSV, or are part of names.")
    encoding: Encoding | None = automatic(None, "Such as `latin-1` or `cp1252`.")
    weight: Text | None = automatic(None, "The column of edge weights, by name or position; `none` for no weights.")
    duplicates: Annotated[Literal["merge", "keep"], Keyword] = setting(
        "merge", "What to do with a triple that a split repeats. Merging adds up its weights."
    )
    entities: Text | None = automatic(None, "A file that maps ids to entity names, for triples that hold ids.")
    relations: Text | None = automatic(None, "The same for relations.")
    ids: bool | None = automatic(None, "Whether the triples hold the maps' ids, or their names.")
    type_separator: Text | None = setting(None, "An entity's type is the part of its name before this, such as `::`.")
    types: Text | None = setting(None, "A file with an entity and its type on each line.")
    nodes: Text | None = setting(
        None, "A table of entities: an id, and any of a label and a type. The sample's is `geo`."
    )
    node_columns: Words = automatic((), "Its id, label and type columns, by header name or by position; `_` for none.")
    split: bool | None = automatic(
        None, "Hold out valid and test triples. On for a single file; off trains on all of `data.path`."
    )
    valid_share: Share = setting(0.05, "Share of the triples held out for validation.")
    test_share: Share = setting(0.05, "Share held out for testing.")
    split_relations: Texts = setting((), "Hold out triples of these relations only. The shares are then of those.")
    split_pairs: bool = setting(False, "Keep all triples between two entities in one split.")
    split_type: Text | None = setting(None, "Hold out whole entities of this type. The shares are then of those.")
    folds: Annotated[Count, Field(ge=2, le=100)] | None = setting(
        None, "Deal the triples into this many folds, one of which is the test split."
    )
    fold: Count = setting(1, "That fold's number, from 1.")
    seed: Natural | None = setting(None, "Decides the split. It follows `train.seed` unless set.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.path and (self.train or self.valid or self.test):
            raise ValueError("set data.path, or data.train with data.valid and data.test, but not both")
        if self.type_separator and self.types:
            raise ValueError("set data.type_separator or data.types, but not both")
        if bool(self.entities) != bool(self.relations):
            raise ValueError("data.entities and data.relations go together: set both")
        if self.valid_share + self.test_share >= 1:
            raise ValueError("data.valid_share and data.test_share leave nothing to train on")
        if self.folds and self.test_share != DataConfig.model_fields["test_share"].default:
            raise ValueError("with data.folds, one fold is the test split, so data.test_share cannot be set")
        if self.folds and self.valid_share + 1 / self.folds >= 1:
            raise ValueError("data.valid_share and data.folds leave nothing to train on")
        if self.fold > (self.folds or 1):
            raise ValueError(f"data.fold={self.fold} needs data.folds of at least that")
        return self


class ModelConfig(Section):
    """The score function."""

    name: Annotated[str, Keyword] = setting(
        "complex", "One of the [models](models.md), such as `rotate` or `transe_l2`."
    )
    dim: Size = automatic(200, "Floats in an entity row, for every model.")
    relation_dim: Size | None = setting(
        None, "Floats in a relation row, for a model that leaves it open; `model.dim` unless set."
    )
    gamma: Offset = automatic(0.0, "Added to the score of a distance model. The others ignore it.")
    reciprocal: bool = setting(True, "Give each relation a second row, for head queries.")
    init: Factor = automatic(1e-3, "Scale of the initial values.")
    init_distribution: Annotated[Literal["normal", "uniform"], Keyword] = setting(
        "normal", "`model.init` is the deviation of a normal distribution, or the bound of a uniform one."
    )
    phase_scale: Annotated[Factor, Field(ge=1e-30)] = automatic(
        1.0, "RotatE: radians per unit of a relation row. Larger turns faster."
    )
    dropout: Annotated[float, Field(ge=0, lt=1)] = setting(0.0, "Share of looked-up values zeroed in training.")
    score_clamp: PositiveFactor | None = setting(None, "Bound on the size of a score. DGL-KE's SimplE has 20.")


class EncoderConfig(Section):
    """A graph network between the entity table and the score function."""

    name: Annotated[Literal["none", "rgcn", "compgcn", "gat"], Keyword] = setting("none", "The encoder.")
    layers: Annotated[Count, Field(le=4)] = setting(1, "Rounds of message passing.")
    neighbours: Size = setting(8, "Edges sampled into each entity, in each layer of a step.")
    lr: PositiveFactor = setting(0.005, "Adagrad's rate for the encoder's own weights.")
    own_dropout: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.0, "Share of a step's entities that go without their own row, and so rely on their neighbours."
    )
    bases: Size = setting(2, "R-GCN: the matrices that each edge type mixes.")
    composition: Annotated[Literal["mul", "sub"], Keyword] = setting("mul", "CompGCN: a neighbour and an edge type.")
    heads: Size = setting(4, "GAT: attention heads, which divide `model.dim`.")


class InitConfig(Section):
    """Starting from rows that are trained already."""

    run: Text | None = setting(None, "A run whose rows are taken over by name. `--init-from` sets it.")
    graph: bool = setting(False, "Keep that run's graph too, and add the input to it. `kgtrain update` sets it.")
    vectors: Text | None = setting(None, "A file of named entity vectors. `--init-vectors` sets it.")
    freeze: Annotated[Literal["none", "entities", "all"], Keyword] = setting(
        "none", "Which of the rows that were taken over never change. `--freeze` sets it."
    )


class LossConfig(Section):
    """How an answer's score is set against those of its negatives."""

    name: Annotated[Literal["softmax", "logsigmoid", "hinge"], Keyword] = automatic("softmax", "The loss.")
    pairwise: bool = setting(False, "Take the loss of each difference between the answer and one negative.")
    margin: Offset = setting(1.0, "The hinge's margin.")
    adversarial_temperature: Factor = automatic(
        0.0, "Weight negatives by the softmax of their scores times this. 0 is off."
    )
    relation_weight: Factor = automatic(0.0, "Weight of a second loss that predicts the relation.")


class PenaltyConfig(Section):
    """A penalty on the rows of each example, as a mean over the batch."""

    name: Annotated[Literal["n3", "lp", "none"], Keyword] = setting(
        "n3", "`n3` cubes moduli, which are complex where the model's numbers are; `lp` is the sum of `abs(x)^p`."
    )
    weight: Factor = automatic(0.0, "The penalty's weight.")
    p: Annotated[float, Field(ge=1, le=1e30)] = setting(3.0, "The power of `lp`.")
    distinct: bool = setting(
        False, "Penalise an entity once in a batch, however many examples have it, as DGL-KE does."
    )
    negatives: bool = setting(False, "Penalise the rows of the negatives too, as DGL-KE does.")


class NegativesConfig(Section):
    """The candidates that an answer is compared with."""

    count: Size | Annotated[Literal["all"], Keyword] = automatic(256, "Negatives drawn per positive, or `all`.")
    chunk: Count = automatic(256, "Positives that share one draw of negatives.")
    degree_fraction: Share = automatic(0.0, "Share of the negatives drawn by degree. The rest are uniform.")
    in_batch: bool = automatic(False, "Also use the chunk's own answers as negatives.")
    anchors: bool = automatic(
        False, "Also use the entities that the chunk's queries start from, so that none is taken for its own answer."
    )
    by_relation: bool = automatic(
        False, "Give each chunk one relation, so that its own answers are hard negatives. On for a model with matrices."
    )
    unseen: bool = setting(
        False,
        "Also draw entities that have no training triple, as DGL-KE does. They otherwise keep their first values.",
    )
    local_fraction: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.75, "Under torchrun: share of the uniform negatives that a rank draws from its own rows."
    )
    typed: bool = automatic(False, "Draw negatives from the answer's type. On where entities have types.")

    @property
    def from_chunk(self) -> int:
        """How many of a chunk's negatives are its own entities."""
        return (self.in_batch + self.anchors) * self.chunk


class TrainConfig(Section):
    """The length of a run and its optimiser."""

    epochs: Positive | None = automatic(None, "An epoch is each triple once on each side, over all workers.")
    steps: Count | None = setting(None, "Batches over all workers, instead of `train.epochs`.")
    batch_size: Size = automatic(256, "Examples in a step. Rounded up to whole chunks.")
    lr: PositiveFactor = automatic(0.1, "Adagrad's rate.")
    matrix_lr_share: PositiveFactor = automatic(1.0, "The share of that rate at which a model's matrices learn.")
    schedule: Annotated[Literal["constant", "linear", "arch"], Keyword] = automatic(
        "linear", "`linear` falls to 0 at the end. `arch` first rises, to make up for Adagrad's own decay."
    )
    seed: Natural = setting(0, "Decides the initial values, the batches, and a split without `data.seed`.")
    patience: Count | None = setting(None, "Stop after this many validations without a better MRR.")
    optimizer: Annotated[Literal["row_adagrad", "adagrad"], Keyword] = automatic(
        "row_adagrad", "One accumulator a row, or one a coordinate, which doubles the tables' memory."
    )
    repeats: Annotated[Literal["sum", "separate"], Keyword] = setting(
        "sum", "For a row used several times in a step: square the summed gradient, or add each square."
    )
    precision: Annotated[Literal["auto", "fp32", "bf16"], Keyword] = setting(
        "auto", "Of the matrix products in training. Tables and ranking stay fp32."
    )
    kernels: Annotated[Literal["auto", "reference"], Keyword] = setting("auto", "`reference` is plain torch.")
    checkpoint_seconds: Positive = setting(600.0, "Time between checkpoints.")
    time_limit_seconds: Positive | None = setting(None, "Save a checkpoint and stop after this long.")

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("set train.epochs or train.steps, but not both")
        return self


class ParallelConfig(Section):
    """Processes and devices."""

    devices: Devices = setting("auto", "`auto`, `cpu`, or a list of GPU numbers such as `[0,1]`.")
    workers: Processes = automatic(1, "Worker processes.")
    ranks: Processes = automatic(1, "Processes that torchrun started. Set it only to size a cluster with `--dry-run`.")
    threads: Count = setting(1, "Threads for each worker's matrix products. More workers use cores better.")
    updaters: Annotated[Natural, Field(lt=2**15)] = automatic(0, "Updater processes; 0 for updates in place.")
    queue_depth: Annotated[Natural, Field(le=256)] = automatic(
        1, "Steps whose gradients may wait in a worker's queue. With 0 it waits for each update."
    )
    sync_interval: Natural = setting(0, "Steps of each worker between extra barriers; 0 for none.")
    partition_relations: bool = setting(False, "Deal triples to workers by relation, and keep relations on them.")
    table: Annotated[Literal["auto", "device", "sharded", "host", "disk"], Keyword] = setting(
        "auto", "Where the rows live: on one GPU, divided among the GPUs, in host memory or in files."
    )
    stall_seconds: Positive = setting(300.0, "End the run when a process makes no progress for this long.")
    pin_table: bool = automatic(False, "Pin a host table, so that GPUs read and write its rows by themselves.")
    cuda_graph: bool = automatic(False, "Record steps as CUDA graphs, and replay those.")
    peer_access: bool = automatic(False, "Let GPUs read each other's shards. Without it they exchange rows by NCCL.")

    @property
    def is_sharded(self) -> bool:
        return self.ranks > 1 or self.table == "sharded"

    @property
    def shards(self) -> int:
        """Into how many each table is divided."""
        return self.ranks * self.workers if self.is_sharded else 1


class EvalConfig(Section):
    """Ranking during and after training."""

    every: NonNegative = automatic(0.0, "Epochs between validations; 0 for none.")
    every_steps: Count | None = setting(None, "Steps between validations, instead of `eval.every`.")
    final: bool = setting(True, "Rank the valid and test triples at the end.")
    sample: Natural = automatic(
        0, "Validate during training on a fixed, seeded sample of this many triples; 0 for all."
    )
    typed: bool = automatic(False, "Rank against the answer's type alone. On where `negatives.typed` is.")
    relations: Texts = setting((), "Rank the triples of these relations only, in validation and at the end.")
    side: Annotated[Literal["both", "tail", "head"], Keyword] = setting("both", "Ask for tails or for heads only.")
    among: Text | None = setting(None, "A file of the only candidates, with one entity on each line.")
    final_sample: Natural = automatic(0, "Like `eval.sample`, for the ranking at the end.")


class RerankConfig(Section):
    """Mining rules and fitting the [re-ranker](evidence.md), in `kgtrain rerank` or `train --rerank`."""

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

    def flat(self, *, given_only: bool = False) -> dict[str, Any]:
        """The settings by dotted key: all of them, or only those that were set."""
        sections = self.model_dump(mode="json", exclude_unset=given_only)
        return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}

    def updated(self, changes: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> "Config":
        """A validated copy with settings changed by dotted key. `None` unsets one.

        `origins` says where each key was written, for error messages.
        """
        origins = origins or {}
        values = self.flat(given_only=True)
        for key, value in changes.items():
            if key not in KEYS:
                raise InputError(f"{origins.get(key, 'settings')}: {unknown_key(key)}")
            for alternative in _ALTERNATIVES.get(key, ()) if value else ():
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
