import dataclasses
import json
from typing import Literal

import pytest

import sslkd
from sslkd.config import apply_overrides, parse_value
from sslkd.training.setup import resolve_config


@dataclasses.dataclass(frozen=True, kw_only=True)
class TypedMethod(sslkd.Method):
    widths: tuple[int, ...] = (64, 32)
    weight: float = 1
    margin: float | None = None
    limit: int | None = 5


METHOD_NAME = {"method.name": "tests.test_config:TypedMethod"}


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        ("(8, 4)", tuple[int, ...], (8, 4)),
        ("8", tuple[float, ...], (8.0,)),
        ([1, "a"], tuple[float, str], (1.0, "a")),
        ("1,2", list[int], [1, 2]),
        ("None", float | None, None),
        ("0.5", int | float, 0.5),
        ("b", Literal["a", "b"], "b"),
    ],
)
def test_value_is_parsed_by_its_annotation(value, annotation, expected):
    assert repr(parse_value("key", value, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "annotation"),
    [("2.5", int), ("1,2.5", tuple[int, ...]), ("1", tuple[int, int]), ("x", float | None)],
)
def test_value_of_another_type_is_rejected(value, annotation):
    with pytest.raises(sslkd.UserError, match="key must be of type"):
        parse_value("key", value, annotation)


def test_method_fields_can_be_set_on_a_resolved_config_and_resolved_again():
    config, method = resolve_config(sslkd.get_config("demo", METHOD_NAME))
    assert dataclasses.asdict(method) == dataclasses.asdict(TypedMethod())
    changes = {"widths": "8,4", "weight": "0.3", "margin": "2", "limit": "None"}
    config = apply_overrides(config, {f"method.{key}": x for key, x in changes.items()})
    method = resolve_config(resolve_config(config)[0])[1]
    assert (method.widths, method.weight, method.margin, method.limit) == ((8, 4), 0.3, 2.0, None)


def test_run_with_a_tuple_field_resumes(train, tmp_path):
    settings = METHOD_NAME | {"method.widths": "8,4", "train.rounds": 1, "train.epochs": 1}
    results = train(tmp_path, settings)
    assert json.loads((tmp_path / "config.json").read_text())["config"]["method"]["widths"] == [
        8,
        4,
    ]
    assert train(tmp_path, settings) == results


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("train.momentum", "Choose from"),
        ("train.epoch", "Did you mean 'train.epochs'"),
        ("model.image_size", "Did you mean 'data.image_size'"),
    ],
)
def test_only_close_matches_are_suggested(key, hint):
    with pytest.raises(sslkd.UserError, match=hint):
        sslkd.get_config("demo", {key: 1})
