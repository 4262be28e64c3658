"""From the flags of `dglke_train` and `dglke_eval` to kgtrain's settings."""

from pathlib import Path
from typing import Any

from kgtrain.config.files import load_config
from kgtrain.config.schema import DATA_SET_NAMES, Config
from kgtrain.console import log
from kgtrain.dglke.flags import Flags
from kgtrain.errors import InputError
from kgtrain.exporting.dglke_layout import Shape
from kgtrain.kg.graph import SPLITS

_FORCED_SYNC_INTERVAL = 1000
_ALWAYS_IGNORED = {
    "batch_size_eval": "ranking chooses its own blocks",
    "neg_deg_sample_eval": "candidates are all entities, or a uniform sample",
    "log_interval": "progress goes to standard error and to log.jsonl, at a fixed share of the run",
}


def note_ignored_flags(flags: Flags, command: str) -> None:
    reasons = dict(_ALWAYS_IGNORED)
    if command == "eval":
        reasons |= dict.fromkeys(("num_proc", "num_thread", "mix_cpu_gpu"), "ranking uses every core, or one GPU")
    else:
        needs = {
            "adversarial_temperature": (flags.neg_adversarial_sampling, "-adv"),
            "margin": (flags.loss_genre == "Hinge", "--loss_genre Hinge"),
            "eval_interval": (flags.valid, "--valid"),
            "mix_cpu_gpu": (min(flags.gpu) >= 0, "--gpu"),
            **dict.fromkeys(("no_eval_filter", "neg_sample_size_eval"), (flags.test, "--test")),
        }
        if _parallel_settings(flags)["parallel.workers"] > 1 and flags.force_sync_interval != _FORCED_SYNC_INTERVAL:
            reasons["force_sync_interval"] = f"as in DGL-KE, it is {_FORCED_SYNC_INTERVAL} with several processes"
        reasons |= {name: f"it needs {other}" for name, (is_met, other) in needs.items() if not is_met}
    if flags.format == "built_in":
        reasons |= dict.fromkeys(("data_files", "delimiter"), "the format is built_in")
    for name in sorted(flags.given & reasons.keys()):
        log.info("--%s has no effect here: %s.", name, reasons[name])


def data_settings(flags: Flags) -> dict[str, Any]:
    """DGL-KE knows no header and no quoting, and keeps duplicates."""
    folder = Path(flags.data_path).absolute()
    has_weights = getattr(flags, "has_edge_importance", False)
    common = {"data.duplicates": "keep", "data.weight": "4" if has_weights else "none"}
    if flags.format == "built_in":
        if (folder / flags.dataset).is_dir():
            return common | {"data.path": str(folder / flags.dataset)}
        if flags.dataset.lower() in DATA_SET_NAMES:
            return common | {"data.path": flags.dataset.lower()}
        raise InputError(
            f"{folder / flags.dataset} does not exist, and kgtrain cannot download {flags.dataset}. "
            "Unpack DGL-KE's archive of it there, or pass --format and --data_files."
        )
    kind, _, order = flags.format.rpartition("_")
    if kind not in ("raw_udd", "udd") or sorted(order) != sorted("hrt"):
        raise InputError(f"--format cannot be {flags.format!r}. It should be built_in, or like raw_udd_hrt or udd_htr.")
    files, maps = [str(folder / name) for name in flags.data_files], 2 * (kind == "udd")
    if len(files) - maps not in (1, 3):
        expected = "entities relations train [valid test]" if maps else "train [valid test]"
        raise InputError(f"--format {flags.format} takes --data_files {expected}, and there are {len(files)} files.")
    settings: dict[str, Any] = {f"data.{split}": file for split, file in zip(SPLITS, files[maps:], strict=False)}
    if maps:
        settings |= {"data.entities": files[0], "data.relations": files[1], "data.ids": True}
    dialect = {"data.delimiter": flags.delimiter, "data.columns": order, "data.header": False, "data.quoting": False}
    return common | settings | dialect


def _parallel_settings(flags: Flags) -> dict[str, Any]:
    gpus = [number for number in flags.gpu if number >= 0]
    workers = max(flags.num_proc, len(gpus))
    is_shared = flags.mix_cpu_gpu or flags.async_update or workers > 1
    return {
        "parallel.devices": gpus or "cpu",
        "parallel.workers": workers,
        "parallel.threads": flags.num_thread,
        "parallel.updaters": workers * flags.async_update,
        "parallel.partition_relations": flags.rel_part,
        "parallel.sync_interval": max(0, flags.force_sync_interval) if workers == 1 else _FORCED_SYNC_INTERVAL,
        "parallel.table": "host" if is_shared or not gpus else "device",
    }


def training_config(flags: Flags) -> Config:
    shape, parallel = Shape.of(vars(flags)), _parallel_settings(flags)
    if min(flags.batch_size, flags.neg_sample_size, flags.num_proc) < 1:
        raise InputError("--batch_size, --neg_sample_size and --num_proc must each be at least 1.")
    chunk, workers = min(flags.neg_sample_size, flags.batch_size), parallel["parallel.workers"]
    batch = flags.batch_size + -flags.batch_size % chunk
    has_penalty = flags.regularization_coef > 0 and flags.regularization_norm > 0
    settings = {
        "model.init": shape.initial_range,
        "model.init_distribution": "uniform",
        "model.dropout": 0,
        "loss.name": "hinge" if flags.loss_genre == "Hinge" else "logsigmoid",
        "loss.pairwise": flags.pairwise,
        "loss.margin": flags.margin,
        "loss.adversarial_temperature": flags.adversarial_temperature * flags.neg_adversarial_sampling,
        "loss.relation_weight": 0,
        "penalty.name": "lp" if has_penalty else "none",
        "penalty.weight": flags.regularization_coef * batch * has_penalty,  # A sum there, and a mean here.
        "penalty.p": max(1, flags.regularization_norm),
        "penalty.distinct": True,
        "penalty.negatives": True,
        "negatives.count": flags.neg_sample_size,
        "negatives.chunk": chunk,
        "negatives.in_batch": flags.neg_deg_sample,
        "negatives.anchors": False,
        "negatives.unseen": True,
        "negatives.degree_fraction": 0,
        "train.steps": flags.max_step * workers,
        "train.batch_size": batch,
        "train.lr": flags.lr,
        "train.matrix_lr_share": 1,
        "train.schedule": "constant",
        "train.optimizer": "row_adagrad",
        "train.repeats": "separate",
        "train.precision": "fp32",
        "eval.final": False,
        **({"eval.every_steps": flags.eval_interval * workers} if flags.valid else {"eval.every": 0}),
    }
    settings = shape.settings() | data_settings(flags) | parallel | settings
    config = Config().updated(settings, dict.fromkeys(settings, "the flags, as kgtrain's settings"))
    given = load_config(None, flags.kgtrain).flat(given_only=True)
    for key in given:
        if key.startswith(("model.", "init.")) and key not in (
            "model.init",
            "model.init_distribution",
            "model.dropout",
        ):
            raise InputError(f"--kgtrain cannot set {key}, since DGL-KE's files could not say so. Use `kgtrain train`.")
    return config.updated(given)
