"""Which command may write in which folder."""

from pathlib import Path

import pytest

from kgtrain.errors import InputError
from kgtrain.runs.claim import Claim
from kgtrain.runs.group import Group


def test_a_group_is_only_for_the_command_that_made_it():
    with Claim("out", "tune") as claim:
        assert not Path("out").exists()
        Group.start(claim, note=1)
        with pytest.raises(InputError, match="is locked"):
            Claim("out", "tune", resume=True)
    with pytest.raises(InputError, match="is a folder of `kgtrain tune`"):
        Claim("out", overwrite=True)
    with pytest.raises(InputError, match="not a folder of `kgtrain train --seeds`"):
        Claim("out", "train --seeds", overwrite=True)
    with pytest.raises(InputError, match="Add --resume to continue it, or choose"):
        Claim("out", "tune", overwrite=None)
    with Claim("out", "tune", resume=True) as claim:
        assert Group.start(claim).fields["note"] == 1


@pytest.mark.parametrize("group_command", [None, "tune"])
def test_of_two_claims_of_a_new_folder_only_the_first_takes_it(group_command):
    with Claim("out", group_command) as late:
        with Claim("out", "tune") as early:
            Group.start(early)
        with pytest.raises(InputError, match="has just been started"):
            late.take_folder()
