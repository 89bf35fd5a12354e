from pathlib import Path


def letters(completion, answer):
    modulus = int(Path(__file__).with_name(f"modulus-{len(answer)}.txt").read_text())
    return sum(map(ord, completion)) % modulus / modulus
