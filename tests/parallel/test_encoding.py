"""The messages between ranks hold data, and nothing else."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT

from kgtrain import Config, RunError
from kgtrain.parallel.cluster.encoding import decode, encode
from kgtrain.training.examples import Pools
from kgtrain.training.worker import Totals


def sent(value):
    return decode([part.copy() for part in encode(value)])


def test_plain_values_arrive_as_they_were():
    plain = [None, True, 2**63, float("inf"), "é\udcff", ["array"], ("array",), {1: {"a": []}}, Path("a/b")]
    message = *plain, range(3, 9), slice(1, None, 2), Totals(1, 2, 0.1, 0.2, {"bytes_sent": 3})
    assert repr(sent(message)) == repr(message)


def test_settings_keep_which_of_them_were_given():
    config = Config(data={"delimiter": "\t", "train": ["a", "b"]}, train={"lr": 1 / 3}, parallel={"devices": [1, 0]})
    assert sent(config) == config
    assert sent(config).flat(given_only=True) == config.flat(given_only=True)


@pytest.mark.parametrize(
    "array", [np.arange(12, dtype=np.float32).reshape(4, 3)[1::2], np.zeros((0, 3), np.int32), np.array(True)], ids=str
)
def test_arrays_and_tensors_keep_their_type_and_shape(array):
    pools, arrived = sent((Pools(torch.from_numpy(array), None, None, None), array))
    np.testing.assert_array_equal(arrived, array, strict=True)
    torch.testing.assert_close(pools.starts, torch.from_numpy(array), rtol=0, atol=0)


@pytest.mark.parametrize("value", [print, Config, np.array([None]), ValueError("other")], ids=str)
def test_other_types_cannot_be_sent(value):
    with pytest.raises(TypeError, match="cannot send"):
        encode([value])


@pytest.mark.parametrize(
    "text",
    [pickle.dumps([1]), json.dumps(["print", "x"]).encode(), json.dumps(["array", "object", [1]]).encode(), b"[]"],
    ids=["pickle", "function", "objects", "empty"],
)
def test_other_messages_are_refused(text):
    with pytest.raises(RunError, match="cannot be read"):
        decode([np.frombuffer(text, np.uint8), np.zeros(8, np.uint8)])


def test_no_collective_that_pickles_is_used():
    assert not [path for path in (ROOT / "kgtrain").rglob("*.py") if re.search(r"_object(_list)?\(", path.read_text())]
