import pkgutil

import pytest

from spyrit_deepem.benchmarks import suites
from spyrit_deepem.cli import main
from spyrit_deepem.cli.benchmark import SUITES


def test_every_suite_module_is_registered():
    module_names = {module.name for module in pkgutil.iter_modules(suites.__path__)}
    assert {name.replace("-", "_") for name in SUITES} == module_names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quality sped", "unknown suite 'sped'"),
        ("quality --limit 0", "--limit must be positive, got 0"),
        ("faults --cases 0", "--cases must be positive, got 0"),
        ("faults --first-seed -1", "--first-seed must not be negative, got -1"),
        ("speed --sides 256", "--sides up to 128"),
        ("sweep --sides 48", "got [48]"),
        ("papers --networks unknown", "unknown network 'unknown'"),
        ("scan", "requires --scan"),
    ],
)
def test_invalid_options_fail_before_any_output(arguments, message, tmp_path, capsys):
    assert main(["benchmark", *arguments.split(), "-o", str(tmp_path)]) == 1

    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out
    assert not list(tmp_path.iterdir())
