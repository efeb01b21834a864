from spyrit_deepem.benchmarks.table import Table


def test_markdown_keeps_each_value_in_its_column():
    table = Table("Title", [{"name": "a|b\nc", "PSNR": 21.456}, {"M": 1024, "name": "d"}])

    assert table.to_markdown().splitlines() == [
        "Title",
        "",
        "| name | PSNR | M |",
        "| --- | --- | --- |",
        "| a\\|b c | 21.46 | – |",
        "| d | – | 1024 |",
    ]
