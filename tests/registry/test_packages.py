"""`images add`, with the real pip and a folder of wheels for an index."""

import hashlib
import os
import subprocess
import sys
import zipfile

import pytest

from rollcall.config.paths import kit_dir
from rollcall.spec.pins import pins_in, with_pin

LOCK = "images/overlay-requirements.txt"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    (folder := tmp_path / "wheels").mkdir()
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder), "PIP_CONFIG_FILE": os.devnull}.items():
        monkeypatch.setenv(name, value)

    def publish(name, version, *requires, tag="py3-none-any"):
        path, info = folder / f"{name}-{version}-{tag}.whl", f"{name}-{version}.dist-info"
        fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *fields, ""]))
            wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
            wheel.writestr(f"{info}/RECORD", "")
        return hashlib.sha256(path.read_bytes()).hexdigest()

    return publish


@pytest.mark.slow
def test_the_rules_advice_gives_a_lock_that_pip_installs(project, publish, tmp_path):
    publish("judge", "2.0", "torch", "datasets>=2", "part", "absent; extra == 'all'", "old; python_version < '3.12'")
    of_arm = publish("part", "1.0", "judge", tag="cp312-abi3-manylinux_2_28_aarch64")
    publish("part", "1.0", "judge")
    project.edit("runner: node", "runner: boxed")
    project.edit("steps: 24", "reward: rewards:score")
    project.write("rewards.py", "from judge import score")
    (finding,) = project.check("--select", "overlay")
    assert "Added judge 2.0, part 1.0 to" in project.run(*finding["fix"].split("`")[1].split()[1:]).out
    assert project.check("--select", "overlay") == []
    ours, _, added = project.read(LOCK).partition("judge==")
    assert ours == (kit_dir() / LOCK).read_text() and of_arm not in added
    project.write("added.txt", f"judge=={added}")
    install = ["install", "--no-deps", "--require-hashes", "--target", tmp_path / "overlay", "-r", "added.txt"]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=project.root, check=True)
    assert (tmp_path / "overlay/part.py").exists()

    project.edit("runner: boxed", "runner: arm")
    (project.root / LOCK).unlink()
    project.run("images", "add", "judge")
    assert of_arm in project.read(LOCK)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "message"),
    [("absent", "pip found no `absent`"), ("judge", "judge 1.0 asked for datasets<2"), ("./x", "names no package")],
)
def test_a_package_that_cannot_be_had_changes_nothing(project, publish, package, message):
    publish("judge", "1.0", "datasets<2")
    outcome = project.run("images", "add", package)
    assert outcome.status == 1 and message in outcome.err and not (project.root / LOCK).exists()


@pytest.mark.slow
def test_a_package_of_an_extra_gets_its_version(project, publish):
    for version in ("0.1.25", "9"):
        publish("reasoning_gym", version)
    assert "Added reasoning-gym 0.1.25 " in project.run("images", "add", "reasoning-gym").out


def test_what_the_image_has_is_not_hidden(project):
    assert project.run("images", "add", "Torch").out == "vLLM's image has torch.\n"
    assert not (project.root / LOCK).exists()


def test_a_new_pin_takes_the_old_ones_place():
    lock = with_pin("# a\r\nMy_Judge==1 \\\r\n    --hash=sha256:0\r\nother==3", "my-judge", "2", ["f"])
    assert lock == "# a\nother==3\nmy-judge==2 \\\n    --hash=sha256:f\n"
    assert pins_in(lock) == {"other": "3", "my-judge": "2"}
