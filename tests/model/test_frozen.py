"""A model from `freeze_model` is planned on as the model that it was made from."""

import numpy as np
import pytest

import pymc_infoplan as ip
from tests.helpers import assert_scores, line_model, linear_mi, planner

optimization = pytest.importorskip("pymc.model.transform.optimization")
pytestmark = pytest.mark.skipif(
    not hasattr(optimization, "freeze_model"), reason="this PyMC has no frozen models"
)


def test_a_frozen_model_gives_the_same_scores_and_can_be_a_rival():
    frozen = optimization.freeze_model(line_model())
    frozen.logp()  # fills its cache
    study = planner(frozen, {"x": [0.0, 2.0]}, draws=500)
    assert_scores(study.ask(), linear_mi(np.eye(2), np.array([[1, 0.0], [1, 2.0]])))
    rivals = ip.compare_models({"frozen": frozen, "noisy": line_model(2.0)})
    assert planner(rivals, {"x": [1.0]}, draws=50).model_probabilities["frozen"] == pytest.approx(
        0.5
    )
