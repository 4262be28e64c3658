"""Turning texts into vectors with a frozen sentence encoder. Nothing of a model's repository is run or unpickled."""

import hashlib
import importlib.util
import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy import ndarray

from kgtrain.console import counted, log, progress
from kgtrain.data.downloads import cache_folder
from kgtrain.devices.choosing import CPU
from kgtrain.devices.processor import has_bf16, threads
from kgtrain.errors import InputError
from kgtrain.files import atomic, scratch_array
from kgtrain.kg.known import positions_in
from kgtrain.machine import usable_cores

# An interrupted command loses at most one such part, since each goes to the cache.
_TEXTS_PER_PART = 4096
_BATCH = 64
# The library's own building blocks, which a model may name.
_MODULES = ("Transformer", "Pooling", "Normalize", "Dense", "StaticEmbedding")
_FILES = ["*.json", "*.safetensors", "*.txt", "*.model"]
# The first 16 bytes of a text's SHA-256 stand for it in the cache.
_KEY = "S16"


def check_installed() -> None:
    if not importlib.util.find_spec("sentence_transformers"):
        raise InputError(
            "encoding text needs sentence-transformers. Install it in a clone of kgtrain, with: pip install '.[text]'"
        )


class TextEncoder:
    def __init__(self, model: str, device: torch.device) -> None:
        """`model` is a folder, or a name on the Hugging Face hub."""
        check_installed()
        from safetensors import SafetensorError
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

        logging.disable_progress_bar()
        self.name, folder = model, _folder_of(model)
        try:
            _check_is_only_data(folder)
            self._model = SentenceTransformer(
                str(folder), device=str(device), trust_remote_code=False, model_kwargs={"use_safetensors": True}
            )
            # Without the tokenizer's files, transformers makes one to which every word is unknown.
            tokenizer = self._model.tokenizer
            if set(tokenizer.get_vocab()) <= set(getattr(tokenizer, "all_special_tokens", ())):
                raise ValueError("it has no vocabulary. Copy the model's whole folder, with its tokenizer.")
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            raise InputError(f"text.model: {model} cannot be loaded as a sentence encoder: {error}") from None
        self.fingerprint = self._fingerprint()
        if device == CPU and has_bf16():  # It is up to four times as fast.
            self._model.bfloat16()

    def _fingerprint(self) -> str:
        """A SHA-256 of all that decides a text's vector, wherever the model is stored."""
        digest = hashlib.sha256()
        for name, weights in sorted(self._model.state_dict().items()):
            digest.update(name.encode())
            digest.update(weights.cpu().float().contiguous().numpy().data)
        modules = [type(module).__name__ for module in self._model]
        pooling = [module.get_config_dict() for module in self._model if type(module).__name__ == "Pooling"]
        prompt = self._model.prompts.get(self._model.default_prompt_name or "")
        vocabulary = sorted(self._model.tokenizer.get_vocab().items())
        digest.update(json.dumps([modules, pooling, prompt, vocabulary, self._model.max_seq_length]).encode())
        return digest.hexdigest()

    def vectors(self, texts: list[str]) -> ndarray:
        """(n, width) float32"""
        with threads(usable_cores()):
            found = self._model.encode(texts, batch_size=_BATCH, convert_to_tensor=True, show_progress_bar=False)
        return found.float().cpu().numpy()

    def cached_vectors(self, texts: pa.LargeStringArray) -> ndarray:
        """(n, width) for distinct texts, in a mapped file. Only those that the cache lacks are encoded."""
        keys = np.array(
            [hashlib.sha256(text).digest() for part in _parts(texts) for text in map(str.encode, part)], _KEY
        )
        folder, order = cache_folder() / "text" / self.fingerprint[:32], np.argsort(keys)
        entry = np.dtype([("key", _KEY), ("vector", np.float32, self.vectors([""]).shape[1:])])
        values, is_missing = scratch_array((len(texts), *entry["vector"].shape), np.float32), np.ones(len(texts), bool)
        for file in folder.glob("[0-9a-f]*.npy"):
            with suppress(OSError, ValueError, EOFError):  # Whatever a damaged part held is encoded again.
                part = np.load(file, mmap_mode="r").view(entry)
                found = positions_in(keys[order], np.array(part["key"]))
                cached = order[found[found >= 0]]
                values[cached], is_missing[cached] = part["vector"][found >= 0], False
        # Texts of like length are encoded together, so that little goes to padding.
        missing = np.flatnonzero(is_missing)
        missing = missing[np.argsort(pc.binary_length(texts.take(missing)).to_numpy(), kind="stable")]
        log.info(
            "Encoding %s with %s. The cache has %s.",
            counted(len(missing), "text"),
            self.name,
            f"{len(texts) - len(missing):,} more",
        )
        with progress("encoding", len(missing), " texts") as bar:
            for start in range(0, len(missing), _TEXTS_PER_PART):
                part = np.empty(len(some := missing[start : start + _TEXTS_PER_PART]), entry)
                part["key"], part["vector"] = keys[some], self.vectors(texts.take(some).to_pylist())
                values[some] = part["vector"]
                _store(part, folder)
                bar.update(len(some))
                if bar.disable and len(missing) > _TEXTS_PER_PART:
                    log.info("Encoded %s of %s texts.", f"{start + len(some):,}", f"{len(missing):,}")
        self._note_cuts(texts)
        return values

    def _note_cuts(self, texts: pa.LargeStringArray) -> None:
        longest = self._model.max_seq_length or 2**31
        if longest >= 2**31:
            return
        # A token has at least one byte, apart from the two that mark the ends.
        long = texts.filter(pc.greater(pc.binary_length(texts), longest - 2))
        tokens = (
            self._model.tokenizer(part, truncation=True, max_length=longest + 1)["input_ids"] for part in _parts(long)
        )
        if cut := sum(len(each) > longest for part in tokens for each in part):
            log.info(
                "%s cut to the encoder's length of %s tokens.", counted(cut, "text is", "texts are"), f"{longest:,}"
            )


@cache
def loaded_encoder(model: str, device: torch.device) -> TextEncoder:
    """For a process that asks again and again."""
    return TextEncoder(model, device)


def _parts(texts: pa.LargeStringArray) -> Iterator[list[str]]:
    return (texts[start : start + _TEXTS_PER_PART].to_pylist() for start in range(0, len(texts), _TEXTS_PER_PART))


def _store(part: ndarray, folder: Path) -> None:
    """A cache that cannot be written only costs time."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with atomic(folder / f"{secrets.token_hex(8)}.npy") as partial, partial.open("wb") as stream:
            np.save(stream, part)


def _folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if Path(model).is_absolute():
        raise InputError(f"text.model: there is no such folder as {model}. Name the model's folder, or a copy of it.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(model, allow_patterns=_FILES, ignore_patterns=["onnx/*", "openvino/*"]))
    except Exception as error:  # The hub's client raises those of whichever HTTP library it has.
        raise InputError(
            f"text.model: {model} is no folder, and cannot be downloaded from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]:.200}). With no network, name a copy of the model's folder."
        ) from None


def _check_is_only_data(folder: Path) -> None:
    """sentence-transformers imports the classes that modules.json names, and falls back on pickled weights."""
    modules = json.loads(path.read_bytes()) if (path := folder / "modules.json").exists() else [{"path": ""}]
    for module in modules:
        package, _, kind = module.get("type", "sentence_transformers.Transformer").rpartition(".")
        if package.partition(".")[0] != "sentence_transformers" or kind not in _MODULES:
            raise ValueError(f"it needs the code of {module['type']}, and kgtrain runs none from a model's repository.")
        if kind not in ("Pooling", "Normalize") and not any((folder / module["path"]).glob("model*.safetensors")):
            raise ValueError("it has no weights in model.safetensors, and kgtrain loads no pickle.")
