"""Trains models in several parallel layouts, each beside the single process that it must equal."""

import json
from typing import NamedTuple

import pytest
import torch
from tests.support.forks import output_of

from rollcall.spec import JobResult


class Case(NamedTuple):
    model: str
    ranks: int
    layout: dict
    shared: dict  # the settings that the single process has too

    @property
    def single(self):
        return "-".join(["single", self.model, *self.shared])


def parametrize(cases, long_cases):
    """Gives the test each `name`, and its `case`."""
    return pytest.mark.parametrize(
        ("name", "case"),
        [
            pytest.param(name, Case(*fields), id=name, marks=[pytest.mark.long] * (name in long_cases))
            for name, fields in (cases | long_cases).items()
        ],
    )


def train_selected(request, program, root, make_model):
    """Trains the cases that the module's tests will ask for. `make_model` fills the folder of a model's name."""
    own = [item for item in request.session.items if item.path == request.path and not item.get_closest_marker("skip")]
    runs = {}
    for name, case in ((item.callspec.params["name"], item.callspec.params["case"]) for item in own):
        if not (model := root / case.model).exists():
            make_model(model)
        runs[case.single] = {"model": str(model), "ranks": 1, "settings": case.shared}
        runs[name] = {"model": str(model), "ranks": case.ranks, "settings": case.layout | case.shared}
        runs[name]["single"] = case.single
    train(program, root, runs)
    return root


def train(program, root, runs):
    (root / "cases.json").write_text(json.dumps(runs))
    output_of(program, root, variables={"GLOO_SOCKET_IFNAME": "lo"})


def outcome(folder):
    result = JobResult.read(folder / "result.json")
    assert result.succeeded, result.error
    return torch.load(folder / "outcome.pt")
