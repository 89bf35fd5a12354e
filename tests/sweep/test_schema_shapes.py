"""Axes, merging and the data walker follow the schema, also for settings that Rollcall does not have yet."""

import copy

from rollcall.config.python_types import data_places
from rollcall.spec.lookup import data_sources, with_data_sources
from rollcall.sweep.axes import combinations, count, merge


def mapping(**properties):
    return {"type": "object", "properties": {key.replace("_", "-"): value for key, value in properties.items()}}


NUMBER, TEXT = {"type": "number"}, {"type": "string"}
SOURCE = mapping(path=TEXT, weight=NUMBER) | {"title": "A data source"}
SET = mapping(data=SOURCE, pass_at={"type": "array", "items": NUMBER})
SCHEMA = mapping(
    pass_at=NUMBER,  # the name of a list setting elsewhere
    data=mapping(path=TEXT, mix={"type": "array", "items": SOURCE}) | {"title": "A data source"},
    eval=mapping(sets={"type": "object", "additionalProperties": SET}),
)


def held_out(pass_at):
    return {"eval": {"sets": {"aime": {"pass-at": pass_at}}}}


def test_a_list_setting_is_one_job_and_a_list_of_its_values_is_an_axis():
    assert combinations(held_out([1, 8]), SCHEMA) == [held_out([1, 8])]
    assert combinations(held_out([[1], [1, 8]]), SCHEMA) == [held_out([1]), held_out([1, 8])]
    assert combinations({"pass-at": [1, 8]}, SCHEMA) == [{"pass-at": 1}, {"pass-at": 8}]
    assert [count(each, SCHEMA) for each in (held_out([1, 8]), held_out([[1], [1, 8]]), {"pass-at": [1, 8]})] == [
        1,
        2,
        2,
    ]


def test_a_rows_list_of_mappings_replaces_the_scenarios():
    scenario = {"data": {"mix": [{"path": "a", "weight": 3}, {"path": "b"}]}}
    row = {"data": {"mix": [{"path": "c"}, {"path": "d"}]}}
    assert combinations(merge(scenario, row, SCHEMA), SCHEMA) == [row]


def test_mappings_merge_key_by_key_with_each_alternative():
    scenario = {"eval": {"sets": {"aime": {"data": {"path": "a", "weight": 2}}}}}
    row = {"eval": {"sets": {"aime": {"data": [{"path": "b"}, {"weight": 3}]}}}}
    jobs = combinations(merge(scenario, row, SCHEMA), SCHEMA)
    assert [job["eval"]["sets"]["aime"]["data"] for job in jobs] == [
        {"path": "b", "weight": 2},
        {"path": "a", "weight": 3},
    ]


def test_the_walker_finds_and_replaces_sources_in_lists_and_named_sets():
    settings = {"data": {"mix": [{"path": "a"}, {"path": "b"}]}, "eval": {"sets": {"aime": {"data": {"path": "c"}}}}}
    places, before = list(data_places(SCHEMA)), copy.deepcopy(settings)
    changed = with_data_sources(settings, lambda _, source: {"path": source["path"].upper()}, places)
    found = {".".join(keys): source["path"] for keys, source in data_sources(changed, places).items()}
    assert found == {"data.mix.0": "A", "data.mix.1": "B", "eval.sets.aime.data": "C"}
    assert settings == before
