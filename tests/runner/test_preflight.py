import dataclasses
import hashlib
import json
import re
import subprocess
import sys

import pytest
from tests.support.hub import scripted_server
from tests.support.jobs import small_job
from tests.support.models import tiny_model
from tests.support.sweeps import SLURM, SweepProject

from rollcall_runner.preflight import problems

pytestmark = pytest.mark.slow
FIRST, SECOND = "1" * 40, "2" * 40


def test_a_sound_job_passes_and_a_fault_is_told_once_without_torch(tmp_path):
    sound = small_job(tmp_path, tiny_model(tmp_path / "model"))
    doomed = small_job(tmp_path, "some/model", data={"path": "absent.csv"})
    specs = json.dumps([dataclasses.asdict(spec) for spec in (sound, doomed, doomed)])
    argv = [sys.executable, "-X", "importtime", "-m", "rollcall_runner.preflight"]
    reply = subprocess.run(argv, input=specs, capture_output=True, text=True, check=True)
    assert json.loads(reply.stdout) == [f"configs/test-master.yaml:9: data file {tmp_path}/absent.csv does not exist."]
    assert " tokenizers" in reply.stderr
    assert " torch." not in reply.stderr


def test_a_layout_is_judged_even_after_a_sound_one_of_the_same_model(tmp_path):
    model = tiny_model(tmp_path / "model")
    assert not list(problems(small_job(tmp_path, model, gpus=3)))
    (problem,) = problems(small_job(tmp_path, model, gpus=3, cp=3))
    assert "cp 3 does not divide its 4 attention heads" in problem


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpus": 2, "cp": 2, "max_tokens_per_gpu": 35}, "72 tokens do not fit max-tokens-per-gpu 35 × cp 2"),
        ({"precision": "fp8"}, "no precision `fp8`"),
        ({"routing_replay": True}, "only vLLM reports its routing"),
        ({"eval": {"data": {"path": "test.csv"}}}, "test.csv does not exist"),
        ({"max_tokens_per_gpu": 71}, r"64 \+ max-response-len 8 = 72 tokens do not fit max-tokens-per-gpu 71"),
        ({"chat_template": "absent.jinja"}, "absent.jinja: cannot be read"),
        ({"eval": {"reward": "my_reward:leters"}}, "Did you mean `letters`"),
        ({"eval": {"data": {"path": "prompts.jsonl"}}}, "8 of 8 held-out problems are trained on"),
        ({"reward": "my_reward:leters"}, "Did you mean `letters`"),
        ({"rollout": {"router": "cache_aware"}}, "does nothing for the embedded engine"),
        ({"rollout": {"router-program": "smg"}}, "do nothing without a router"),
        ({"rollout": {"extra-args": ["--worker_extension_cls=x"]}}, "with `--worker-extension-cls` the job could not"),
        ({"overlap": True, "importance_cap": 2}, "GPUs of their own"),
        ({"overlap": True, "cpu_ranks": 2, "rollout_gpus": 1}, "Set `importance-cap: 2`"),
        ({"environment": {"class": "absent:Game"}}, "there is no file .*absent.py"),
        ({"model": "./absent"}, "there is no folder"),
    ],
)
def test_a_doomed_job_is_refused(tmp_path, changes, message):
    (problem,) = problems(small_job(tmp_path, **{"model": "some/model"} | changes))
    assert re.match(f"configs/test-master.yaml:9: .*{message}", problem)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Gamer: pass", "game.py: there is no class `Game` in it. Did you mean `Gamer`"),
        ("class Game:\n def __init__(self, m, a): pass", r"game.py:1: `Game` needs `def step\(self, reply\)`"),
        ("class Game:\n def __init__(self): pass", r"game.py:2: write it as `def __init__\(self, messages, answer"),
        ("class Game(Base):\n async def step(self): pass", "game.py:2: write it as `def step"),
    ],
)
def test_an_environment_is_judged_without_running_it(tmp_path, source, message):
    (tmp_path / "game.py").write_text(source)
    (problem,) = problems(small_job(tmp_path, "some/model", environment={"class": "game:Game"}))
    assert re.search(message, problem)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is `gpt2`"),
        ({"model_type": "llama", "attention_bias": True}, "sets `attention_bias`"),
        ({"model_type": "qwen3", "quantization_config": {"bits": 4}}, "sets `quantization_config`"),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic"}}, "RoPE type is `dynamic`"),
        ({"model_type": "llama", "max_position_embeddings": 70}, "70 positions"),
        ({"model_type": "llama"}, "no model.safetensors or"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (problem,) = problems(small_job(tmp_path, tmp_path))
    assert message in problem


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tp": 8}, "tp 8 does not divide its 2 key-value heads. Try `tp: 2`."),
        ({"pp": 8}, "pp 8 does not divide its 28 layers. Try `pp: 4`."),
        ({"rollout_tp": 8}, "rollout-tp 8 does not divide its 12 attention heads. Try `rollout-tp: 4`."),
        ({"ep": 2}, "it has no experts"),
    ],
)
def test_a_layout_must_divide_the_model(tmp_path, layout, message):
    config = {"model_type": "qwen2", "num_attention_heads": 12, "num_key_value_heads": 2, "num_hidden_layers": 28}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (problem,) = problems(small_job(tmp_path, tmp_path, gpus=8, **layout))
    assert message in problem


def test_submit_judges_the_revisions_that_the_job_will_get_and_offline_asks_nothing(tmp_path):
    model, newest = tiny_model(tmp_path / "model"), [FIRST]
    rows = {FIRST: {"prompt": "1 + 1?", "answer": "2"}, SECOND: {"question": "renamed", "answer": "2"}}

    def respond(request):
        path = request.path.partition("?")[0]
        revision = (re.findall("[0-9a-f]{40}", path) or newest)[0]
        files = {"train.jsonl": json.dumps(rows[revision]).encode()}
        if "org/tiny" in path:
            files = {file.name: file.read_bytes() for file in model.iterdir()}
            files |= {"tokenizer_config.json": b"{"} if revision == SECOND else {}
        if path.endswith(f"/tree/{revision}"):
            return 200, {}, [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
        if path.startswith("/api/") and "/tree/" not in path:
            return 200, {}, {"id": "org/x", "sha": revision, "siblings": [{"rfilename": name} for name in files]}
        if (content := files.get(path.rpartition("/")[2])) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision}, b""
        return 200, {"X-Repo-Commit": revision, "ETag": hashlib.sha256(content).hexdigest()}, content

    project = SweepProject(tmp_path / "project", scripted=False)
    small = {"max_prompt_len": 64, "max_response_len": 8}
    project.configure(SLURM, model="org/tiny", data={"path": "org/set"}, **small)

    def submit(*options, status=0):
        return project.rollcall("submit", "--dry-run", *options, status=status)

    with scripted_server(respond) as hub:
        project.environment |= {"HF_ENDPOINT": f"http://{hub.host}", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        project.environment |= {"HF_HUB_OFFLINE": "0", "HF_DATASETS_OFFLINE": "0"}
        submit("--offline")
        assert hub.requests == []

        revisions = dict.fromkeys(("models/org/tiny", "datasets/org/set"), FIRST)
        project.write("runs/.resolved.json", {"version": 1, "revisions": revisions})
        newest[0] = SECOND
        assert "longer than max-prompt-len 4" in submit("--set", "max-prompt-len=4", status=1)
        assert not [each.path for each in hub.requests if SECOND in each.path or each.path.endswith("safetensors")]
        refused = submit("--update-revisions", status=1)
        assert "tokenizer_config.json" in refused and "there is no `prompt`" in refused

        hub.requests.clear()
        hub.respond = lambda _: (403, {"Content-Type": "text/html"}, b"A firewall's page")
        assert "longer than max-prompt-len 4" in submit("--set", "max-prompt-len=4", status=1)
        assert len(hub.requests) == 2

        # Only another revision's rows are at hand, so the job judges its own.
        project.write("runs/.resolved.json", {"version": 1, "revisions": revisions | {"datasets/org/set": "3" * 40}})
        submit("--offline", "--set", "max-prompt-len=4")
