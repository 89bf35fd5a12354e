import json

import pytest
from tests.support.project import ENTRY, KEY, MASTER


def test_a_clean_run_says_one_line(project):
    project.commit()
    assert project.run("check") == (0, "No findings in 1 entry.\n", "")


def test_one_run_reports_everything_once(project):
    project.edit("vllm/vllm-openai:v0.26.0", "./vllm.sqsh")
    project.edit("prefix: tiny", "prefix: tiny-fp8")
    project.edit("      - { gpus: 2, tp: 2 }", "      - { gpus: 2, tp: 3, seed: [1, 2] }\n      - { gpu: 1, lr: low }")
    project.write("configs/policy.yaml", "severities: { topolgy: info }")
    project.append("configs/runners.yaml", "  odd: { executor: pbs, launcher: none }\n")
    assert [(rule, line) for rule, _, line in project.found()] == [
        ("schema", 1),
        ("schema", 6),
        ("image-public", 2),
        ("model-prefix", 4),
        ("topology", 15),
        ("schema", 16),
        ("schema", 16),
    ]


def test_a_misspelt_batch_size_holds_back_only_the_batch_arithmetic(project):
    project.edit("{ gpus: 2, tp: 2 }", "{ gpus: 2, tp: 3, top-p: 0.9, prompt-per-step: 3, global-batch-size: 3 }")
    assert sorted(rule for rule, _, _ in project.found()) == ["schema", "topology", "truncated-sampling"]


def test_a_typo_neither_hides_a_fault_beside_it_nor_causes_one(project):
    project.edit("steps: 24", "stpes: 24")
    project.edit("{ gpus: 2, tp: 2 }", "{ gpus: 2, tp: 3, lr: low, top-k: 5 }\n      - { gpu: 2, tp: 2 }")
    assert [(rule, line) for rule, _, line in project.found()] == [
        ("schema", 13),
        ("topology", 15),
        ("schema", 15),
        ("truncated-sampling", 15),
        ("schema", 16),
    ]


@pytest.fixture
def output(project):
    project.edit("tp: 2 }", "tp: 3 }  # 100% <b>")
    return lambda name: project.run("check", "--offline", "--format", name).out


def test_text_shows_the_line_and_points_at_the_value(output):
    assert output("text").splitlines()[:3] == [
        f"{MASTER}:15:24: blocking [topology] tp 3 is more than the job's 2 GPUs.",
        "    15 |       - { gpus: 2, tp: 3 }  # 100% <b>",
        "       |                        ^",
    ]


def test_json_has_the_promised_keys(output):
    assert set(json.loads(output("json"))[0]) >= {"rule", "severity", "file", "line", "message", "why", "fix"}


def test_a_github_annotation_is_one_line(output):
    annotation, _ = output("github").splitlines()
    assert annotation.startswith(f"::error file={MASTER},line=15,col=24,title=topology::tp 3")
    assert "%0AFix: Try `tp: 2`." in annotation


def test_sarif(output):
    log = json.loads(output("sarif"))
    (result,) = log["runs"][0]["results"]
    assert (log["version"], result["level"]) == ("2.1.0", "error")
    assert result["ruleId"] == log["runs"][0]["tool"]["driver"]["rules"][0]["id"]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": MASTER},
        "region": {"startLine": 15, "startColumn": 24, "endColumn": 25},
    }


def test_sarif_describes_each_rule_and_has_no_placeholder_or_link(project):
    project.edit("steps: 24", "logp: '{0} [a](1)'")
    run = json.loads(project.run("check", "--offline", "--format", "sarif").out)["runs"][0]
    assert r"`{{0}} \[a\](1)`" in run["results"][0]["message"]["text"]
    (rule,) = run["tool"]["driver"]["rules"]
    assert all(rule[name]["text"].endswith(".") for name in ("shortDescription", "fullDescription", "help"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("tp: 2 }", "tp: &size 3 }  # é"),
        ("steps:", "stpes:"),
        ("steps: 24", "logp: 'fussed'"),
        ("steps: 24", "top-k: 20"),
        ("  runner", "\trunner"),
        ("image: ", "image: docker://"),
        (KEY, "tiny-fp8-h100-vllm"),
    ],
)
def test_a_markdown_suggestion_mends_its_line(project, old, new):
    project.edit(old, new)
    (finding,) = project.check()
    review = project.run("check", "--offline", "--format", "markdown").out
    lines = project.read(MASTER).split("\n")
    lines[finding["line"] - 1] = review.split("```suggestion\n")[1].split("\n```")[0]
    project.write(MASTER, "\n".join(lines).encode())
    assert project.check() == []


def test_a_configs_text_cannot_steer_the_output(project):
    project.edit("steps: 24", 'logp: "`<img src=x>\\n::error::\\e[2J"')
    assert "\x1b" not in project.run("check").out
    assert len(project.run("check", "--format", "github").out.splitlines()) == 2
    assert "<img" not in project.run("check", "--format", "markdown").out.split("```")[0]


@pytest.mark.parametrize(
    ("setting", "remaining"),
    [
        ("top-p: 0.9  # rollcall: allow truncated-sampling -- as in the paper", []),
        ("# rollcall: allow runner, truncated-sampling: as in the paper\n      top-p: 0.9", []),
        ("top-p: 0.9  # rollcall: allow truncated-sampling", ["warning"]),
        ("top-p: 0.9  # rollcall: allow topology -- another rule", ["warning"]),
        ("top-p: 0.9  # rollcall: allow truncated-sampling -- this line only\n      top-k: 5", ["warning"]),
        ("cp: 3  # rollcall: allow topology -- it blocks", ["blocking"]),
    ],
)
def test_a_comment_with_a_reason_waives_a_warning_on_its_line(project, setting, remaining):
    project.write("configs/policy.yaml", "severities: {truncated-sampling: warning}")
    project.edit("steps: 24", setting)
    assert [severity for _, severity, _ in project.found()] == remaining


def test_truncated_sampling_is_waived_only_where_the_policy_makes_it_a_warning(project):
    project.edit("steps: 24", "top-p: 0.9  # rollcall: allow truncated-sampling -- as in the paper")
    (finding,) = project.check()
    assert finding["fix"].endswith("A comment cannot waive a blocking finding.")
    assert project.submission(offline=True, dry_run=True).blocked
    project.write("configs/policy.yaml", "severities: {truncated-sampling: warning}")
    assert project.check() == []
    assert not project.submission(offline=True, dry_run=True).blocked


def test_strict_and_the_policy_change_severities(project):
    project.edit("steps: 24", "top-p: 0.9")
    project.write("configs/policy.yaml", "severities: {truncated-sampling: warning}")
    assert project.found("--strict") == [("truncated-sampling", "blocking", 13)]
    for severity, expected in {"blocking": ["blocking"], "warning": ["warning"], "info": ["info"], "off": []}.items():
        project.write("configs/policy.yaml", f"severities: {{truncated-sampling: {severity}}}")
        assert [finding["severity"] for finding in project.check()] == expected


def test_named_files_limit_the_report(project):
    project.write("configs/other-master.yaml", "a: [")
    project.write("retired/old.yaml", ENTRY.replace("tp: 2", "tp: 3"))
    assert project.check(MASTER) == []
    assert project.found("retired/old.yaml") == [("topology", "blocking", 15)]


def test_with_a_base_only_new_faults_are_reported(project):
    project.write("configs/policy.yaml", "severities: {changelog: off}")
    project.edit("tp: 2", "tp: 3")
    project.commit()
    project.git("mv", MASTER, "configs/renamed-master.yaml")
    old = project.read("configs/renamed-master.yaml")
    project.write("configs/renamed-master.yaml", f"# moved down\n{old}")
    assert project.found() == [("topology", "blocking", 16)]
    assert project.found("--base", "HEAD") == []
    assert "Not shown: 1" in project.run("check", "--base", "HEAD").out

    copy = old.replace(KEY, f"{KEY}-b").replace("24", "25")
    project.write("configs/renamed-master.yaml", copy + old)
    assert project.found("--base", "HEAD") == [("topology", "blocking", 15)]


def test_a_new_fault_in_an_untouched_line_still_blocks(project):
    project.commit()
    project.edit("none, gpus-per-node: 8", "none, gpus-per-node: 1", "configs/runners.yaml")
    assert project.found("--base", "HEAD") == [("topology", "blocking", 15)]


def test_line_count_gives_both_sizes(project):
    project.write("configs/policy.yaml", "watched-files: [tools/big.py, 'tools/*.sh']")
    project.write("tools/big.py", "a\nb\n")
    project.write("tools/same.sh", "a\n")
    project.commit()
    project.append("tools/big.py", "c\nd\ne\n")
    assert [f["message"] for f in project.check("--base", "HEAD")] == [
        "tools/big.py has 5 lines, and had 2 at HEAD (+3)."
    ]


@pytest.mark.parametrize("path", ["benchmarks/tiny_bf16_h100.sh", "runners/launch_site.sh"])
def test_a_script_past_the_size_limit_is_refused_until_it_is_mended(project, path):
    command = "vllm serve m --port 1 --seed 2\n"
    project.write(path, (("#" * 1023 + "\n") * 8192 + command).encode())
    outcome = project.run("check", "--offline")
    assert (outcome.status, outcome.out) == (1, "")
    assert f"{path} is larger than 8 MiB" in outcome.err

    project.commit()
    project.write(path, "true\n")
    project.write("benchmarks/tiny_bf16_h100.sh", command.replace("2", "3"))
    assert project.found("--base", "HEAD") == [("server-args", "warning", 1)]
