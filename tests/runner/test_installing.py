import json

import pytest

from rollcall_runner.runtime.installing import install_command

GIT = {"url": "https://example.org/r.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "wanted"),
    [
        (GIT, "'rollcall[train] @ git+https://example.org/r.git@abc'"),
        ({"url": "file:///w/r.whl", "archive_info": {}}, "'rollcall[train] @ file:///w/r.whl'"),
        ({"url": "file:///my%20clone", "dir_info": {"editable": True}}, "-e '/my clone[train]'"),
        (None, "'.[train]'"),
    ],
)
def test_an_extra_comes_from_where_rollcall_did(tmp_path, monkeypatch, origin, wanted):
    (info := tmp_path / "rollcall-1.dist-info").mkdir()
    if origin:
        (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert install_command("train") == f"pip install {wanted}"
