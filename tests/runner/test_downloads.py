"""A training job fetches one copy of its model's weights. The real library loads, from a stand-in Hub."""

import hashlib
import json
import os
import subprocess
import sys

import pytest
from tests.support.hub import scripted_server

REVISION = "1" * 40
FETCH = f"""
import json, sys, types
from rollcall_runner.models.hub import download_trained

specs = [types.SimpleNamespace(model=name, model_revision="{REVISION}") for name in sys.argv[1:]]
folders = [download_trained(spec, ["*.json"]) for spec in specs]
print(json.dumps([sorted(file.stem for file in folder.rglob("*.safetensors")) for folder in folders]))
"""
INDEX = "model.safetensors.index.json"
SHARDS = {INDEX: {"weight_map": {"a": "part[1].safetensors", "b": "part2.safetensors"}}}
COMMON = {"config.json": {}} | {
    f"{name}.safetensors": name for name in ("consolidated", "original/model-1", "part[1]", "part2")
}
REPOS = {
    "org/sharded": (SHARDS, ["part2", "part[1]"]),
    "org/single": (SHARDS | {"model.safetensors": "newer than the index"}, ["model"]),
    "org/named": ({"config.json": {"transformers_weights": "part2.safetensors"}}, ["part2"]),
    "org/damaged": ({INDEX: []}, []),
}


def respond(request):
    path = request.path.partition("?")[0].replace("%5B", "[").replace("%5D", "]")
    repo = next(name for name in REPOS if name in path)
    files = {name: json.dumps(content).encode() for name, content in (COMMON | REPOS[repo][0]).items()}
    if "/tree/" in path:
        return 200, {}, [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
    if path.startswith("/api/"):
        return 200, {}, {"id": repo, "sha": REVISION, "siblings": [{"rfilename": name} for name in files]}
    content = files[path.partition(f"/{REVISION}/")[2]]
    return 200, {"X-Repo-Commit": REVISION, "ETag": hashlib.sha256(content).hexdigest()}, content


@pytest.mark.slow
def test_only_the_weights_that_transformers_would_load_are_fetched_and_they_suffice_offline(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with scripted_server(respond) as hub:
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://{hub.host}", "HF_HUB_DISABLE_TELEMETRY": "1"}
        for offline in "01":
            variables = environment | {"HF_HUB_OFFLINE": offline}
            done = subprocess.run([sys.executable, "-c", FETCH, *REPOS], env=variables, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            assert json.loads(done.stdout) == [wanted for _, wanted in REPOS.values()]
