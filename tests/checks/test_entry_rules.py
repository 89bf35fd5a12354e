import pytest
from tests.support.project import ENTRY, KEY, MASTER

TOKEN = "hf_" + "aB3" * 12


def severities(project, rule):
    return [finding["severity"] for finding in project.check("--select", rule)]


@pytest.mark.parametrize(
    ("image", "public"),
    [
        ("ubuntu", True),
        ("rocm/vllm:latest", True),
        ("docker.io/vllm/vllm-openai:v1", True),
        ("nvcr.io#nvidia/pytorch:25.01", True),
        ("ghcr.io#a/b:c", True),
        (f"quay.io/a/b:c@sha256:{'0' * 64}", True),
        ("images/vllm.sqsh", False),
        ("/scratch/vllm", False),
        ("localhost:5000/a:b", False),
        ("registry.corp.example/a/b:c", False),
        ("ghcr.io.corp.example/a:b", False),
        ("ghcr.io@corp.example/a:b", False),
        ("docker://vllm/vllm-openai:v1", False),
        ("vllm/vllm:v1; true", False),
        ("a/b@sha256:abc", False),
    ],
)
def test_image_public(project, image, public):
    project.edit("vllm/vllm-openai:v0.26.0", image)
    assert severities(project, "image-public") == ([] if public else ["blocking"])


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({KEY: f"{KEY}-mtp"}, []),
        ({"tiny": "qwen3.5", "vllm:\n": "dynamo-vllm:\n", "framework: vllm": "framework: dynamo-vllm"}, []),
        ({"tiny": "tiny-fp8"}, ["blocking"]),
        ({KEY: "tiny-fp8-h100-vllm"}, ["blocking"]),
        ({KEY: "other-bf16-h100-vllm"}, ["blocking"]),
        ({KEY: "tiny-bf16-vllm"}, ["blocking"]),
        ({KEY: f"{KEY}-$(id)"}, ["blocking"]),
        ({KEY: "tiny-bf16-h100-trtllm", "framework: vllm": "framework: trt"}, ["warning"]),
        ({"runner: node": "runner: cluster:h200-a"}, ["warning"]),
        ({"runner: node": "runner: cluster:h100-a"}, []),
        ({"prefix: tiny": "prefix: tiny.1"}, ["warning"]),
    ],
)
def test_model_prefix(project, edits, expected):
    for old, new in edits.items():
        project.edit(old, new)
    assert severities(project, "model-prefix") == expected


def test_the_policy_may_list_prefixes(project):
    project.write("configs/policy.yaml", "model-prefixes: [tiny2, dsr1]")
    assert project.check()[0]["fix"] == "Did you mean `tiny2`?"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("gpus: 8, tp: 2, pp: 2, ep: 4, rollout-tp: 8", None),
        ("gpus: 6, rollout-gpus: 2, tp: 4, rollout-tp: 2", None),
        ("gpus: 6, rollout-gpus: 2, tp: 3", "tp 3 does not divide the 4 that rollout-gpus leaves"),
        ("gpus: 8, rollout-gpus: 4, rollout-tp: 8", "rollout-tp 8 is more than rollout-gpus 4"),
        ("gpus: 2, rollout-gpus: 2", "leaves the trainer none"),
        ("gpus: 2, tp: 4", "tp 4 is more than the job's 2 GPUs"),
        ("gpus: 8, ep: [2, 3], seed: [0, 1]", "ep 3 does not divide"),
        ("gpus: 4, rollout-tp: 3", "rollout-tp 3 does not divide"),
        ("gpus: 4, tp: 4, cp: 2", "tp 4 × pp 1 × cp 2 = 8"),
        ("gpus: 4, ep: 4, pp: 2", "ep 4 × pp 2 = 8"),
        ("gpus: 16", "a node of `node` has 8"),
        ("gpus: 0, cpu-ranks: 4, tp: 2", None),
        ("gpus: 0, tp: 2", "tp 2 is more than cpu-ranks 1"),
        ("gpus: 1, global-batch-size: 48", "8 prompts × 8 samples = 64"),
        ("gpus: 8, global-batch-size: 4", "among 8 data-parallel ranks"),
    ],
)
def test_topology_of_training(project, row, words):
    project.edit("gpus: 2, tp: 2", row)
    assert [words in finding["message"] for finding in project.check()] == ([True] if words else [])


@pytest.mark.parametrize(
    ("row", "count"), [("tp: 8, ep: 4", 0), ("tp: 4, ep: 8", 1), ("tp: 8, pp: 2", 1), ("tp: 4, dcp-size: 3", 1)]
)
def test_topology_of_serving(project, row, count):
    scenario = f"    fixed-seq-len: [{{isl: 1, osl: 1, search-space: [{{{row}, conc-list: [1, 2]}}]}}]\n"
    project.write(MASTER, ENTRY.partition("    rl:")[0] + scenario)
    assert project.found() == [("topology", "blocking", 10)] * count


def test_a_submission_is_judged_with_its_overrides_and_only_on_its_jobs(project):
    project.append(MASTER, ENTRY.replace(KEY, f"{KEY}-bad").replace("tp: 2", "tp: 3"))
    assert not project.submission(keys=[KEY]).blocked
    assert not project.submission(keys=[KEY], overrides=[("precision", "fp32")]).blocked
    for blocked in (project.submission(), project.submission(keys=[KEY], overrides=[("tp", "4")])):
        assert ([finding.rule for finding in blocked.findings], blocked.jobs) == (["topology"], [])


def test_a_file_that_cannot_be_read_stops_any_submission(project):
    project.write("configs/other-master.yaml", "a: [")
    assert [finding.rule for finding in project.submission(keys=["a"]).findings] == ["schema"]
    assert project.submission(keys=[KEY]).blocked


def test_an_undefined_runner_warns_and_stops_a_submission_whatever_the_policy(project):
    project.edit("runner: node", "runner: nodes")
    assert severities(project, "runner") == ["warning"]
    project.write("configs/policy.yaml", "severities: {runner: off}")
    assert severities(project, "runner") == []
    assert ("runner", "blocking") in [(f.rule, f.severity) for f in project.submission(offline=True).findings]


@pytest.mark.parametrize(
    ("arms", "words"),
    [
        ("baseline: { seed: '0' }, candidate: { seed: 1, rollout: { engine: vllm } }", None),
        ("baseline: { seed: 0 }, candidate: { seed: 2 }", "no job of this scenario has seed=2"),
        ("baseline: { seed: 0 }, candidate: { gpus: 2 }", "in both arms"),
    ],
)
def test_gate_arms(project, arms, words):
    faster = "{ metric: perf/step_s, is: lower }"
    project.edit("steps: 24", f"seed: [0, 1]\n      gate: {{ kind: metrics, {arms}, require: [{faster}] }}")
    assert [words in finding["message"] for finding in project.check()] == ([True] if words else [])


@pytest.mark.parametrize(
    ("links", "messages"),
    [
        ({"b": "first", "c": "b"}, []),
        ({"b": "frist"}, ["`after` names `frist`, which is no scenario of this entry."]),
        ({"b": "b"}, ["`after` makes a cycle: b → b."]),
        ({"a": "b", "b": "c", "c": "d", "d": "b"}, ["`after` makes a cycle: b → c → d → b."]),
    ],
)
def test_after(project, links, messages):
    for name, after in links.items():
        project.append(MASTER, f"    - {{name: {name}, after: {after}, data: {{path: a/b}}, search-space: [{{}}]}}\n")
    assert [finding["message"] for finding in project.check()] == messages


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        (f"# {TOKEN}", TOKEN),
        (f"steps: {TOKEN}", TOKEN),
        ("rollout: { extra-args: [WANDB_API_KEY=abcdefghij] }", "abcdefghij"),
        ("rollout: { extra-args: [--api-key=s3cr3tvalue] }", "s3cr3tvalue"),
        ("rollout:\n        extra-args:\n        - --api-key\n        - s3cr3tvalue", "s3cr3tvalue"),
        ("rollout: { extra-args: ['https://me:hunter2@example.org/x'] }", "hunter2"),
    ],
)
def test_a_secret_is_reported_and_never_repeated(project, line, secret):
    project.edit("steps: 24", line)
    assert severities(project, "secret") == ["blocking"]
    for name in ("text", "json", "github", "sarif", "markdown"):
        assert secret not in project.run("check", "--offline", "--format", name).out


@pytest.mark.parametrize("word", ["HF_TOKEN=$HF_TOKEN", "MAX_TOKENS=12345678", "--tokenizer=org/tok2000", "HF_TOKEN"])
def test_a_name_or_a_reference_is_no_secret(project, word):
    project.edit("steps: 24", f"rollout: {{ extra-args: ['{word}'] }}")
    assert project.check() == []


def test_a_secret_cannot_be_set_on_the_command_line(project):
    submission = project.submission(overrides=[("rollout.extra-args", f"[{TOKEN}]")])
    assert [finding.rule for finding in submission.findings] == ["secret"]
