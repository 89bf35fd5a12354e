"""Image files and private registries, where the policy allows them."""

import base64
import json
import platform

import pytest
from tests.support.hub import scripted_server
from tests.support.sweeps import SLURM

from rollcall.cluster.images.container import container_of
from rollcall.cluster.state.batch_folder import BatchFolder

pytestmark = pytest.mark.slow
ENROOT = SLURM | {"launcher": "enroot", "arch": platform.machine()}
RELAXED = {"severities": {"image-public": "warning"}}
INDEX = {"manifests": [{"platform": {"architecture": name}} for name in ("amd64", "arm64")]}


def containers(site):
    folders = [BatchFolder(path) for path in site.project.runs.glob(".state/batches/*")]
    return [container_of(each.store, each.read(), image) for each in folders for image in each.read().images]


def test_an_image_file_is_started_in_place_and_is_a_part_of_the_id(site):
    site.configure(ENROOT, image="images/mine.sqsh")
    assert "is a local file" in site.rollcall("submit", status=1)
    site.project.write("configs/policy.yaml", RELAXED)
    assert "does not exist" in site.rollcall("submit", status=1)
    site.project.write("images/mine.sqsh", "first")
    site.rollcall("submit")
    assert [each.squash_file for each in containers(site)] == [site.project.root / "images/mine.sqsh"]
    site.rollcall("cancel")
    site.project.write("images/mine.sqsh", "second")
    assert "mine.sqsh has changed" in site.rollcall("retry", status=1)
    site.rollcall("submit")
    assert len({each.overlay for each in containers(site)}) == 2
    site.configure(ENROOT | {"launcher": "apptainer"}, image="images/mine.sqsh")
    assert "starts .sif files" in site.rollcall("submit", status=1)


@pytest.mark.parametrize("scheme", ["Basic", "Bearer"])
def test_a_private_image_is_pinned_with_the_users_login(site, monkeypatch, tmp_path, scheme):
    login = f"Basic {base64.b64encode(b'$oauthtoken:my-password').decode()}"

    def respond(request):
        given = request.headers.get("Authorization")
        if request.path.startswith("/token"):
            return (200, {}, {"token": "granted"}) if given == login else (401, {}, {})
        if given == {"Basic": login, "Bearer": "Bearer granted"}[scheme]:
            return 200, {}, INDEX
        return 401, {"WWW-Authenticate": f'{scheme} realm="http://{server.host}/token"'}, {}

    for name, value in {"HOME": str(tmp_path), "ENROOT_CONFIG_PATH": str(tmp_path), "KEY": "my-password"}.items():
        monkeypatch.setenv(name, value)
    with scripted_server(respond) as server:
        site.configure(ENROOT, image=f"{server.host}/team/image:1")
        site.project.write("configs/policy.yaml", RELAXED | {"registries": [server.host]})
        assert "put your login in" in site.rollcall("submit", status=1)
        if scheme == "Bearer":
            site.project.write(tmp_path / ".credentials", "machine 127.0.0.1 login $oauthtoken password $KEY")
        else:
            site.project.write(tmp_path / ".docker/config.json", {"auths": {server.host: {"auth": login[6:]}}})
        site.rollcall("submit")
        site.project.write("configs/policy.yaml", {"registries": [server.host]})
        assert "is private" in site.rollcall("submit", status=1)
    assert ":sha256:" in containers(site)[0].reference
    site.configure(ENROOT, image=f"{server.host}/team/image:1", steps=4)
    site.rollcall("submit", "--offline")  # the digest is known by now
    assert json.loads(site.rollcall("status", "--json"))[0]["state"] == "pending"
