from support.learning_cases import learn_cached_result


def test_linear_policy_that_diverges_inside_region_is_rejected():
    result = learn_cached_result("nonlinear", degree=2)
    assert not result.accepted and "decreasing from x1" in result.reason
