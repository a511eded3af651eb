"""The tests that every family of operators gets."""

import pytest
from harness import Case, Model


def family_tests(families, sizes, opset, meshes):
    """A family adds its nodes to a model, and returns the (operator, factor) pairs that must have been split."""

    def build(folder, family):
        model = Model(opset)
        expected = family(model)
        return Case(folder, model, *getattr(model, "sizes", sizes)), expected

    def every_strategy(tmp_path, family):
        case, expected = build(tmp_path, family)
        assert case.check_every_strategy("-n", 3) >= expected

    def axes_compose(tmp_path, family):
        case, _ = build(tmp_path, family)
        case.check_axes_compose(*meshes)

    return map(pytest.mark.parametrize("family", families), (every_strategy, axes_compose))
