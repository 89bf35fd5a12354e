def letters(completion, answer):
    return sum(map(ord, completion)) % 100 / 100
