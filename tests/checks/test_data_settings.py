"""What `check` and `plan` make of mixes, `epochs` and held-out sets."""

import pytest

DATA, ROW = "data: { path: prompts.jsonl }", "{ gpus: 2, tp: 2 }"


def configure(project, row, data=DATA):
    project.write("b.jsonl", '{"prompt": "2 + 2?", "answer": "4"}\n')
    project.edit(DATA, data)
    project.edit(ROW, f"{{ gpus: 2, tp: 2, {row} }}")


def one_set(settings):
    return f"eval: {{ sets: {{ aime: {{ data: {{ path: b.jsonl }}, {settings} }} }} }}"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (one_set("samples-per-prompt: 16, pass-at: [1, 8]"), None),
        (one_set("pass-at: [8]"), "Set `eval.sets.aime.samples-per-prompt` to 8"),
        (one_set("samples-per-prompt: 8, pass-at: [8], temperature: 0"), "greedy"),
        (one_set("reward: 'absent:f'"), "absent"),
        ("eval: { data: { path: b.jsonl }, pass-at: [2] }", "Set `eval.samples-per-prompt` to 2"),
        ("eval: { sets: { aime: { reward: math } } }", "`aime` has no `data`"),
        ("eval: { sets: { a/b: { data: { path: b.jsonl } } } }", "only letters"),
        ("eval: { data: { path: b.jsonl }, sets: { a: { data: { path: b.jsonl } } } }", "both `data` and `sets`"),
        ("data: { mix: [{ path: b.jsonl }] }", "both `path` and `mix`"),
    ],
)
def test_what_cannot_work_is_found(project, row, words):
    configure(project, row)
    found = [f"{each['message']} {each['fix']}" for each in project.check()]
    assert [words in each for each in found] == [True] * bool(words), found


def test_a_mix_is_one_job_and_its_files_are_looked_for(project):
    configure(project, "seed: 0", "data: { mix: [{ path: '*.jsonl', weight: 3 }, { path: c.jsonl }] }")
    assert len(project.plan()) == 1
    assert [each["message"] for each in project.check()] == ["the project has no file `c.jsonl`."]


def test_epochs_are_not_cut_short_by_the_default_steps(project):
    configure(project, "epochs: 2")
    project.edit("      steps: 24\n", "")
    (free,), (limited,) = project.plan(), project.plan("--set", "steps=100")
    assert ("steps" in free["settings"], limited["settings"]["steps"]) == (False, 100)
    assert free["id"] != limited["id"]


def test_the_engine_holds_the_longest_evaluation():
    from tests.support.jobs import rl_settings

    from rollcall.fit.limits import unsupported_model

    settings = rl_settings(eval={"sets": {"aime": {"data": {"path": "a.jsonl"}, "max-response-len": 1000}}})
    (refusal,) = unsupported_model({"model_type": "llama", "max_position_embeddings": 1024}, settings)
    assert "is 1064 in `eval`" in refusal.cause
