"""TuckER's core belongs to no entity or relation. No mode or command knows it, and all must carry it."""

from pathlib import Path

import numpy as np
import pytest
from support import assert_same_model, read_tsv, saved, train

import kgtrain

TUCKER = "model.name=tucker", "model.relation_dim=3"


@pytest.mark.parametrize(
    "mode", ["parallel.updaters=1 parallel.queue_depth=0", "parallel.partition_relations=true", "parallel.table=disk"]
)
def test_a_mode_with_one_worker_trains_the_same_core(small_data, mode):
    train(small_data, "plain", *TUCKER)
    train(small_data, "other", *TUCKER, *mode.split())
    for name, array in saved("plain", "checkpoints").items():
        np.testing.assert_allclose(saved("other", "checkpoints")[name], array, rtol=1e-3, atol=1e-5)
    assert saved("other", "checkpoints")["core.accumulators"].all()


def test_a_resumed_run_and_a_warm_start_keep_the_core(small_data):
    train(small_data, "whole", *TUCKER)
    with pytest.raises(kgtrain.RunInterrupted):
        train(small_data, "resumed", *TUCKER, "train.time_limit_seconds=1e-9")
    train(small_data, "resumed", *TUCKER, resume=True)
    assert_same_model("whole", "resumed", "checkpoints")
    train(small_data, "warm", "init.run=whole", "init.freeze=all")
    np.testing.assert_array_equal(saved("warm")["core"], saved("whole")["core"])


def test_the_core_is_exported_beside_the_named_tables(cli, small_data):
    train(small_data, "run", *TUCKER)
    cli("export", "run", "--format", "npy", "--out", "arrays")
    np.testing.assert_array_equal(np.load("arrays/core.npy"), saved("run")["core"])
    assert [name for (name,) in read_tsv("arrays/relations.tsv")[1:]] == kgtrain.load("run").relations
    assert "DGL-KE has no model" in cli("export", "run", "--format", "dglke", "--out", "theirs", status=2).err
    assert not Path("theirs").exists()
