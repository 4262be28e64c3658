"""All that is known of older run formats. Each function gives a file's content as the current format has it.

Nothing is rewritten on disk. Format 1 had no run id, no copy of its settings in run.json, and fewer checksums. A run
that began in it has no id even after it is resumed, and may still hold snapshots and log lines of that time.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from kgtrain.config.schema import KEYS, Config
from kgtrain.runs.integrity import checksum, sealed

Json = dict[str, Any]
# The settings that decide scores and metrics.
_DECISIVE = ("model.", "encoder.", "eval.", "negatives.typed", "data.type_separator")
_DIGEST_OF_NOTHING = hashlib.sha256().hexdigest()


def is_sealed(manifest: Mapping[str, Any]) -> bool:
    """Whether a stored manifest has to have a checksum, and one of its results."""
    return manifest["format"] > 1 or "crc32" in manifest


def manifest_to_store(manifest: Json) -> Json:
    """A run stays in its format until it is trained further."""
    return sealed(manifest) if is_sealed(manifest) else manifest


def current_manifest(stored: Json) -> Json:
    if "unknown_origin" not in stored:
        stored = stored | {"unknown_origin": _unrecorded_source(stored)}
    if "split_ties" not in stored and (stored.get("settings") or stored.get("given", {})).get("data.split_pairs"):
        stored = stored | {"split_ties": "pairs"}
    if stored.get("id") or stored["status"] == "starting":
        return stored
    settings = stored.get("settings") or _implied_settings(stored)
    if settings.get("data.split") is False and _ignored_split_setting(stored):
        settings = settings | {"data.split": None}
    return stored | {"settings": settings}


def _unrecorded_source(manifest: Json) -> str | None:
    """Warm starts once kept no record of what their source had learned, beyond a count in `leaked`."""
    settings = manifest.get("settings") or manifest.get("given", {})
    if manifest.get("leaked"):
        return settings.get("init.run") or "its members"
    # An update keeps its source's split, and so `leaked` is all that there is to know of it.
    return None if settings.get("init.graph") else settings.get("init.vectors") or settings.get("init.run")


def current_config(config: Config, stored_manifest: Json) -> Config:
    """Raises ValueError for a file that is cut short."""
    if "settings" not in stored_manifest and "final_sample" not in config.eval.model_fields_set:
        raise ValueError("it is incomplete")  # Format 1 wrote that setting last.
    if config.data.split is False and _ignored_split_setting(stored_manifest):
        return config.updated({"data.split": None})
    return config


def _ignored_split_setting(manifest: Json) -> bool:
    """Format 1 held a folder's validation and test files out even with data.split=false."""
    digests = {manifest["digests"][split] for split in ("valid", "test")}
    return not manifest.get("id") and digests != {_DIGEST_OF_NOTHING}


def _implied_settings(manifest: Json) -> Json:
    """What the settings that were given say about the decisive ones."""
    if "imported" in manifest:
        name = str(manifest["imported"]["model_name"]).lower()
        return {"model.name": "transe_l2" if name == "transe" else name}
    given = {key: value for key, value in manifest["given"].items() if key.startswith(_DECISIVE) and value is not None}
    if manifest["given"].get("init.run"):
        return given
    defaults = {key: KEYS[key].default for key in ("model.name", "model.score_clamp", "encoder.name")}
    return defaults | {"model.phase_scale": 10.0 if given.get("model.name") == "rotate" else 1.0} | given


def current_snapshot(description: Json, run_id: str | None) -> Json:
    if run_id or "crc32" in description:
        return description
    description = {"run": None} | description
    return description | {"crc32": checksum(description)}


def was_validated_otherwise(state: Mapping[str, Any]) -> bool:
    """Of a best model. Up to format 2, validation was filtered by the test triples too, which gave higher figures."""
    return "valid" in state and "filtered_by" not in state["valid"].get("protocol", {})


def current_event(event: Json, run_id: str | None) -> Json:
    return event if run_id or "crc32" in event else event | {"crc32": checksum([None, event])}


def current_results(results: Json, stored_manifest: Json, events: Callable[[], list[Json]]) -> Json:
    """Results without a checksum are checked against the log, and raise ValueError if they disagree."""
    splits = [split for split in ("valid", "test") if results[split]]
    if "results_crc32" not in stored_manifest:
        logged = [event.get("mrr") for event in events() if event["event"] == "final"]
        is_logged = all(results[split]["mrr"] in logged for split in splits)
        if not (is_logged and results["best_step"] <= results["steps"] <= stored_manifest["total_steps"]):
            raise ValueError("it does not agree with the log")
    return results | {split: _current_metrics(results[split]) for split in splits}


def _current_metrics(metrics: Json) -> Json:
    """Format 1 always ranked all relations among all entities, and measured neither ties nor an interval."""
    protocol = metrics["protocol"]
    question = {"relations": None, "among": None, "unlisted_answers": 0, "triples_chosen": protocol["triples_in_split"]}
    return _with_defaults(metrics, {"tied": None, "mrr_interval": None, "reranked": False}) | {
        "protocol": _with_defaults(protocol, question)
    }


def _with_defaults(fields: Json, defaults: Json) -> Json:
    return fields | {key: value for key, value in defaults.items() if key not in fields}
