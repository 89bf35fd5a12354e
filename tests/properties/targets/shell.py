"""The four rules that read shell scripts. Each word that they find stands in the file where they say it does."""

from __future__ import annotations

from pathlib import Path
from random import Random

from tests.properties.mutations import mutate_bytes, mutate_lines
from tests.properties.target import Target, write
from tests.properties.targets.configs import check_findings

from rollcall.checks.context import Context
from rollcall.checks.engine import run_rules
from rollcall.checks.shell import Script
from rollcall.config.project import Project
from rollcall.config.tree import WorkTree
from rollcall.spec.text import decode

BENCHMARK, LAUNCHER = "benchmarks/tiny_vllm_mtp.sh", "runners/launch_site.sh"
_RULES = ("enroot-import", "expert-parallel", "server-args", "mtp-chat-template")
_BENCHMARKS = (
    """#!/bin/bash
if [ "$EP_SIZE" -gt 1 ]; then
  EP="--enable-expert-parallel"
elif [[ ! $DP_ATTENTION == true && -n $X ]]; then
  EP=(--expert-parallel-size 2 --enable-expert-parallel)
else
  exit 1
fi
vllm serve "$MODEL" --port 8000 --tp $TP \\
    $EP $(test "$EP_SIZE" -ne 1 && echo --enable-expert-parallel) > server.log &
python benchmark_serving.py --model "$MODEL" "${ARGS[@]}"
""",
    """case "$EP_SIZE" in
  1|0) ARGS=() ;;
  *) ARGS+=(--enable-expert-parallel) ;;
esac
(( EP_SIZE > 1 )) || return
CLIENT="vllm bench serve --dataset-name random"
bash -c "vllm serve \\"$MODEL\\" --a --b --speculative-config '{\\"method\\": \\"eagle\\"}' --enable-expert-parallel"
bash <<EOF
python -m sglang.launch_server --a 1 --b 2 --expert-parallel-size 8
$CLIENT --use-chat-template
EOF
""",
)
_LAUNCHER = """source "$(dirname "$0")/launch_site.sh"
URI=docker://$IMAGE  # the registry's
fetch() { srun bash -c "enroot import -o $SQUASH_FILE $URI"; }
srun --container-image="$SQUASH_FILE" eval 'docker run x'
"""
_WORDS = [
    word.encode()
    for word in (*"\"'`(){}[];|&#\\$!é\n", "$(", "&&", "||", " if ", "; then ", "; fi", "<<A\n", " -c ", " 1 ", "\\\n")
]


class Shell(Target):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.seeds = [*((BENCHMARK, seed.encode()) for seed in _BENCHMARKS), (LAUNCHER, _LAUNCHER.encode())]

    def mutate(self, name: str, content: bytes, random: Random) -> bytes:
        if random.random() < 0.4:
            return mutate_lines(content, random, [seed for _, seed in self.seeds])
        return mutate_bytes(content, random, _WORDS)

    def check(self, name: str, content: bytes) -> None:
        for path in (BENCHMARK, LAUNCHER):
            write(self.folder / path, content if path == name else b"")
        context = Context(Project(self.folder, WorkTree(self.folder)))
        check_findings(context, run_rules(context, _RULES))
        script = Script(name, decode(content))
        for word in (word for command in script.commands if len(command.nodes) == 1 for word in command.words):
            place = script.place(word)
            assert context.lines(name)[place.line - 1].startswith(word.raw.partition("\n")[0], place.column - 1)
