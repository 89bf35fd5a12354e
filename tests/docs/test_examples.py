"""The manual's links lead somewhere, its YAML passes `check`, its Python runs, and the commands in its prose exist."""

import importlib.util
import re
import shlex
import shutil
import subprocess

import pytest
import yaml
from tests.support.manual import PAGES, REPO, blocks, prose
from tests.support.project import ENTRY, KEY, MASTER
from tests.support.rewards import outcomes, scorer_for

from rollcall.cli.parser import COMMANDS
from rollcall_runner.tasks.chat.tool_schemas import schema_of

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
OPTION = re.compile(r"(?<!\S)--?[a-z][\w-]*")
RUNNERS = "  h100: { executor: slurm, launcher: none, gpus-per-node: 8 }\n"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    for target in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), target


def test_the_readme_lists_every_page():
    assert {page.name for page in PAGES[1:]} <= set(re.findall(r"\(docs/([\w.-]+)", prose(PAGES[0])))


def test_each_block_says_what_it_holds_so_that_none_escapes_its_test():
    assert [str(block) for block in blocks("")] == []


def whole_master(part):
    """A part of an entry, completed with the least that it needs."""
    if any(isinstance(value, dict) and "scenarios" in value for value in part.values()):
        return part
    entry = yaml.safe_load(ENTRY)[KEY]
    if part.keys() <= {"rl", "replay", "fixed-seq-len"}:
        part = {"scenarios": part}
    elif "scenarios" not in part:
        part = {"scenarios": {"rl": [part]}}
    for scenario in part["scenarios"].get("rl", ()):
        scenario.setdefault("data", {"path": "prompts.jsonl"})
        scenario.setdefault("search-space", [{}])
    entry |= part
    return {f"tiny-bf16-h100-{entry['framework']}": entry}


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_yaml(project, block):
    part = yaml.safe_load(block.text)
    shutil.copytree(REPO / "examples", project.root / "examples")
    if "runners" in part:
        project.write("configs/runners.yaml", block.text)
        project.edit("runner: node", f"runner: {next(iter(part['runners']))}")
    else:
        project.append("configs/runners.yaml", RUNNERS)
        project.write(MASTER, yaml.safe_dump(whole_master(part)))
    assert [finding["message"] for finding in project.check() if finding["severity"] == "blocking"] == []
    assert project.plan()


@pytest.mark.slow
@pytest.mark.parametrize("block", [each for each in blocks("python") if each.page != "python.md"], ids=str)
def test_python(block, tmp_path):
    import torch

    per_token = {name: torch.rand(2, 5) for name in ("advantages", "mask", "old_logp")}
    names = {"hidden": torch.randn(2, 5, 16), "lm_head": torch.nn.Linear(16, 50), **per_token}
    exec(block.text, names := names | {"target_ids": torch.randint(50, (2, 5))})
    if reward := re.match(r"# rewards.py.*\ndef (\w+)", block.text):
        with scorer_for(tmp_path, block.text, reward=f"own:{reward[1]}") as scorer:
            right, wrong = outcomes(scorer, "It is 4.", "It is 5.")
        assert float(right) > float(wrong)
    elif "soft_clip" in names:  # on-policy, its gradient is the policy gradient
        logprobs = torch.zeros(2, 5, requires_grad=True)
        names["soft_clip"](logprobs, logprobs.detach(), names["advantages"]).sum().backward()
        torch.testing.assert_close(logprobs.grad, -names["advantages"])
    elif "TOOLS" in names:
        assert [schema_of(tool, "")["function"]["name"] for tool in names["TOOLS"]] == ["stock"]
    else:
        assert names["logp"].shape == (2, 5)


@each_page
def test_the_commands_and_options_in_the_prose_exist(project, page):
    for span in re.findall(r"`([^`\n]+)`", prose(page)):
        words = re.sub(r"^(srun )?rollcall ", "", span).split()
        if span.startswith("rollcall ") or (words and words[0] in COMMANDS and " --" in span):
            command = words[: 2 if words[0] in ("images", "changelog") else 1]
            outcome = project.run(*command, "--help")
            assert outcome.status == 0, span
            declared = " ".join(re.findall(r"(?m)^  (-\S+(?: \S+)*)", outcome.out))  # each option's own line
            assert set(OPTION.findall(span)) <= set(OPTION.findall(declared)), span
        elif span.startswith("make "):
            subprocess.run(["make", "--dry-run", *shlex.split(span)[1:]], cwd=REPO, check=True, capture_output=True)


@each_page
def test_the_benchmarks_that_are_named_exist(page):
    text = page.read_text()
    for name in re.findall(r"python (?:-m )?(benchmarks[\w./]*\w)", text):
        assert importlib.util.find_spec(name.removesuffix(".py").replace("/", ".")), name
