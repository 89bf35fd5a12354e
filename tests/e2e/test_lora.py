"""LoRA jobs with the real commands and the real trainer."""

import json

import torch
from tests.e2e.test_lineage import SMALL, project, pytestmark  # noqa: F401
from tests.support.adapters import read_adapter, stored

from rollcall.spec import RunFolder


def test_a_job_is_branched_and_chained_and_its_steps_are_exported(project):  # noqa: F811
    def run(*settings):
        project.rollcall("run", *(word for each in settings for word in ("--set", each)), patience_s=900)
        (job,) = project.jobs()
        return job["id"], RunFolder(project.runs / job["id"])

    def exported(job, step):
        project.rollcall("export", job, "--step", str(step), "-o", str(target := project.root / f"{job}-{step}"))
        return target

    def assert_merges(export, frozen):
        (factors, scale), name = read_adapter(export / "adapter"), "model.layers.1.self_attn.k_proj"
        update = scale * factors[f"{name}.lora_B.weight"] @ factors[f"{name}.lora_A.weight"]
        assert update.abs().mean() > 0.002
        merged, weight = (stored(each)[f"{name}.weight"].float() for each in (export, frozen))
        torch.testing.assert_close(merged, weight + update, atol=1e-3, rtol=2**-6)  # it may be bf16
        config = json.loads((export / "adapter/adapter_config.json").read_text())
        assert (project.root / config["base_model_name_or_path"]).samefile(frozen)

    project.configure(steps=3, save_interval=1, lora={"rank": 4}, kl_coef=0.01, **SMALL)
    first, folder = run()
    project.rollcall("verify", str(folder.root))
    for step in (2, 3):
        assert_merges(exported(first, step), project.root / "model")

    _, branch = run(f"from={first}@2")
    torch.testing.assert_close(stored(branch.export / "adapter"), stored(folder.export / "adapter"), atol=0, rtol=0)

    second, chained = run(f"from={first}", "lora.rank=8")
    torch.testing.assert_close(stored(chained.start_model), stored(folder.export), atol=0, rtol=0)
    for export in (exported(second, 2), chained.export):
        assert_merges(export, chained.start_model)
