import pytest
from tests.support.project import ENTRY, KEY, MASTER


def values(project, *names, arguments=()):
    return [tuple(job["settings"][name] for name in names) for job in project.plan(*arguments)]


def serving(project, rows, extra=""):
    head = ENTRY.partition("  multinode")[0]
    scenario = f"{{isl: 8, osl: 4, search-space: [{rows}]}}"
    project.write(MASTER, f"{head}{extra}  scenarios:\n    fixed-seq-len:\n    - {scenario}\n")


def test_plan_has_the_promised_shape_with_defaults_filled_in(project):
    (job,) = project.plan()
    assert list(job) == ["id", "key", "scenario", "gpus", "nodes", "settings"]
    assert (job["key"], job["scenario"], job["gpus"], job["nodes"]) == (KEY, "rl", 2, 1)
    settings = job["settings"]
    assert settings["global-batch-size"] == settings["prompts-per-step"] * settings["samples-per-prompt"]
    assert (settings["steps"], settings["rollout"]["engine"], settings["data"]["prompt-key"]) == (24, "vllm", "prompt")


def test_a_row_is_the_product_of_its_axes_and_wins_over_the_scenario(project):
    project.edit("steps: 24", "seed: [7, 8]")
    project.edit("{ gpus: 2, tp: 2 }", "{ lr: [1e-6, 3e-6] }\n      - { seed: 0 }")
    assert values(project, "seed", "lr") == [(7, 1e-6), (7, 3e-6), (8, 1e-6), (8, 3e-6), (0, 1e-6)]


def test_nested_settings_merge_and_may_be_axes(project):
    project.edit("steps: 24", "rollout: { engine: embedded, extra-args: [--a, --b] }")
    project.edit("tp: 2", "rollout: { enforce-eager: [true, false] }, data: [{ split: a }, { split: b }]")
    found = [
        (data["path"], data["split"], rollout["engine"], rollout["enforce-eager"], rollout["extra-args"])
        for data, rollout in values(project, "data", "rollout")
    ]
    assert found == [
        ("prompts.jsonl", split, "embedded", eager, ["--a", "--b"]) for split in "ab" for eager in (True, False)
    ]


def test_a_list_setting_is_an_axis_as_a_list_of_lists(project):
    project.edit("tp: 2", "rollout: { extra-args: [[], [--a, --b]] }")
    assert [rollout["extra-args"] for (rollout,) in values(project, "rollout")] == [[], ["--a", "--b"]]


def test_gpus_default_to_what_the_runner_has_and_span_nodes(project):
    project.edit("{ gpus: 2, tp: 2 }", "{}")
    assert [project.plan("--set", f"runner={name}")[0]["gpus"] for name in ("node", "cpu")] == [1, 0]
    project.edit("multinode: false", "multinode: true")
    assert project.plan("--set", "gpus=24")[0]["nodes"] == 3


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [("4:00:00", 240), ("90", 90), ('"90"', 90), ("1h30m", 90), ("2d", 2880), ("1-12", 2160), ("0:00:30", 1)],
)
def test_time_limit_sets_gpu_hours_and_not_the_id(project, limit, minutes):
    before = project.plan()
    project.edit("steps: 24", f"steps: 24\n      time-limit: {limit}")
    assert project.plan() == before
    assert project.submission().jobs[0].time_limit_minutes == minutes
    assert f"{2 * minutes / 60:.1f} GPU-hours" in project.run("plan").out


def test_the_default_time_limit_is_the_runners(project):
    project.edit("launcher: none, gpus", "launcher: none, time-limit-minutes: 45, gpus", "configs/runners.yaml")
    assert "1.5 GPU-hours" in project.run("plan").out


def test_a_concurrency_range_doubles_and_ends_at_its_end(project):
    serving(project, "{tp: [2, 4], pp: 2, conc-start: 4, conc-end: 20}")
    assert values(project, "tp", "ep", "conc") == [(tp, 1, conc) for tp in (2, 4) for conc in (4, 8, 16, 20)]
    assert {job["gpus"] for job in project.plan()} == {4, 8}
    assert values(project, "tp", "conc", arguments=["--set", "conc=3", "--set", "tp=1"]) == [(1, 3)]


def test_a_multi_node_row_is_one_job(project):
    pools = "prefill: {num-worker: 3, tp: 4}, decode: {num-worker: 1, tp: 4, pp: 2}"
    serving(project, f"{{{pools}, conc-list: [5, 9]}}", "  multinode: true\n")
    (job,) = project.plan()
    assert (job["gpus"], job["nodes"], job["settings"]["conc"]) == (20, 3, [5, 9])


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("{tp: 1}", "no concurrency"),
        ("{tp: 1, conc-lst: [1]}", "unknown key"),
        ("{tp: 1, conc-list: 4}", "must be a list"),
        ("{tp: 1, conc-list: [1], conc-start: 1, conc-end: 2}", "twice"),
        ("{tp: 1, conc-start: 8, conc-end: 2}", "above"),
        ("{conc-list: [1]}", "no parallelism"),
        ("{conc-list: [1], prefill: {num-worker: 1, tp: 1}, decode: {num-worker: 1, tp: 1}}", "multinode: true"),
    ],
)
def test_a_wrong_serving_row_is_explained_once(project, row, words):
    serving(project, row)
    (finding,) = project.check()
    assert words in finding["message"]


def test_the_older_spelling_is_for_a_whole_file(project):
    serving(project, "{tp: 2, conc-list: [1, 2]}")
    current = project.plan()
    project.edit("  scenarios:\n    fixed-seq-len:", "  seq-len-configs:")
    assert project.plan() == current
    project.append(MASTER, ENTRY.replace(KEY, f"{KEY}-rl"))
    assert "older spelling" in project.check()[0]["message"]


def test_keys_where_and_set_select(project):
    project.edit("tp: 2", "tp: [1, 2], lr: [1e-6, 3e-6]")
    project.append(MASTER, ENTRY.replace(KEY, f"{KEY}-b"))
    assert len(project.plan("*-b")) == 1
    assert values(project, "tp", "lr", arguments=[KEY, "--where", "lr=0.000003", "--where", "tp=2,4"]) == [(2, 3e-6)]
    assert values(project, "tp", "lr", arguments=[KEY, "--set", "lr=1e-5"]) == [(1, 1e-5), (2, 1e-5)]
    assert values(project, "seed", arguments=["*-b", "--set", "seed=[3,4]"]) == [(3,), (4,)]
    (job,) = project.plan("*-b", "--set", "data.subset=1.10", "--set", "rollout.enforce-eager=yes")
    assert (job["settings"]["data"]["subset"], job["settings"]["rollout"]["enforce-eager"]) == ("1.10", True)


def test_config_reads_another_file(project):
    project.write("scratch/try.yaml", ENTRY.replace("steps: 24", "steps: 3"))
    assert values(project, "steps", arguments=["--config", "scratch/try.yaml"]) == [(3,)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tiny-bf16-h100-vlm"], f"Did you mean `{KEY}`?"),
        (["--where", "stps=1"], "Did you mean `steps`?"),
        (["--where", "tp=3"], "The values of `tp` are `2`"),
        (["--set", "stps=1"], "Did you mean `steps`?"),
        (["--set", "steps=-1"], "at least 0"),
        (["--set", "rollout.engin=vllm"], "Did you mean `engine`?"),
        (["--set", "seed=[1,"], "invalid YAML"),
        (["--config", "absent.yaml"], "no such file"),
        (["--changed"], "not in a git repository"),
    ],
)
def test_a_wrong_selection_is_explained(project, arguments, words):
    outcome = project.run("plan", *arguments)
    assert (outcome.status, outcome.out) == (1, "")
    assert words in outcome.err


def test_gspo_has_clips_of_its_own_unless_they_are_set(project):
    project.edit("tp: 2 }", "algorithm: [grpo, gspo] }\n      - { algorithm: gspo, clip-high: 0.1 }")
    assert values(project, "clip-low", "clip-high") == [(0.2, 0.28), (3e-4, 4e-4), (3e-4, 0.1)]


def test_a_templates_variables_keep_their_types_and_may_be_axes(project):
    project.edit("steps: 24", "chat-template-kwargs: { enable_thinking: [true, false], effort: low, budget: 512 }")
    expected = [({"enable_thinking": on, "effort": "low", "budget": 512},) for on in (True, False)]
    assert values(project, "chat-template-kwargs") == expected
