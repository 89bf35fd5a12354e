"""An image whose architecture no look-up could tell is judged when it is imported."""

import subprocess
from pathlib import Path

from rollcall.cluster.images.container import Container
from rollcall.cluster.images.preparation import LogWorker, prepare
from rollcall.config.runner import Runner


def test_an_image_that_cannot_execute_here_fails_its_import_by_name(tmp_path):
    program = tmp_path / "python3"
    header = bytearray(Path("/bin/true").read_bytes())
    header[18:20] = b"\x02\x00"  # ELF's `e_machine` for SPARC, which the kernel really refuses
    program.write_bytes(header)
    program.chmod(0o755)
    launcher, lock = tmp_path / "launch.sh", tmp_path / "overlay.txt"
    launcher.write_text(f'if [ "$1" = import ]; then touch "$SQUASH_FILE"; else {program}; fi\n')
    lock.touch()
    runner = Runner("boxed", {"executor": "local", "launcher": "enroot"})
    container = Container(f"registry.test#a:sha256:{'1' * 64}", runner, launcher, lock, tmp_path / "cache")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        failure = prepare(container, LogWorker(tmp_path / "log"))
        assert bystander.poll() is None, "an import ends only what it has started"
    assert (failure.kind, "CPU architecture" in failure.message, container.is_ready) == ("import", True, False)
