"""One module per suite of ``spyrit-deepem benchmark``.

Each defines ``run_suite(config: BenchmarkConfig) -> Iterator[Table]``, and is listed in
``cli.benchmark.SUITES``. With ``config.quick``, it runs its smallest cases only.
"""
