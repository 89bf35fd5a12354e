"""Builds a model of Qwen's dimensions with random weights, and a tokenizer that has a word for each of its ids."""

import json
from pathlib import Path

import torch
from benchmarks.training import workload
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_random_model(name: str, folder: Path) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    saved["model"]["vocab"] |= {f"Ġw{number}": number for number in range(len(tokenizer), workload.VOCABULARY)}
    (folder / "tokenizer.json").write_text(json.dumps(saved))

    config = AutoConfig.for_model(**workload.config_of(name), eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    workload.release_memory()
    return folder
