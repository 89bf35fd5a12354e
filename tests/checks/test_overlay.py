import pytest

LOCK = "images/overlay-requirements.txt"


@pytest.fixture
def missing(project):
    """Returns a function that gives a job in a container this reward, and lists what the rule finds."""
    project.edit("runner: node", "runner: boxed")
    project.edit("steps: 24", "reward: rewards:score")

    def missing(source):
        project.write("rewards.py", f"{source}\ndef score(completion, answer): ...\n")
        return [
            (f["file"], f["line"], f["severity"], f["fix"].split("`")[1]) for f in project.check("--select", "overlay")
        ]

    return missing


def test_a_library_that_the_image_lacks_keeps_the_job_from_the_queue(project, missing):
    assert missing("import re\nfrom trl.rewards import x") == [("rewards.py", 2, "blocking", "rollcall images add trl")]
    assert ("overlay", "blocking") in [(f.rule, f.severity) for f in project.submission(offline=True).findings]


@pytest.mark.parametrize(
    "source",
    [
        "from __future__ import annotations\nimport tomllib, os.path",
        "import torch, yaml, PIL.Image\nfrom math_verify import parse\nimport datasets",
        "try: import trl\nexcept ImportError: pass\ndef later(): import verl",
        "import sys\nsys.path.append('/mounted')\nimport theirs",
    ],
)
def test_what_is_there_or_may_never_be_imported_passes(missing, source):
    assert missing(source) == []


def test_the_projects_own_modules_are_followed(project, missing):
    project.write("scores/__init__.py", "import sklearn")
    project.write("scores/gsm8k.py", "from . import shared\nimport rewards")
    project.write("scores/shared.py", "\nfrom verl.utils import x")
    assert sorted(missing("from scores.gsm8k import compute")) == [
        ("scores/__init__.py", 1, "blocking", "rollcall images add scikit-learn"),
        ("scores/shared.py", 2, "blocking", "rollcall images add verl"),
    ]


@pytest.mark.parametrize(("locked", "severities"), [("TRL==1", ["blocking"]), ("trl==1\npy_other==2", ["warning"])])
def test_a_locked_package_of_another_name_may_have_the_module(project, missing, locked, severities):
    project.write(LOCK, locked)
    assert [severity for _, _, severity, _ in missing("import trl, other")] == severities


@pytest.mark.parametrize(("old", "new"), [("runner: boxed", "runner: node"), ("vllm/vllm-openai", "ghcr.io/team/own")])
def test_nothing_is_known_of_another_image_or_of_none(project, missing, old, new):
    project.edit(old, new)
    assert missing("import trl") == []
