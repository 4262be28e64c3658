"""A change that should leave the maths alone must leave these seeded losses alone."""

import json

import pytest
from loss_curves import RECIPES, STORED, TOLERANCE, curve


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_seeded_loss_is_the_stored_one(small_data, recipe, kernels):
    expected = json.loads(STORED.read_text())[recipe]
    assert curve(small_data, "run", recipe, f"train.kernels={kernels}") == pytest.approx(expected, rel=TOLERANCE)
