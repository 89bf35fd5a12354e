import json
import urllib.parse

import pytest

from rollcall.spec.masking import NAMED_VARIABLE, Masker

KEY = 'made/up+"key" é\\0123456789=='
SPELLINGS = [
    str,
    repr,
    json.dumps,
    lambda text: json.dumps(json.dumps(text)),
    lambda text: json.dumps(text, ensure_ascii=False).replace("/", "\\/"),
    urllib.parse.quote,
    urllib.parse.quote_plus,
    lambda text: urllib.parse.quote(text, safe="").lower(),
    lambda text: urllib.parse.quote(urllib.parse.quote(text, safe="")),
]


@pytest.mark.parametrize("spell", SPELLINGS)
def test_a_key_is_masked_in_every_spelling_and_the_rest_stays_in_place(spell):
    data = b"\xff before " + spell(KEY).encode() + b" after"
    masked = Masker({"JUDGE_API_KEY": KEY}).data(data)
    assert len(masked) == len(data)
    assert masked.translate(None, b"*'\"\\") == b"\xff before  after"


@pytest.mark.parametrize(
    ("name", "value", "is_named", "secret"),
    [
        ("HF_TOKEN", "made-up-0123\n", False, "made-up-0123"),
        ("PGPASSWORD", "correcthorse", False, "correcthorse"),
        ("AZURE_OPENAI_KEY", "0123456789abcdef", False, "0123456789abcdef"),
        ("AWS_SECRET_ACCESS_KEY", "/made+up/0123456789", False, "/made+up/0123456789"),
        ("API_KEYS", "first-made-up-0123,second-made-up-0123", False, "second-made-up-0123"),
        ("SIGNING_PRIVATE_KEY", "first+line+0123456789\nsecond+line+0123456789", False, "second+line+0123456789"),
        ("https_proxy", "http://me:made%40up123@proxy.invalid:3128", False, "made@up123"),
        ("ANYTHING", "hf_" + "a" * 34, False, "hf_" + "a" * 34),
        ("JUDGE_AUTH", "Bearer made-up-0123456789", True, "made-up-0123456789"),
        ("JUDGE", "opensesame", True, "opensesame"),
        ("JUDGE_URL", "https://judge.invalid/v1?key=opensesame&n=1", True, "opensesame"),
        ("WEBHOOK", "https://chat.invalid/hooks/madeup0123456789madeup", True, "madeup0123456789madeup"),
    ],
)
def test_credentials_are_masked(name, value, is_named, secret):
    expected = f"it was {'*' * len(secret)}."
    assert Masker({name: value}, [name] * is_named).text(f"it was {secret}.") == expected
    assert Masker({name: value, NAMED_VARIABLE: f"OTHER {name * is_named}"}).text(f"it was {secret}.") == expected


def test_harmless_values_stay_though_the_runner_names_them():
    variables = {
        "NCCL_DEBUG": "INFO",
        "NCCL_SOCKET_IFNAME": "enp1s0f0np0",
        "WANDB_PROJECT": "rollcall-sweeps",
        "JUDGE_MODEL": "Qwen/Qwen2.5-72B-Instruct",
        "JUDGE_URL": "https://judge.invalid/v1/completions",
        "SCRATCH": "/tmp/scratch/of-mine",
        "HF_TOKEN_PATH": "relative/token-file",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/made-up.json",
        "OPENAI_API_KEY": "EMPTY",
        "EOS_TOKEN": "<|endoftext|>",
    }
    assert not Masker(variables | {"UNNAMED": "opensesame", "TOKENIZERS_PARALLELISM": "whatever"}, variables)


def test_json_keeps_its_numbers():
    row = {"12345678": ["x12345678", 12345678, None, {"deep": "12345678"}]}
    assert Masker({"PIN_PASSWORD": "12345678"}).json(row) == {
        "*" * 8: ["x" + "*" * 8, 12345678, None, {"deep": "*" * 8}]
    }
