"""A run that falls sick, with the real commands and the real trainer."""

import json

import pytest
from tests.support.models import tiny_model
from tests.support.sweeps import LOCAL, SweepProject
from tests.support.wandb_files import wandb_runs

from rollcall.spec import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.long]
# With two prompts a step, the first of step 3 fails, and from step 9 on all rewards tie.
REWARD = """
def letters(completion, answer):
    number = int(answer)
    return (sum(map(ord, completion)) % 100 / 100 if number < 16 else 0.5) + 0 / (number - 4)
"""


def test_a_job_without_updates_saves_and_stops_and_goes_on_as_advised(tmp_path):
    project = SweepProject(tmp_path / "project", scripted=False, environment={"WANDB_ERROR_REPORTING": "false"})
    tiny_model(project.root / "model")
    project.write("data.jsonl", "".join(json.dumps({"prompt": f"Say {n}.", "answer": n}) + "\n" for n in range(60)))
    project.write("mine.py", REWARD)
    runner = LOCAL | {"monitoring": {"wandb": {"project": "test", "mode": "offline"}}}
    settings = {"rollout": {"engine": "embedded"}, "reward": "mine:letters", "on_failure": "skip", "steps": 30}
    settings |= {"prompts_per_step": 2, "samples_per_prompt": 4, "max_response_len": 6, "cpu_ranks": 2}
    settings |= {"data": {"path": "data.jsonl", "shuffle": False}}
    try:
        project.configure(runner, stop_on=["no-updates"], **settings)
        output = project.rollcall("run", status=1, patience_s=600)
        assert "failed (sick)" in output and "for no-updates from step 9" in output and "saved at step 18" in output
        folder = RunFolder(project.runs / project.jobs()[0]["id"])
        assert (folder.checkpoints / "step-000018").is_dir()
        assert 'mine.py", line 4, in letters' in (folder.logs / "job.log").read_text()
        (run,) = wandb_runs(folder)
        assert (run["exit_code"], run["preempted"], [*run["steps"]]) == (1, False, list(range(1, 19)))
        assert run["steps"][3]["rollout/failed_share"] == 0.5

        project.configure(runner, **settings)
        output = project.rollcall("run", patience_s=600)
        assert "no-updates from step 9: the reward gave no gradient in 22 steps in a row" in output
        folder = RunFolder(project.runs / project.jobs("succeeded", "sick")[0]["id"])
        assert "Training from step 19" in project.rollcall("logs")
        (run,) = wandb_runs(folder)
        assert (run["exit_code"], [*run["steps"]]) == (0, list(range(1, 31)))
        project.rollcall("verify", str(folder.root))
    finally:
        project.clean_up()
