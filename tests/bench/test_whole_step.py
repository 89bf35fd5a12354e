"""The whole-step benchmark's limits, its turns and its way of driving verl. The last test needs verl, but no GPU."""

import json
import signal
import sys
import threading
import time
from dataclasses import replace
from importlib.util import find_spec

import psutil
import pytest
import torch
from benchmarks.whole_step import __main__ as command
from benchmarks.whole_step import in_rollcall, in_trl, in_verl, limits
from benchmarks.whole_step.task import SAMPLES_PER_PROMPT, Task, reward
from benchmarks.whole_step.turns import take_turns
from tests.support.models import tiny_model

from rollcall.fit.model_shape import ModelShape

pytestmark = pytest.mark.slow
SHAPE = ModelShape.of(
    {"num_hidden_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"intermediate_size": 16, "vocab_size": 100}
)
STAND_IN = """
import json, os, subprocess, sys, time
from benchmarks.whole_step.gate import wait_for_turn
name, start_s, fate = sys.argv[1:4]
def note(event, fails_here):
    print(name, event, file=open("../../events", "a"), flush=True)
    if fate == f"hangs-{fails_here}":
        time.sleep(600)
    if fate == f"ends-{fails_here}":
        sys.exit("out of memory")
child = subprocess.Popen(["sleep", "600"], process_group=0)
print(os.getpid(), child.pid, file=open("../../pids", "a"), flush=True)
time.sleep(float(start_s))
note("started", "starting")
wait_for_turn()
open("rest-of-start", "w").write("100")
times = {f"timing_s/{name}": 2**n for n, name in enumerate("gen old_log_prob adv update_actor update_weights".split())}
for step in range(2):
    time.sleep(0.2)
    note("stepped", "stepping" if step else "never")
    print([[3, 5 + step]], file=open("lengths.jsonl", "a"), flush=True)
    row = {"data": times | {"training/off_policy/trajectory_staleness_worst/max": step}}
    if name == "trl":
        row = {"ended_at": step, "lengths": [[3, 5]], "generation_s": 1, "training_s": 1, "weight_sync_s": 1}
    print(json.dumps(row), file=open(os.environ.get("VERL_FILE_LOGGER_PATH", "steps.jsonl"), "a"), flush=True)
time.sleep(600)
"""


def stand_in(monkeypatch, name, start_s=0, fate="works"):
    module = {"verl": in_verl, "trl": in_trl}[name]
    monkeypatch.setattr(module, "COMMAND", (sys.executable, "-c", STAND_IN, name, str(start_s), fate))


def peers(task):
    return {"verl": lambda: in_verl.Job(task, []), "trl": lambda: in_trl.Job(task, {})}


def survivors(folder):
    pids = filter(psutil.pid_exists, map(int, (folder / "pids").read_text().split()))
    return [pid for pid in pids if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def task(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"question": "1 + 1?"}\n{"question": "2 + 2?"}\n')
    (model := tmp_path / "model").mkdir()
    (model / "generation_config.json").write_text('{"eos_token_id": 0}')
    return Task(tmp_path / "a, b", model, tmp_path / "prompts.jsonl", 16, 32, 4096, 2, False, 0.3, [7, 8], None)


def test_the_limits_count_a_group_token_by_token():
    lengths, block, per_key = [(10, 3)] * SAMPLES_PER_PROMPT, 8 * (8 + 4 + 4 + 8 + 3 * 16), 2 * 2 * 8
    keys = [place + 0.5 for place in [*range(10), *list(range(10, 13)) * SAMPLES_PER_PROMPT]]
    forward = 2 * (2 * block * len(keys) + per_key * sum(keys) + 800 * 24)
    assert limits.training_flops(SHAPE, lengths) == 3 * forward
    read = sum(2 * block + 800 + (10 + SAMPLES_PER_PROMPT * written) * 2 * 2 * 4 for written in range(3))
    assert limits.decoding_bytes(SHAPE, lengths) == 2 * read

    card, seconds = limits.Card(3 * forward / 1e12, 2 * read / 1e12), {"training_s": 2, "generation_s": 4, "step_s": 10}
    assert list(limits.shares_of_limit(card, SHAPE, [lengths] * 2, seconds, True).values()) == [0.5, 0.25, 0.2]
    assert limits.shares_of_limit(card, SHAPE, [lengths], seconds, False) == {"step_share_of_limit": 0.2}


def test_verls_steps_are_read_and_its_processes_are_ended(task, monkeypatch):
    stand_in(monkeypatch, "verl")
    ((_, (steps, more)),) = take_turns({"verl": peers(task)["verl"]})
    assert [(s.response_tokens, s.generation_s, s.training_s, s.weight_sync_s) for s in steps] == [
        (5, 1, 14, 16),
        (6, 1, 14, 16),
    ]
    assert (more["staleness_max"], more["caches"]) == (1, "cold")
    assert not survivors(task.folder)
    stops = task.folder / "verl/model/generation_config.json"
    assert json.loads(stops.read_text()) == {"eos_token_id": [0, 7, 8]}


def test_a_second_run_finds_the_model_at_the_same_path_with_its_own_stops(task):
    view = task.model_with_stops("verl")
    assert replace(task, stop_ids=[]).model_with_stops("verl") == view
    assert json.loads((view / "generation_config.json").read_text()) == {"eos_token_id": [0]}


def test_a_contender_steps_only_once_all_have_started_and_those_before_it_have_ended(task, monkeypatch):
    class Ours:
        def hold(self):
            pass

        def result(self):
            with (task.folder / "events").open("a") as events:
                print("rollcall stepped", file=events)
            return [], {}

        def stop(self):
            pass

    stand_in(monkeypatch, "verl", start_s=0.5)
    stand_in(monkeypatch, "trl", start_s=3)
    found = dict(take_turns({"rollcall": Ours} | peers(task)))
    assert (task.folder / "events").read_text().splitlines() == [
        *("verl started", "trl started", "rollcall stepped"),
        *("verl stepped", "verl stepped", "trl stepped", "trl stepped"),
    ]
    assert 0.5 < found["verl"][1]["start_s"] < 3 < found["trl"][1]["start_s"] - 100


@pytest.mark.parametrize(
    ("fate", "reason"),
    [
        ("ends-starting", "ended before its first step"),
        ("ends-stepping", "ended before the end of its 2 steps"),
        ("hangs-starting", "more than 3 s to reach its first step"),
        ("hangs-stepping", "more than 3 s to reach the end of its 2 steps"),
    ],
)
def test_a_failing_contender_costs_no_other_its_figures(task, monkeypatch, capsys, fate, reason):
    def unstartable():
        raise FileNotFoundError

    stand_in(monkeypatch, "verl", fate=fate)
    stand_in(monkeypatch, "trl")
    found = dict(take_turns({"release": unstartable} | peers(replace(task, patience_s=3))))
    assert isinstance(found["release"], FileNotFoundError)
    assert reason in str(found["verl"])
    assert ("out of memory" in capsys.readouterr().err) == fate.startswith("ends")
    assert len(found["trl"][0]) == 2
    assert not survivors(task.folder)


def test_an_interrupt_leaves_no_peer_waiting(task, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    class Interrupted:
        def hold(self):
            time.sleep(1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        def stop(self):
            pass

    stand_in(monkeypatch, "verl")
    stand_in(monkeypatch, "trl", start_s=600)
    with pytest.raises(KeyboardInterrupt):
        list(take_turns({"rollcall": Interrupted} | peers(task)))
    assert not survivors(task.folder)


def test_the_command_prints_an_error_goes_on_and_fails(task, monkeypatch, capsys):
    tiny_model(task.model, "qwen3")
    stand_in(monkeypatch, "verl", fate="ends-starting")
    stand_in(monkeypatch, "trl")
    options = ["--model", str(task.model), "--peer-steps", "9", "trl=1", "--warm-up", "trl=1", "--against", "release"]
    monkeypatch.setattr(sys, "argv", ["whole_step", str(task.prompts), *options])
    arguments = command._arguments()
    assert arguments.peer_steps == {"release": 9, "verl": 9, "trl": 1}
    arguments.contenders, arguments.warm_up = ["verl", "trl"], arguments.warm_up | {"verl": 2}
    assert not command.compare(arguments, task.folder)
    _, verl, trl = map(json.loads, capsys.readouterr().out.splitlines())
    assert "ended before its first step" in verl["verl"]["error"]
    assert trl["trl"]["each_step_s"] == [1]


@pytest.mark.parametrize(
    ("options", "left_out"),
    [
        (["--warm-up", "rollcall=1"], 1),
        (["--warm-up", "rollcall=1", "--together"], 2),
        (["--together", "--set", "max-staleness=4"], 6),
    ],
)
def test_no_timed_step_of_ours_has_work_that_was_done_while_it_waited(monkeypatch, options, left_out):
    monkeypatch.setattr(sys, "argv", ["whole_step", "prompts.jsonl", "--against", "release", *options])
    assert command._arguments().warm_up == {"rollcall": left_out, "release": 2}


def test_packed_attention_keeps_sequences_apart(tmp_path, monkeypatch):
    """PyTorch's kernel needs a GPU, so without one its arguments go to plain attention."""
    from benchmarks.whole_step import verl_model
    from transformers import AutoModelForCausalLM

    def plain(query, key, value, starts, _, longest, __, *, scale, window_size):
        assert (starts.dtype, longest, window_size) == (torch.int32, 5, (-1, 0))
        runs = zip(
            *(each.transpose(0, 1).split(starts.diff().tolist(), 1) for each in (query, key, value)), strict=True
        )
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*run, is_causal=True, scale=scale, enable_gqa=True) for run in runs], 1).transpose(
            0, 1
        )

    device, dtype, bound = ("cuda", torch.bfloat16, 0.1) if torch.cuda.is_available() else ("cpu", torch.float32, 1e-5)
    if device == "cpu":
        monkeypatch.setattr(verl_model, "varlen_attn", plain)
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tmp_path, "qwen3"), dtype=dtype).to(device)
    ids, positions = torch.tensor([[range(8)], [[0, 1, 2, 0, 1, 2, 3, 4]]], device=device)
    apart = torch.cat([model(each).logits for each in ids.split([3, 5], 1)], 1)
    model.set_attn_implementation("packed")
    torch.testing.assert_close(model(ids, position_ids=positions, use_cache=False).logits, apart, atol=bound, rtol=0)


@pytest.mark.skipif(not find_spec("verl"), reason="needs verl")
@pytest.mark.parametrize("staleness", [0, 4])
def test_verl_takes_the_settings_prompts_reward_and_sampler(task, staleness):
    import hydra
    from transformers import AutoModelForCausalLM
    from verl.models.transformers.monkey_patch import apply_monkey_patch
    from verl.trainer.ppo.reward import get_custom_reward_fn
    from verl.trainer.ppo.v1 import get_trainer_cls
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    tiny_model(task.model, "qwen3")
    task.folder.mkdir()
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", in_verl.prepare(replace(task, staleness=staleness), task.folder))
    validate_config(config, use_reference_policy=False, use_critic=False)
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    assert json.loads(json.dumps(rollout.cudagraph_capture_sizes or [16]))[-1] == rollout.max_num_seqs
    trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config)
    assert trainer.replay_buffer.poll_interval < 0.1
    assert type(trainer.replay_buffer).__name__ == ("StaleSampler" if staleness else "OnPolicySampler")
    trainer._init_tokenizer()
    trainer._init_dataloader()
    trainer.global_steps = 1
    assert [messages[0]["content"] for messages in trainer._next_train_batch()["raw_prompt"]] == task.questions()
    score = get_custom_reward_fn(config)(data_source="step", solution_str="4", ground_truth="", extra_info={})
    assert score == reward("4", None)
    described = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    model = AutoModelForCausalLM.from_pretrained(described.local_path, config=described.hf_config)
    apply_monkey_patch(model, use_remove_padding=True)
    assert model.config._attn_implementation == ("flash_attention_2" if find_spec("flash_attn") else "packed")


def test_rollcall_and_the_release_do_not_queue_for_one_lock_on_the_gpu(task, monkeypatch):
    folders = []
    monkeypatch.setattr(in_rollcall.subprocess, "Popen", lambda _, env, **__: folders.append(env["TMPDIR"]))
    jobs = [in_rollcall.Job(task, name, []) for name in ("rollcall", "release")]
    assert len(set(folders)) == len(jobs)
