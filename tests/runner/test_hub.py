"""Without the Hub, a job gets the revision that it names or none. The real libraries load, from a stand-in Hub."""

import hashlib
import json
import os
import re
import subprocess
import sys

import pytest
from tests.support.hub import scripted_server

OLD, NEW, DOWNLOADED, ABSENT = (digit * 40 for digit in "1234")
FETCH = """
import json, sys, types
from rollcall.spec import UserError
from rollcall_runner.models.hub import HubData, NotAtHand, download_model, hub_rows

def fetch(kind, revision, split="train"):
    try:
        if kind == "data":
            return list(hub_rows(HubData("org/set", split, None, revision))["prompt"])
        spec = types.SimpleNamespace(model="org/tiny", model_revision=revision)
        return (download_model(spec, ["*.json"]) / "config.json").read_text()
    except UserError as error:
        return {"refused": str(error), "as wrong": not isinstance(error, NotAtHand)}

print(json.dumps([fetch(*wanted) for wanted in json.loads(sys.argv[1])]))
"""


def rows_of(revision):
    return json.dumps({"prompt": revision}).encode() + b"\n"


def respond(request):
    if "Authorization" in request.headers:  # as the Hub answers an expired token, even for what is public
        return 401, {}, b""
    path = request.path.partition("?")[0]
    revision = (re.findall("[0-9a-f]{40}", path) or [NEW])[0]
    listed = {"type": "file", "path": "train.jsonl", "size": len(rows_of(revision)), "oid": revision}
    if path.endswith("/train.jsonl") and "/resolve/" in path:
        headers = {"X-Repo-Commit": revision, "ETag": f'"{hashlib.sha1(rows_of(revision)).hexdigest()}"'}
        return 200, headers, rows_of(revision)
    if path.endswith(f"/tree/{revision}"):
        return 200, {}, [listed]
    if path.endswith((f"/revision/{revision}", "org/set")):
        return 200, {}, {"id": "org/set", "sha": revision, "siblings": [{"rfilename": "train.jsonl"}]}
    return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision}, b""


@pytest.mark.slow
def test_offline_each_revision_is_its_own(tmp_path):
    def fetch(*wanted, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0", **variables}
        done = subprocess.run([sys.executable, "-c", FETCH, json.dumps(wanted)], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    with scripted_server(respond) as hub:
        online = {"HF_ENDPOINT": f"http://{hub.host}", "HF_TOKEN": "expired"}
        old, new, misspelt = fetch(("data", OLD), ("data", NEW), ("data", NEW, "trian"), **online)
    assert (old, new, misspelt["as wrong"]) == ([OLD], [NEW], True)

    # As `hf download` of an older huggingface_hub leaves them, and with a ref that names another commit.
    for path, content in {
        f"datasets--org--set/snapshots/{DOWNLOADED}/train.jsonl": rows_of(DOWNLOADED),
        f"models--org--tiny/snapshots/{OLD}/config.json": b"old",
        f"models--org--tiny/snapshots/{NEW}/config.json": b"new",
        "models--org--tiny/refs/main": OLD.encode(),
    }.items():
        (tmp_path / "hub" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "hub" / path).write_bytes(content)
    wanted = [("data", OLD), ("data", NEW), ("data", DOWNLOADED), ("model", NEW), ("data", ABSENT), ("model", ABSENT)]
    *found, no_data, no_model = fetch(*wanted, HF_HUB_OFFLINE="1", **online)
    assert found == [[OLD], [NEW], [DOWNLOADED], "new"]
    assert ABSENT[:12] in no_data["refused"] and ABSENT[:12] in no_model["refused"] and not no_data["as wrong"]
