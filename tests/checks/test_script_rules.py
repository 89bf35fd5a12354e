import subprocess

import pytest

FLAG = "--enable-expert-parallel"
SERVE = 'vllm serve "$MODEL" $EP'


def lines(project, rule, script, path="benchmarks/deep/model.sh"):
    project.write(path, script.encode())
    return [finding["line"] for finding in project.check("--select", rule)]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"vllm serve m \\\n  {FLAG}", [2]),
        (f'EP=" {FLAG}"\n{SERVE}', [1]),
        (f'bash -c "vllm serve \\"$M\\" \\\n {FLAG}"', [2]),
        (f"python3 -m atom.entrypoints.openai_server {FLAG}", [1]),
        ("vllm serve m --expert-parallel-size=$EP_SIZE", [1]),
        (f'if [ "$EP_SIZE" -ge 1 ]; then EP={FLAG}; fi\n{SERVE}', [1]),
        (f'if [ "$TP" -gt 1 ]; then EP={FLAG}; fi\n{SERVE}', [1]),
        (f'if [ "$EP_SIZE" -gt 1 ]; then :; else EP={FLAG}; fi\n{SERVE}', [1]),
        (f'if [[ $EP_SIZE -gt 1 || -n "$X" ]]; then EP={FLAG}; fi\n{SERVE}', [1]),
        (f"case $EP_SIZE in 1|2) EP={FLAG};; esac\n{SERVE}", [1]),
        (f'if [ "${{EP_SIZE:-1}}" -gt 1 ]; then EP={FLAG}; fi\n{SERVE}', []),
        (f'if [ "$A" = b ]; then :; elif [[ $EP_SIZE -ge 2 && -n "$X" ]]; then EP={FLAG}; fi\n{SERVE}', []),
        (f'if [ "$EP_SIZE" -eq 1 ]; then EP=; else EP={FLAG}; fi\n{SERVE}', []),
        (f"(( EP_SIZE > 1 )) && EP+=({FLAG})\n{SERVE}", []),
        (f'test "$EP_SIZE" = 1 || EP={FLAG}\n{SERVE}', []),
        (f"case $EP_SIZE in 1) ;; *) EP={FLAG};; esac\n{SERVE}", []),
        (f'EP={FLAG}\nif [ "$EP_SIZE" -le 1 ]; then EP=""; fi\n{SERVE}', []),
        (f'if [ "$EP_SIZE" -le 1 ]; then\n echo no; exit 1\nfi\nvllm serve m {FLAG}', []),
        (f"vllm serve m $([ $EP_SIZE -gt 1 ] && echo {FLAG})", []),
        (f"# {FLAG}\necho {FLAG}\n{SERVE}", []),
        ("python3 -m sglang.launch_server --expert-parallel-size 4", []),
    ],
)
def test_expert_parallel(project, script, expected):
    assert lines(project, "expert-parallel", script) == expected


CROWDED = [
    "python3 -m sglang.launch_server --model-path m --port 1",
    "X=1 vllm serve m \\\n  --a 1 --b=2 \\\n  --c > log 2>&1 &",
    "CMD=(\n  vllm serve m\n  --a 'é' --b\n)",
    'CMD="vllm serve $M --a 1 --b"',
    "srun bash -c 'vllm serve m --a --b'",
]


@pytest.mark.parametrize("script", CROWDED)
def test_server_args_suggests_a_script_that_passes(project, script):
    (line,) = lines(project, "server-args", script)
    suggestion = (
        project.run("check", "--offline", "--format", "markdown").out.split("```suggestion\n")[1].split("\n```")[0]
    )
    mended = "\n".join([*script.split("\n")[: line - 1], suggestion, *script.split("\n")[line:]])
    assert lines(project, "server-args", mended) == []
    assert mended.replace("\\", "").split() == script.replace("\\", "").split()
    subprocess.run(["bash", "-n"], input=mended.encode(), check=True)


@pytest.mark.parametrize(
    "script",
    [
        'vllm serve m --port 1 \\\n  --config \'{"a": "--b --c"}\' \\\n  --d',
        "# vllm serve m --a --b\necho vllm serve m --a --b\npkill -9 -f 'vllm serve'",
        "srun --a --b vllm serve m --c",
        "cat <<EOF\nvllm serve m --a --b\nEOF",
    ],
)
def test_server_args_does_not_cry_wolf(project, script):
    assert lines(project, "server-args", script) == []


@pytest.mark.parametrize(
    ("name", "script", "expected"),
    [
        ("a_mtp", "run_benchmark_serving --model m  # --use-chat-template", [1]),
        ("a_mtp", "echo --use-chat-template\npython3 utils/benchmark_serving.py", [2]),
        ("a_mtp", "UNUSED=--use-chat-template\nvllm bench serve --dataset-name random", [2]),
        ("a_mtp", "run_benchmark_serving --use-chat-template\nrun_benchmark_serving", [2]),
        ("a", "python -m sglang.launch_server --speculative-algorithm EAGLE\nrun_benchmark_serving", [2]),
        (
            "a",
            'SPEC="{\\"method\\": \\"eagle3\\"}"\nvllm serve m --speculative-config "$SPEC"\nrun_benchmark_serving',
            [3],
        ),
        ("a", 'vllm serve m --speculative-config \'{"method":"eagle"}\'\nrun_benchmark_serving', [2]),
        ("a", "# --speculative-algorithm EAGLE\nrun_benchmark_serving", []),
        ("a_mtp", "run_benchmark_serving \\\n --dsv4", []),
        ("a_mtp", "vllm bench serve --endpoint /v1/chat/completions", []),
        ("a_mtp", 'A=(--x)\nA+=(--use-chat-template)\nrun_benchmark_serving "${A[@]}"', []),
        ("a_mtp", 'C="run_benchmark_serving --x"\nC+=" --use-chat-template"\n$C', []),
        ("a_mtp", 'run_benchmark_serving $( [[ -n $A ]] && echo "--use-chat-template" )', []),
    ],
)
def test_mtp_chat_template(project, name, script, expected):
    assert lines(project, "mtp-chat-template", script, f"benchmarks/{name}.sh") == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("enroot start image", [1]),
        ("# enroot import -o x docker://y\ndocker run image", [2]),
        ("echo 'enroot import -o x docker://y'\nsrun --container-image=$IMAGE true", [2]),
        ("enroot import docker://y\nenroot start y", [2]),
        ("python3 run.py", []),
        ("# No enroot import: the nodes only have Docker.\ndocker run image", []),
        ('srun bash -c "\n  enroot import -o \\"$F\\" docker://$IMAGE\n"\nsrun --container-image=$F true', []),
        ('srun bash <<EOF\nenroot import --output "$F" "$URI"\nEOF\nenroot start $F', []),
        ('source "$(dirname "$0")/common.sh"\nenroot start $F', []),
    ],
)
def test_enroot_import(project, script, expected):
    project.write("runners/common.sh", "fetch() { enroot import -o $F docker://$IMAGE; }")
    assert lines(project, "enroot-import", script, "runners/launch_site.sh") == expected


def test_a_script_with_windows_line_ends_or_bad_syntax_is_still_read(project):
    assert lines(project, "server-args", "vllm serve m \\\r\n --a --b\r\nif then (\r\n") == [2]
