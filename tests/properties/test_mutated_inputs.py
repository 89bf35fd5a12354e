"""Each parser's property holds for seeded mutations of its sample inputs. fuzz.py searches on with coverage."""

from random import Random

import pytest
from tests.properties.target import TARGETS

QUICK = {"images": 3000, "slurm": 300, "shell": 150}
SLOW = {"master": 100, "project-files": 80, "tables": 300, "queue-state": 40, "run-folders": 40}
CASES = [
    *QUICK.items(),
    *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW.items()),
    *(pytest.param(name, 5 * (QUICK | SLOW)[name], marks=[pytest.mark.slow, pytest.mark.long]) for name in TARGETS),
]


@pytest.mark.parametrize(("name", "inputs"), CASES)
def test_any_input_gives_a_right_result_or_a_clear_error(target, name, inputs):
    parser, random = target(name), Random(inputs)
    for _ in range(inputs):
        file, content = random.choice(parser.seeds)
        for _ in range(random.choice((1, 1, 2, 3))):
            content = parser.mutate(file, content, random)
        try:
            parser.check(file, content)
        except Exception as error:
            raise AssertionError(f"{file}: {content[:5000]!r}") from error
