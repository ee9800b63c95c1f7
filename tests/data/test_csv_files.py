import csv
import random

import pytest

from sslkd.data.csv_files import read_csv, write_csv


def test_any_text_is_read_back_unchanged(tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices("'=+-@\t\r\n\", 1.é", k=rng.randrange(5))) for _ in range(3000)]
    write_csv(tmp_path / "a.csv", ["=text", "n"], ((text, 1) for text in texts))
    assert read_csv(tmp_path / "a.csv") == [{"=text": text, "n": "1"} for text in texts]


def test_only_formulas_are_escaped(tmp_path):
    plain, formulas = (
        ["00042", "-1", "it's", "'a", "NA", "a=b"],
        ["=1+1", "@a", "-a", "+1+1", "\ta"],
    )
    write_csv(tmp_path / "a.csv", plain + formulas, [])
    with (tmp_path / "a.csv").open(newline="") as file:
        assert next(csv.reader(file)) == plain + [f"'{text}" for text in formulas]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_csv(tmp_path / "a.csv", ["n"], [[1]])
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "a.csv", ["n"], ([1 / n] for n in (1, 0)))
    assert read_csv(tmp_path / "a.csv") == [{"n": "1"}]
