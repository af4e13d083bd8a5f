"""The quick form of the benchmark of random design problems: one for each curve and outcome."""

import pytest

from tests.generator.designs import judged


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 16, 26, 27, 37, 61])
def test_a_design_is_good_and_its_figure_is_honest(seed):
    found = judged(seed, studies=600)
    assert found["exact"] > found["plain"] - 0.1, found
    assert found["se"] < 0.05 * found["mi"], found
    assert abs(found["mi"] - found["exact"]) < 0.05 + 3 * found["se"] + found["exact_se"], found
    assert not found["warned"]
