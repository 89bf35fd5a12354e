"""Loads what an `rl` job learns from: its inputs, and how replies are sampled and scored."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rollcall.spec import JobSpec
from rollcall.spec.algorithms import Objective
from rollcall.spec.eval_sets import eval_sets, lengths_of
from rollcall.spec.settings import RlEval, RlSettings
from rollcall_runner.rl.advantages import Comparison
from rollcall_runner.rl.episodes import Task
from rollcall_runner.rl.evaluation import HeldOutSet
from rollcall_runner.rl.inputs import load_inputs
from rollcall_runner.rollout.engine import Sampling
from rollcall_runner.runtime.team import Team
from rollcall_runner.tasks.chat.codec import Chat
from rollcall_runner.tasks.environments import load_environment
from rollcall_runner.tasks.prompts import TrainingPrompts
from rollcall_runner.tasks.rewards.scoring import Scorer
from rollcall_runner.tasks.tools import load_tools
from rollcall_runner.tasks.user_code import import_named
from rollcall_runner.training.own_loss import asks_for, try_own_loss


@dataclass(frozen=True)
class Workload:
    model: Path
    prompts: TrainingPrompts
    steps: int
    task: Task
    held_out: dict[str, HeldOutSet]
    dropped_prompts: int
    trained_problems: int
    teacher: Path | None = None

    @property
    def samplings(self) -> list[Sampling]:
        tasks = self.task, *(each.task for each in self.held_out.values())
        return [replace(task.sampling, stop=task.chat.stop_strings) for task in tasks]


def prepare_workload(spec: JobSpec, team: Team, private: Path, cleanup: ExitStack) -> Workload:
    settings, project = spec.rl, Path(spec.project_dir)
    scorer = cleanup.enter_context(Scorer(settings, project))
    environment = load_environment(settings.environment, project) if settings.environment else None
    tools = load_tools(settings.tools, settings.tool_calls, project) if settings.tools else None
    objective = Objective.of(settings)
    if settings.loss:
        import_named("loss", "function", settings.loss, project)
        try_own_loss(objective, team.device)
    inputs = load_inputs(spec, team, private, tools.schemas if tools else None)
    chat, sets = inputs.chat, inputs.sets
    needs_all_logprobs = objective.correction or asks_for(objective, "rollout_logprobs")
    task = Task(
        chat,
        _sampling(spec, settings, chat, settings.max_response_len),
        scorer,
        settings.on_failure,
        environment,
        comparison=Comparison.of(settings),
        logprob_samples=None if needs_all_logprobs else settings.rollout.logprob_samples,
        tools=tools,
    )
    held_out = {
        name: HeldOutSet(sets.held_out[name], _eval_task(spec, own, task), own.pass_at or ())
        for name, own in eval_sets(settings).items()
    }
    return Workload(
        inputs.model, sets.training, inputs.steps, task, held_out, sets.dropped, sets.trained_problems, inputs.teacher
    )


def _eval_task(spec: JobSpec, own: RlEval, training: Task) -> Task:
    _, longest_reply = lengths_of(own, spec.rl)
    task = replace(training, sampling=_sampling(spec, own, training.chat, longest_reply), logprob_samples=0)
    task = replace(task, comparison=Comparison(task.comparison.advantage))  # its reward may have other parts
    return replace(task, scorer=task.scorer.using(own.reward), environment_scores=False) if own.reward else task


def _sampling(spec: JobSpec, own: RlSettings | RlEval, chat: Chat, max_response_len: int) -> Sampling:
    """Builds the sampling parameters. `own` holds the settings in which training and evaluation differ."""
    settings, bad_words = spec.rl, list(own.bad_words or ())
    return Sampling(
        own.samples_per_prompt,
        max_response_len,
        own.temperature,
        own.top_p or 1.0,
        own.top_k or 0,
        sorted({*chat.stop_ids, *settings.stop_token_ids}),
        bad_words,
        chat.bad_word_ids(bad_words),
        settings.rollout.cache_salt or spec.id,
    )
