from spyrit_deepem.benchmarks.config import BenchmarkConfig
from spyrit_deepem.benchmarks.suites.benchopt import run_suite

USER_SOLVER = """
from spyrit_deepem.benchmarks.benchopt_solver import ModelSolver


class Solver(ModelSolver):
    name = "grey"

    def build(self, physics, train):
        return lambda y, physics: train.mean() + 0 * physics.A_dagger(y)
"""


def test_benchmark_runs_offline_with_user_solver(tmp_path):
    solver_path = tmp_path / "grey.py"
    solver_path.write_text(USER_SOLVER)
    config = BenchmarkConfig(tmp_path / "results", quick=True, solver_paths=[solver_path])
    (table,) = run_suite(config)
    scores = {row["solver"]: float(row["α=10"].split()[0]) for row in table.rows}
    assert scores["grey"] < scores["pseudo-inverse"] < scores["TV"]
    assert scores["TV"] < scores["Deep EM[weights=fast]"]
    assert scores["Pinv-Net[epochs=4]"] > scores["pseudo-inverse"] - 0.5
