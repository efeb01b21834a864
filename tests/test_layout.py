import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import spyrit_deepem

PACKAGE_DIRECTORY = Path(spyrit_deepem.__file__).parent
#: A module may import from its own layer and from later ones only.
LAYERS = [
    "cli",
    "benchmarks",
    "training",
    "spyrit",
    "deepinv",
    "realtime",
    "planning",
    "reconstruction",
    "result",
    "fitting",
    "pipeline",
    "plotting",
    "io",
    "quantification",
    "networks",
    "spectral",
    "calibration",
    "solvers",
    "acquisition",
    "operators",
    "metrics",
    "samples",
    "scenes",
    "utils",
    "__version__",
]


def resolve_layer(name):
    """Map a public name of the package to the layer that defines it."""
    if name in LAYERS or name not in spyrit_deepem.__all__:
        return name
    return getattr(spyrit_deepem, name).__module__.split(".")[1]


def list_imported_layers(source, package):
    """List the first name below the package in each import, or "" for the package itself."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    paths = [[*name.split("."), ""] for name in names]
    return [resolve_layer(path[1]) for path in paths if path[0] == "spyrit_deepem"]


@pytest.mark.parametrize(
    "statement",
    [
        "import spyrit_deepem.cli.train",
        "from spyrit_deepem import cli",
        "from spyrit_deepem.cli.train import run",
        "from ..cli import train",
        "from .. import cli",
        "def load():\n    import spyrit_deepem.cli",
    ],
)
def test_every_form_of_import_is_detected(statement):
    assert list_imported_layers(statement, "spyrit_deepem.solvers") == ["cli"]


def test_imports_point_down_the_layers():
    violations = []
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        parts = path.relative_to(PACKAGE_DIRECTORY).parts
        layer = parts[0].removesuffix(".py")
        if layer in ("__init__", "__main__"):
            continue
        package = ".".join(["spyrit_deepem", *parts[:-1]])
        imported = set(list_imported_layers(path.read_bytes(), package))
        forbidden = imported - set(LAYERS[LAYERS.index(layer) :])
        violations += [f"{'/'.join(parts)} imports {name!r}" for name in forbidden]
    assert not violations


def test_reconstruction_imports_neither_host_framework_nor_matplotlib():
    script = "import sys, spyrit_deepem as em; em.reconstruct, em.read; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert not {"spyrit", "deepinv", "matplotlib"} & set(output.decode().split())
