import jax
import numpy as np
import pytest

import jaxdisc as jd
from jaxdisc import Status

from helpers import f32, spec

GOOD = Status.CONVERGED, Status.SEPARATED


def result(*statuses):
    zeros = f32([0] * len(statuses))
    plane = jd.Hyperplane(zeros[:, None], zeros)
    return jd.Fit(plane, zeros, zeros, np.int32(zeros), np.int32(statuses), None)


@pytest.mark.parametrize("status", [s for s in Status if s not in GOOD])
def test_each_failure_raises_with_advice(status):
    assert jd.raise_for_status(result(*GOOD)) is None
    with pytest.raises(RuntimeError, match=rf"problem 2 .*{status.name}: \w+"):
        jd.raise_for_status(result(*GOOD, status))


def test_results_print_names_in_place_of_codes():
    text = repr(result(Status.SEPARATED, Status.ONE_CLASS))
    assert "status=[SEPARATED, ONE_CLASS]" in text
    assert "steps=[0, 0]" in text
    assert "ShapeDtypeStruct" in repr(jax.tree.map(lambda a: spec(*a.shape), result(*GOOD)))


def test_a_result_in_place_of_its_plane_is_named():
    with pytest.raises(TypeError, match=r"pass its \.plane"):
        jd.decision(result(*GOOD), [1.0])
