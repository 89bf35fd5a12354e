import json

import pytest
from tests.support.project import ENTRY, MASTER


@pytest.mark.parametrize(("tag", "severity"), [("v0.6.0", "blocking"), ("v0.30.0", "warning"), ("v0.36.0", None)])
def test_an_image_is_judged_by_its_release(project, tag, severity):
    project.edit("v0.26.0", tag)
    assert [found for rule, found, _ in project.found() if rule == "image-version"] == [severity] * bool(severity)


def test_a_projects_own_packages_are_not_left_behind_in_silence(project):
    project.edit("v0.26.0", "v0.36.0")
    project.write("images/overlay-requirements.txt", "own==1")
    assert ("image-version", "warning", 2) in project.found()
    project.write("images/overlay-vllm-0.36.txt", "own==1")
    assert ("image-version", "warning", 2) not in project.found()


SERVING = (
    ENTRY.partition("    rl:")[0]
    + "    fixed-seq-len:\n    - { isl: 8, osl: 8, search-space: [{ tp: 1, conc-list: [1] }] }\n"
)


@pytest.mark.parametrize(
    ("model_type", "tag", "able"),
    [
        ("qwen3_5", "v0.16.0", "v0.26.0"),
        ("qwen3_5", "v0.17.0", None),
        ("glm4_moe", "v0.9.2", "v0.26.0"),
        ("qwen3_5_text", "v0.26.0-cu129", "v0.36.0"),
        ("qwen3_5_text", "nightly", None),
        ("qwen3_5_text", "qwen3_5", None),
        ("not_in_the_table", "v0.6.0", None),
    ],
)
def test_an_image_that_is_older_than_the_model_is_refused_and_the_fix_works(project, model_type, tag, able):
    def refusals():
        return project.check("--select", "image-version")

    project.write("model/config.json", json.dumps({"model_type": model_type}))
    project.write(MASTER, SERVING.replace("org/tiny", "./model").replace("v0.26.0", tag))
    assert not refusals()  # its runner starts no container
    project.edit("runner: node", "runner: boxed")
    found = [(each["severity"], each["line"], each["fix"]) for each in refusals()]
    assert found == [("blocking", 2, f"Use `vllm/vllm-openai:{able}`.")] * bool(able)
    project.edit(f":{tag}", f":{able or tag}")
    assert not refusals()
