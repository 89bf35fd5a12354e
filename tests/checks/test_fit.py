import json
import re
import shutil
from types import SimpleNamespace

import pytest
import yaml
from tests.support.project import MASTER, QWEN3_30B, REVISION

from rollcall.cluster.host import slurm
from rollcall.cluster.host.site import Site
from rollcall.cluster.submit.disk_room import disk_refusals
from rollcall.cluster.submit.resources import sbatch_options
from rollcall.config.paths import kit_dir
from rollcall.fit.memory import GIB, Memory
from rollcall.fit.model_shape import ModelShape
from rollcall.spec import UserError

CONFIG = f"../hf/hub/models--org--tiny/snapshots/{REVISION}/config.json"
QWEN3_1_7B = {
    **{"model_type": "qwen3", "vocab_size": 151_936, "num_hidden_layers": 28, "hidden_size": 2048, "head_dim": 128},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 6144, "tie_word_embeddings": True},
}
YARN_1_7B = QWEN3_1_7B | {"rope_scaling": {"rope_type": "yarn", "factor": 16.0}}
FEW_HEADS = {"num_key_value_heads": 1}  # which `tp` cannot split
SMOLLM2_360M = {
    **{"model_type": "llama", "vocab_size": 49_152, "num_hidden_layers": 32, "hidden_size": 960},
    **{"num_attention_heads": 15, "num_key_value_heads": 5, "intermediate_size": 2560, "tie_word_embeddings": True},
}
PREGATE = "gpus: 2, tp: 2, ep: 2, rollout-tp: 2, max-tokens-per-gpu: 4096, rollout: { gpu-memory-utilization: 0.5 }"
FRUGAL = f"{PREGATE}, optimizer: cpu-adam, grad-dtype: bf16"


def with_row(project, row, host=2000):
    runner = {"executor": "slurm", "launcher": "none", "gpus-per-node": 8, "gpu-memory-gib": 80}
    project.write("configs/runners.yaml", json.dumps({"runners": {"node": runner | {"host-memory-gib": host}}}))
    project.edit("gpus: 2, tp: 2", row)


def follow(project, fix):
    master = yaml.safe_load(project.read(MASTER))
    (entry,) = master.values()
    for name, value in re.findall(r"`([\w.-]+): ([^`]+)`", fix):
        place = entry if name == "multinode" else entry["scenarios"]["rl"][0]["search-space"][0]
        *outer, key = name.split(".")
        (place.setdefault(outer[0], {}) if outer else place)[key] = yaml.safe_load(value)
    project.write(MASTER, yaml.safe_dump(master))


@pytest.mark.parametrize(("config", "billions"), [(QWEN3_30B, 30.53), (QWEN3_1_7B, 1.72)])
def test_parameters_are_counted_as_published(config, billions):
    assert round(ModelShape.of(config).parameters / 1e9, 2) == billions


def test_the_overhead_covers_what_a_trainer_held_beyond_its_tensors(project):
    """SmolLM2-360M on an H200: 21.36 GiB of tensors at the peak, in a process of 23.74."""
    project.write(CONFIG, json.dumps(SMOLLM2_360M))
    with_row(project, "gpus: 1, max-tokens-per-gpu: 16384, rollout: { gpu-memory-utilization: 0.2 }")
    (job,) = project.submission(offline=True).jobs
    memory = Memory(ModelShape.of(SMOLLM2_360M), job.spec.rl, "bf16", 140 * GIB)
    assert sum(memory.trainer().values()) / GIB == pytest.approx(21.36, rel=0.05)
    assert memory.phases()["training"]["overhead"] / GIB > 23.74 - 21.36


def test_fp32_gradients_do_not_fit_the_pregate_and_the_sum_says_why(project):
    with_row(project, f"{PREGATE}, optimizer: cpu-adam")
    (finding,) = project.check()
    assert (finding["rule"], finding["severity"], finding["line"]) == ("fit", "blocking", 15)
    assert "training needs weights 28.4 + gradients 56.9 + " in finding["message"]
    assert finding["fix"] == "It fits with `grad-dtype: bf16`."
    assert project.submission(offline=True).jobs == []
    assert "cannot fit" in project.run("plan").out


@pytest.mark.parametrize(
    ("config", "row", "host", "named"),
    [
        (QWEN3_30B, "gpus: 1", 2000, "`gpus: 2`"),
        (QWEN3_30B, FRUGAL, 300, "`multinode: true`"),
        (QWEN3_30B, FRUGAL.replace("0.5", "0.3"), 2000, "`rollout.gpu-memory-utilization: "),
        (QWEN3_30B, FRUGAL.replace("0.5", "0.5, offload: never"), 2000, "`rollout.offload: auto`"),
        (QWEN3_1_7B, "gpus: 1, max-tokens-per-gpu: 65536", 2000, "`max-tokens-per-gpu: 16384`"),
        (QWEN3_1_7B, "gpus: 1, max-tokens-per-gpu: 40000, max-response-len: 38000", 2000, "`recompute: true`"),
        (YARN_1_7B | FEW_HEADS, "gpus: 1, max-tokens-per-gpu: 600000, max-response-len: 590000", 2000, "`cp: "),
    ],
)
def test_the_advised_settings_fit(project, config, row, host, named):
    project.write(CONFIG, json.dumps(config))
    with_row(project, row, host)
    (finding,) = project.check()
    assert named in finding["fix"]
    follow(project, finding["fix"])
    assert project.check() == []


def test_a_model_that_never_fits_is_told_so(project):
    project.write(CONFIG, json.dumps(QWEN3_30B | {"num_hidden_layers": 9600}))
    with_row(project, FRUGAL)
    assert project.check()[0]["fix"].startswith("No setting saves enough")


def test_plan_shows_each_phase_and_slurm_is_asked_for_the_hosts_memory(project):
    with_row(project, FRUGAL, host=1000)
    (planned,) = project.plan()
    phases = {"start-up", "training", "weight sync", "generation", "save", "resume", "export"}
    assert set(planned["memory"]["gpu_gib"]) == phases
    assert planned["memory"]["fits"]
    assert f"{max(planned['memory']['gpu_gib'].values())} " in project.run("plan").out
    (job,) = project.submission(offline=True).jobs
    asked = sbatch_options(job.runner, job.spec, 60, Site(ask=False), job.fit.host_bytes)["mem"]
    assert int(asked[:-1]) / 1024 == pytest.approx(planned["memory"]["host_gib"], abs=0.1)
    assert planned["memory"]["host_gib"] > 1000 / 4  # its two GPUs' share of the node


def test_plan_shows_what_the_disk_will_keep(project):
    with_row(project, f"{FRUGAL}, save-interval: 8, seed: [0, 1]")
    gib = 30_532_122_624 / 2**30  # at a byte a parameter
    assert project.plan()[0]["disk"] == pytest.approx({"kept_gib": 30 * gib, "peak_gib": 42 * gib}, abs=0.1)
    assert f"2 jobs will keep {60 * gib:,.0f} GiB of disk" in project.run("plan").out


def test_jobs_whose_checkpoints_would_fill_the_disk_are_refused(project, monkeypatch, tmp_path):
    with_row(project, f"{FRUGAL}, save-interval: 8, seed: [0, 1]")
    jobs = project.submission(offline=True).jobs
    assert sum(job.fit.disk.kept for job in jobs) / 1e12 == pytest.approx(1.83, abs=0.01)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * 10**12))
    (refusal,) = disk_refusals(tmp_path / "runs", jobs)
    assert "of 2 jobs need 2,047 GiB" in refusal and not list(disk_refusals(tmp_path / "runs", jobs[:1]))
    (saved := tmp_path / "runs" / jobs[0].id / "checkpoints/step-000008").mkdir(parents=True)
    with (saved / "__0_0.distcp").open("wb") as sparse:
        sparse.truncate(427 * 10**9)
    assert not list(disk_refusals(tmp_path / "runs", jobs))
    project.edit("save-interval: 8", "save-interval: 0")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=130 * 10**9))
    assert not list(disk_refusals(tmp_path / "runs", project.submission(offline=True).jobs))


def test_a_job_that_no_node_has_the_memory_for_is_refused(project, monkeypatch):
    with_row(project, FRUGAL)
    (job,) = project.submission(offline=True).jobs
    monkeypatch.setattr(slurm, "node_kinds", lambda: [slurm.NodeKind("gpu", True, 64, 400 * 1024, (("gpu", 8),), None)])
    with pytest.raises(UserError, match=r"GiB of host memory, but a node of runner \w+ has 380"):
        sbatch_options(job.runner, job.spec, 60, Site(ask=True), job.fit.host_bytes)


def test_the_shipped_reference_workload_fits(project):
    project.write(
        MASTER, (kit_dir() / "configs/nvidia-master.yaml").read_text().replace("Qwen/Qwen3-30B-A3B", "org/tiny")
    )
    project.write("configs/runners.yaml", (kit_dir() / "configs/runners.yaml").read_text())
    jobs = project.plan("qwen3moe-*")
    assert [(job["gpus"], job["memory"]["fits"]) for job in jobs] == [(2, True), (2, True), (8, True), (8, True)]
    assert {finding["severity"] for finding in project.check("--select", "fit,topology")} == {"warning"}


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("precision: bf16", "precision: fp8", 6, "no precision `fp8`"),
        ("gpus: 2, tp: 2", "gpus: 6, tp: 2, cp: 3", 15, "cp 3 does not divide its 16 attention heads on each"),
        ("gpus: 2, tp: 2", "gpus: 5, pp: 5", 15, "pp 5 does not divide its 48 layers"),
        ("gpus: 2, tp: 2", "gpus: 3, tp: 1, ep: 3, prompts-per-step: 3", 15, "ep 3 does not divide its 128 experts"),
        ("steps: 24", "max-response-len: 8000", 15, "9024 tokens do not fit max-tokens-per-gpu 8192"),
    ],
)
def test_check_refuses_what_the_trainer_cannot_run(project, old, new, line, message):
    project.edit(old, new)
    (finding,) = project.check("--select", "fit")
    assert (finding["severity"], finding["line"]) == ("blocking", line)
    assert message in finding["message"]


@pytest.mark.parametrize(
    ("text", "severity", "message"),
    [
        ('{"model_type": "gpt2"}', "blocking", "model_type is `gpt2`"),
        (json.dumps(QWEN3_30B | {"num_hidden_layers": "48"}), "blocking", "no valid `num_hidden_layers`"),
        (json.dumps(QWEN3_30B | {"rope_scaling": "yarn"}), "blocking", "no valid `rope_scaling`"),
        ("[1, 2", "warning", "is not at hand"),
    ],
)
def test_a_config_that_cannot_be_used_is_named_at_the_model(project, text, severity, message):
    project.write(CONFIG, text)
    (finding,) = project.check()
    assert (finding["rule"], finding["severity"], finding["line"]) == ("fit", severity, 3)
    assert message in finding["message"]


def test_submit_fetches_the_config_once_and_check_then_has_it(project, hub):
    (project.root / CONFIG).unlink()
    hub.repos["models/org/tiny"] = REVISION
    with_row(project, FRUGAL)
    assert project.found(online=True) == [("fit", "warning", 3)]
    assert not hub.requests
    for _ in range(2):
        submission = project.submission()
        assert submission.findings == []
        submission.record()
    assert sum(request.path.endswith("/config.json") for request in hub.requests) == 1
    assert project.check() == []


@pytest.mark.parametrize(("encoding", "words"), [("utf-8-sig", "byte-order mark"), ("utf-16", "is UTF-16")])
def test_a_config_that_transformers_cannot_decode_is_refused(project, encoding, words):
    project.edit("org/tiny", "./tiny")
    project.write("tiny/config.json", json.dumps(QWEN3_30B).encode(encoding))
    (finding,) = project.check()
    assert (finding["rule"], finding["severity"], finding["line"]) == ("fit", "blocking", 3)
    assert words in finding["message"]
    project.write("tiny/config.json", json.dumps(QWEN3_30B))
    assert project.check() == []
