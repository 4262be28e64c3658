"""The flags of DGL-KE's commands. They use argparse, as it does, since scripts rely on its abbreviations."""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple

from kgtrain.data.dglke_names import MODEL_NAMES


class Flag(NamedTuple):
    names: str
    default: Any  # Its type is the flag's. False makes a switch, and a list takes several values.
    help: str
    choices: Sequence[str] | None = None


_SHARED = (
    Flag("--model_name", "TransE", "The score function.", MODEL_NAMES),
    Flag("--data_path", "data", "The folder of the data files."),
    Flag("--dataset", "FB15k", "A built-in data set, or a label for the output."),
    Flag("--format", "built_in", "built_in, raw_udd_hrt or udd_hrt, with h, r and t in the columns' order."),
    Flag("--data_files", [], "[entities relations] train [valid test]"),
    Flag("--delimiter", "\t", "Between columns."),
    Flag("--double_ent -de", False, "Entity rows are twice hidden_dim."),
    Flag("--double_rel -dr", False, "Relation rows are twice hidden_dim."),
    Flag("--gamma -g", 12.0, "The offset of distance scores. It also sets the initial range."),
    Flag("--batch_size_eval", 8, "No effect."),
    Flag("--neg_sample_size_eval", -1, "Rank against this many entities; all if negative."),
    Flag("--neg_deg_sample_eval", False, "No effect."),
    Flag("--no_eval_filter", False, "Let other true answers compete."),
    Flag("--eval_percent", 1.0, "The share of the triples to rank, from 0 to 1."),
    Flag("--num_proc", 1, "Worker processes."),
    Flag("--num_thread", 1, "Threads of each."),
    Flag("--gpu", [-1], "GPU numbers, or -1 for the CPU."),
    Flag("--mix_cpu_gpu", False, "Keep the tables in host memory."),
)
_LISTS = (
    Flag("--format", None, "Which slots have a list, such as h_r_* or l_*."),
    Flag("--data_files", [], "One list for each slot that is not *."),
    Flag("--raw_data", False, "Lists and results have names, not ids."),
    Flag("--topK", 10, "Results to keep."),
    Flag("--output", "result.tsv", "The file of results."),
    Flag("--gpu", -1, "A GPU's number, or -1 for the CPU."),
)
FLAGS = {
    "train": (
        *_SHARED,
        Flag("--hidden_dim", 400, "Floats in a row, before doubling."),
        Flag("--save_path", "ckpts", "The parent of the run's folder."),
        Flag("--no_save_emb", False, "Keep no model."),
        Flag("--max_step", 80000, "Batches of each process."),
        Flag("--batch_size", 1024, "Positives in a batch."),
        Flag("--neg_sample_size", 256, "Negatives of each, and the positives that share them."),
        Flag("--neg_deg_sample", False, "Add in-batch negatives."),
        Flag("--lr", 0.01, "Adagrad's rate."),
        Flag("--loss_genre", "Logsigmoid", "The loss.", ("Hinge", "Logistic", "Logsigmoid", "BCE")),
        Flag("--margin -m", 1.0, "The hinge's margin."),
        Flag("--pairwise -pw", False, "Take the loss of differences."),
        Flag("--neg_adversarial_sampling -adv", False, "Weight negatives by their scores."),
        Flag("--adversarial_temperature -a", 1.0, "How sharply."),
        Flag("--regularization_coef -rc", 2e-6, "The weight of the summed penalty."),
        Flag("--regularization_norm -rn", 3, "Its power."),
        Flag("--has_edge_importance", False, "The fourth column is a weight."),
        Flag("--log_interval -log", 1000, "No effect."),
        Flag("--valid", False, "Validate during training."),
        Flag("--eval_interval", 10000, "Steps of each process between validations."),
        Flag("--test", False, "Rank the test triples at the end."),
        Flag("--rel_part", False, "Deal triples to processes by relation."),
        Flag("--async_update", False, "Apply updates in other processes."),
        Flag("--force_sync_interval", -1, "Steps between barriers."),
        Flag("--kgtrain", [], "kgtrain's own settings, such as train.seed=1. Not one of DGL-KE's flags."),
    ),
    "eval": (
        *_SHARED,
        Flag("--hidden_dim", 256, "Floats in a row, before doubling."),
        Flag("--model_path", "ckpts", "The folder of the saved model."),
    ),
    "predict": (
        *_LISTS,
        Flag("--model_path", "ckpts", "The folder of the saved model."),
        Flag("--entity_mfile", None, "The map of entities, for --raw_data."),
        Flag("--rel_mfile", None, "The map of relations, for --raw_data."),
        Flag(
            "--exec_mode",
            "all",
            "What has its own top K.",
            ("all", "triplet_wise", "batch_head", "batch_rel", "batch_tail"),
        ),
        Flag("--score_func", "none", "The score without gamma, or log sigmoid of it with.", ("none", "logsigmoid")),
    ),
    "emb_sim": (
        *_LISTS,
        Flag("--emb_file", None, "A .npy table."),
        Flag("--mfile", None, "Its map, for --raw_data."),
        Flag("--exec_mode", "all", "What has its own top K.", ("all", "pairwise", "batch_left")),
        Flag("--sim_func", "cosine", "The similarity.", ("cosine", "l2", "l1", "dot", "ext_jaccard")),
    ),
}


class Flags(argparse.Namespace):
    """The value of every flag. `given` names those that the command line has."""

    given: set[str]


def parse(command: str, arguments: Sequence[str]) -> Flags:
    parser = argparse.ArgumentParser(f"kgtrain dglke {command}", argument_default=argparse.SUPPRESS)
    defaults = {}
    for names, default, text, choices in FLAGS[command]:
        options: dict[str, Any] = {"type": str if default is None else type(default), "choices": choices}
        if default is False:
            options = {"action": "store_true"}
        elif isinstance(default, list):
            options = {"nargs": "+", "type": int if default else str}
        shown = f" Default: {default!r}." if default else ""
        defaults[parser.add_argument(*names.split(), help=text + shown, **options).dest] = default
    given = vars(parser.parse_args(arguments))
    return Flags(**defaults | given, given=set(given))
