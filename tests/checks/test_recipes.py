"""Settings of the objective, the rate and the model's config are judged at their line, and their advice works."""

import pytest

LOSS = "loss: own:f"
LONG = "max-response-len: 50000\n      max-tokens-per-gpu: 60000"


@pytest.mark.parametrize(
    ("setting", "text", "mended"),
    [
        ("lr-schedule: {decay: cosine}", "Add `steps: 100`", "lr-schedule: {decay: cosine, steps: 100}"),
        ("lr-schedule: {steps: 100}", "without a decay", "lr-schedule: {warm-up: [0, 10]}"),
        (
            "lr-schedule: {decay: linear, steps: 99}",
            "the rate is 0 after step 99",
            "lr-schedule: {decay: linear, steps: 99, min-lr: 1e-7}",
        ),
        ("lr-schedule: {decay: linear, steps: 200, warm-up: 200}", "leaves none", None),
        ("lr-schedule: {decay: linear, steps: 200, min-lr: 0.1}", "is above lr", None),
        ("lr_warmup_steps: 10", "lr-schedule", None),
        ("adam-betas: {second: 1}", "second", "adam-betas: {second: [0.95, 0.98]}"),
        ("dual-clip: 3\n      algorithm: cispo", "does nothing", "dual-clip: 3\n      algorithm: rloo"),
        ("importance-floor: 0.5", "without `importance-cap`", "importance-floor: 0.5\n      importance-cap: 2"),
        ("importance-cap: 1\n      importance-correction: masked", "above 1", None),
        ("resample-on: math", "without `resample-tied`", "resample-on: math\n      resample-tied: 4"),
        ("resample-on: maths\n      resample-tied: 4", "Did you mean `math`", None),
        ("loss: gspo", "choose a built-in one with `algorithm`", None),
        ("loss-args: {beta: 1}", "without `loss`", None),
        ("reward-args: {answer_mark: 4}", "Give a text", "reward-args: {answer_mark: '####', cut_is_wrong: true}"),
        ("model-config: {max_position_embedings: 9}", "Did you mean `max_position_embeddings`", None),
        ("model-config: {rope_scaling: {rope_type: yarn}}", "needs a `factor`", None),
        (
            "model-config: {rope_scaling: {rope_type: yarn, factor: 2, original_max_position_embeddings: 512}}",
            "Raise `factor` to 4",
            "model-config: {rope_scaling: {rope_type: yarn, factor: 4, original_max_position_embeddings: 512}}",
        ),
        (
            LONG,
            "model-config: {max_position_embeddings: 51024}",
            LONG + "\n      model-config: {max_position_embeddings: 51024}",
        ),
    ],
)
def test_a_contradiction_is_refused(project, setting, text, mended):
    project.edit("steps: 24", setting)
    assert [(f["line"], text in f["message"] + f["fix"]) for f in project.check()] == [(13, True)]
    if mended:
        project.edit(setting, mended)
        assert project.check() == []


@pytest.mark.parametrize(
    ("source", "more", "text"),
    [
        ("def f(logprobs, advantages, *, beta): ...", "loss-args: {beta: [1, 2]}", None),
        ("def f(logprobs, reference_logprobs): ...", "kl-coef: 1e-30", None),
        ("def g(logprobs): ...", "", "no function `f`"),
        ("def f(logprobs, advantage): ...", "", "Did you mean `advantages`"),
        ("def f(advantages): ...", "", "nothing that has a gradient"),
        ("def f(logprobs, reference_logprobs): ...", "", "Set `kl-coef`"),
        ("def f(logprobs, beta=1): ...", "loss-args: {bta: 1}", "Did you mean `beta`"),
    ],
)
def test_the_users_loss_is_judged_by_its_source(project, source, more, text):
    project.write("own.py", source)
    project.edit("steps: 24", f"{LOSS}\n      {more}")
    assert [(f["line"], text in f["message"] + f["fix"]) for f in project.check()] == [(13, True)] * bool(text)


def test_the_losss_code_is_part_of_the_job_and_settings_at_their_defaults_are_not(project):
    def ids():
        return [job["id"] for job in project.plan()]

    plain = ids()
    project.edit("steps: 24", "steps: 24\n      lr-schedule: {warm-up: 0}\n      adam-betas: {first: 0.9}")
    project.edit("steps: 24", "steps: 24\n      model-config: {}\n      mask-truncated: false")
    assert ids() == plain
    project.edit("steps: 24", f"steps: 24\n      {LOSS}")
    project.write("own.py", "def f(logprobs): return -logprobs")
    first = ids()
    project.write("own.py", "def f(logprobs): return logprobs")
    assert ids() != first
