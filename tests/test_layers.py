"""The rules of docs/architecture.md that the compiler does not enforce."""

import re

import pytest
from harness import ROOT

# Besides its own headers and support/. The first prefix that a file has counts.
MAY_INCLUDE = {
    "support/": [],
    "ir/": [],
    "loaders/": ["ir/"],
    "passes/search/": [],
    "passes/": ["ir/"],
    "api/": ["ir/", "loaders/", "passes/"],
    "runtime/": [],
    "tools/": ["ir/", "loaders/", "passes/", "api/", "runtime/"],
}
LAYERS = [layer for layer in MAY_INCLUDE if layer.count("/") == 1]


def found(pattern, *folders):
    """Each (file, match) in the C and C++ sources."""
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".cc", ".h")]
    assert paths
    return [
        (path.relative_to(ROOT).as_posix(), match) for path in paths for match in re.findall(pattern, path.read_text())
    ]


@pytest.mark.parametrize("folder", LAYERS)
def test_includes_point_one_way(folder):
    includes = found(r'#include "(\w+/.*)"', folder)
    assert includes
    for path, header in includes:
        own = next(layer for layer in MAY_INCLUDE if path.startswith(layer))
        assert header.startswith((own, "support/", "onnxshard/", *MAY_INCLUDE[own])), f"{path} includes {header}"


def test_only_the_rules_and_the_loaders_test_an_operators_name():
    tests = found(
        r'str\w*cmp\(.*(?:op_type|op->name).*"|str\w*cmp\(".*(?:op_type|op->name)', "passes", "api", "tools", "ir"
    )
    assert tests and not [each for each in tests if not each[0].startswith("ir/ops/")]
