"""Which results of 0.1 a corrected fault has touched."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy
import pyarrow.parquet
import pytest
import safetensors.numpy

from rollcall.spec import JobSpec, RunFolder
from rollcall.sweep.changes import works_of
from rollcall.sweep.faults import FAULTS, faults_of
from rollcall.sweep.identity import CORRECTIONS, Identity

RELEASED = Path(__file__).parents[1] / "formats/0.1"
STORED = JobSpec.read(RELEASED / "runs/38e072e1a543/spec.json")
LEFT_OUT = "{} of {} prompts pass max-prompt-len 32 and are left out.\n"
TWO_EVALUATED = "".join(json.dumps({"prompt_index": index}) + "\n" for index in (0, 0, 3))
GAME = {"reward": "math", "environment": {"class": "rewards:Game"}}

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
NO_SYSTEM = CHATML.replace("messages %", "messages if m.role != 'system' %")
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TOKENS = {
    "added_tokens": [{"id": n, "content": f"<|im_{end}|>", "special": True} for n, end in enumerate(("start", "end"))]
}
APPENDING = TOKENS | {"post_processor": {"single": [{"Sequence": {}}, {"SpecialToken": {}}]}}
TEMPLATE, TIED = "model/chat_template.jinja", {"model/config.json": '{"tie_word_embeddings": true}'}


def sample(*roles, prompt="1 + 1?", **fields):
    messages = [{"role": role, "content": prompt} for role in (*roles, "user")]
    row = {"messages": messages, "answer": "2", "completion": "2", "completion_ids": [7, 1]}
    return {"samples/step-000000.jsonl": json.dumps(row | fields) + "\n"}


def weights(head):
    tensors = {"model.embed_tokens.weight": numpy.ones((2, 2)), "lm_head.weight": numpy.full((2, 2), float(head))}
    return {"model/model.safetensors": safetensors.numpy.save(tensors)}


def index(file):
    return {"model/model.safetensors.index.json": json.dumps({"weight_map": {"model.norm.weight": file}})}


def data(name, content, **more):
    if isinstance(content, dict):
        pyarrow.parquet.write_table(pyarrow.table(content), sink := pyarrow.BufferOutputStream())
        content = sink.getvalue().to_pybytes()
    return {"data": {"path": name, **more}}, {f"inputs/{name}": content}


PARQUET, ITS_FILE = data("a.parquet", {"prompt": ["a"]})


@pytest.mark.parametrize(
    ("settings", "files", "word"),
    [
        ({}, {}, None),
        ({"reward": "exact"}, {}, "built-in"),
        (GAME, {"inputs/rewards.py": "class Game:\n    def step(self): ..."}, "built-in"),
        (GAME, {"inputs/rewards.py": "class Game:\n    def reward(self): ..."}, None),
        ({"algorithm": "gspo"}, {}, "GSPO"),
        ({"algorithm": "gspo", "clip-low": 3e-4, "clip-high": 4e-4}, {}, None),
        ({"weight-decay": 0.01}, {}, "decay"),
        ({"top-p": 0.9}, {}, "top-p"),
        ({"top-k": 5}, {}, "top-k"),
        ({"bad-words": ["um"]}, {}, "bad-words"),
        ({"on-failure": "skip"}, {"metrics.jsonl": '{"rollout/reward_failures": 0}\n'}, None),
        ({"on-failure": "skip"}, {"metrics.jsonl": '{"rollout/reward_failures": 10}\n'}, "failed samples"),
        ({"on-failure": "skip"}, {"metrics.jsonl": '{"eval/failures": 1}\n'}, "failed samples"),
        ({}, {"logs/job.log": LEFT_OUT.format(1, 100) + "99 prompts; model m"}, None),
        ({}, {"logs/job.log": LEFT_OUT.format(2, 4) + "99 prompts; model m"}, "long prompts"),
        ({}, {"logs/job.log": LEFT_OUT.format(2, 4) + "2 prompts; model m"}, "long prompts"),
        (*data("a.jsonl", '{"split": "train"}\n{"split": "train"}'), None),
        (*data("a.jsonl", '{"split": "train"}\n{"split": "test"}'), "`split`"),
        (*data("a.jsonl", "{}", split="validation"), "`split`"),
        (*data("a.csv", "prompt;Split\na;train\nb;test"), "`split`"),
        (*data("a.parquet", {"split": ["train", "test"]}), "`split`"),
        (*data("a.csv", 'prompt, answer\n"def f():\n    pass", 1'), None),
        (*data("a.csv", 'prompt,answer\n"    pass",1'), "table"),
        (*data("a.csv", "prompt,answer\na,1\nanswer,prompt\n2,b"), "table"),
        (*data("a.tsv", 'prompt\tanswer\n"a\t1\nb"\t2'), "table"),
        (PARQUET, ITS_FILE | sample(answer=1234.56), None),
        (PARQUET, ITS_FILE | sample(answer=1234.56005859375), "table"),
        ({}, sample(prompt="Use \boxed{}."), "LaTeX"),
        ({}, sample("system"), None),
        ({}, sample() | {TEMPLATE: NO_SYSTEM}, None),
        ({}, sample("system") | {TEMPLATE: NO_SYSTEM}, "system prompt"),
        ({}, sample(prompt="<|im_start|>user"), "twice"),
        ({}, {TEMPLATE: "{{ strftime_now('%Y') }}"}, "date"),
        ({}, {"model/tokenizer.json": json.dumps(APPENDING)}, None),
        ({}, {"model/tokenizer.json": json.dumps(APPENDING), TEMPLATE: ""}, "end-of-text"),
        ({}, sample(completion_ids=[7, 1, 7]), "special tokens"),
        ({"environment": {}}, sample(completion_ids=[7, 1, 0, 7]), None),
        ({}, sample(completion="2\nuser: And 3?") | {TEMPLATE: PLAIN}, "turn's end"),
        ({}, weights(1) | index("model.safetensors"), None),
        ({}, weights(1) | index("model-00001-of-00002.safetensors"), "stale index"),
        ({}, weights(2), None),
        ({}, weights(1) | TIED, None),
        ({}, weights(2) | TIED, "own head"),
        ({}, {"samples/step-000000.jsonl": "[]\n{", TEMPLATE: "{%", "model/model.safetensors": "cut"} | TIED, None),
    ],
)
def test_each_fault_touches_only_its_own_jobs(tmp_path, settings, files, word):
    usual = {"samples/eval-000003.jsonl": TWO_EVALUATED, "model/config.json": '{"model_type": "llama"}'}
    usual |= {TEMPLATE: CHATML, "model/tokenizer.json": json.dumps(TOKENS)}
    for name, text in (usual | files).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    known = STORED.provenance | {"contents": {"data": "a" * 64, "eval.data": "b" * 64}}
    spec = dataclasses.replace(
        STORED, model=str(tmp_path / "model"), settings=STORED.settings | settings, provenance=known
    )
    assert [word in text for text in faults_of(spec, RunFolder(tmp_path))] == ([True] if word else [])
    later = dataclasses.replace(spec, provenance=known | {"corrections": CORRECTIONS})
    assert faults_of(later, RunFolder(tmp_path)) == []


def test_the_export_speaks_for_a_model_that_is_gone(tmp_path):
    folder = RunFolder(shutil.copytree(RELEASED / "runs" / STORED.id, tmp_path / "run"))
    (folder.export / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}")
    assert "the prompts changed with the date" in faults_of(STORED, folder)


@pytest.mark.parametrize(("speed", "count"), [("0.0", 1), ("0.05", 0)])
def test_a_replay_without_tokens(tmp_path, speed, count):
    spec = JobSpec.read(RELEASED / "runs/e79df83b7014/spec.json")
    (tmp_path / "result.json").write_text(f'{{"summary": {{"output_tokens_per_s": {speed}}}}}')
    assert sum("no token" in text for text in faults_of(spec, RunFolder(tmp_path))) == count


def test_the_training_file_is_no_held_out_data_but_another_split_on_the_hub_is(tmp_path):
    assert faults_of(STORED, RunFolder(tmp_path)) == ["the evaluation scored the training file"]
    on_hub = STORED.provenance | {"contents": dict.fromkeys(("data", "eval.data"), "a" * 40)}
    assert faults_of(dataclasses.replace(STORED, provenance=on_hub), RunFolder(tmp_path)) == []


def test_an_unedited_gspo_config_still_asks_for_the_same_work(project):
    project.edit("steps: 24", "algorithm: gspo")
    (job,) = project.submission().jobs
    settings = job.spec.settings | {"clip-low": 0.2, "clip-high": 0.28}
    former = dataclasses.replace(job.spec, settings=settings, provenance=STORED.provenance)
    assert Identity.of(former).version == 0
    assert job.identity.work in works_of(former)


def test_a_new_job_notes_every_correction():
    assert len(FAULTS) == CORRECTIONS
