"""`model` and `image` as axes."""

import json

import pytest
from tests.support.project import MASTER

pytestmark = pytest.mark.slow
OLD, NEW = (f"vllm/vllm-openai:v0.26.0@sha256:{digit * 64}" for digit in "12")
GATE = f"gate: {{ kind: metrics, baseline: {{ image: '{OLD}' }}, candidate: {{ image: '{NEW}' }}, "
GATE += "require: [{ metric: perf/step_s, is: not-higher }] }"


def test_a_model_in_a_row_gives_the_job_that_the_entrys_gives(site):
    project = site.project
    project.write("other/config.json", project.read("model/config.json"))
    ids = [project.plan(*flags)[0]["id"] for flags in ((), ("--set", "model=./other"))]
    assert [job["id"] for job in project.plan("--set", "model=[./model,./other]")] == ids
    project.edit("tp: 2", "tp: 2, model: [./model, ./other]")
    site.rollcall("submit")
    assert [(spec.id, spec.model) for spec in site.specs()] == [
        (job_id, str(project.root / name)) for job_id, name in zip(ids, ("model", "other"), strict=True)
    ]
    assert [job["id"] for job in project.plan("--where", "model=./other")] == ids[1:]
    assert {job["id"] for job in project.plan("--set", "model=./model")} == {ids[0]}
    project.write("other/config.json", json.dumps(json.loads(project.read("model/config.json")) | {"mlp_bias": True}))
    assert ("fit", "blocking", 16) in project.found()


def test_each_image_of_an_axis_is_checked_and_a_gate_may_name_the_entrys(project):
    project.edit("image: vllm/vllm-openai:v0.26.0", f"image: {OLD}")
    project.edit("steps: 24", f"steps: 24\n      {GATE}")
    project.append(MASTER, f"      - {{ gpus: 2, tp: 2, image: '{NEW}' }}\n")
    assert "starts no container" in project.run("submit", "--dry-run", "--offline").err
    project.edit("runner: node", "runner: boxed")
    assert not [each for each in project.found() if each[1] == "blocking"]
    assert len({job["id"] for job in project.plan()}) == 2
    project.append(MASTER, "      - { gpus: 2, tp: 2, image: registry.invalid/mine:1 }\n")
    assert ("image-public", "blocking", 18) in project.found()
