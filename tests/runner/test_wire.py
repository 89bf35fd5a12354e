import dataclasses
import datetime
import decimal
import json
import os
import pickle
import uuid
from pathlib import Path

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import torch

from rollcall_runner.runtime.wire import decode, encode
from rollcall_runner.tasks.data.dataset import Problem

pytestmark = pytest.mark.slow


def passed(value):
    data = encode(value)
    json.loads(data)
    return decode(data)


def test_values_arrive_as_they_were():
    values = [
        *(None, True, 2**80, float("nan"), -0.0, float("-inf"), "\ud800 é", b"\xff", Path("/a b"), uuid.UUID(int=5)),
        *([True] * 20, list(range(20)), [2**40] * 20, [0.1] * 20, [1, 2.0] * 10, [], (1, (2,)), {3}, range(4)),
        *({"$": "tuple", "v": []}, {1: 2, (3,): {"a": [b""]}}, slice(1, None), numpy.float16(1.5), numpy.eye(2)),
        *(torch.bfloat16, torch.Size([2]), torch.tensor(1.5), torch.zeros(0, 2), torch.eye(3).T[1:].bfloat16()),
    ]
    assert repr(passed(values)) == repr(values)


def test_any_parquet_value_can_be_an_answer(tmp_path):
    moment = datetime.datetime(2020, 1, 2, 3, 4, 5, 6)
    columns = {
        "decimal": [decimal.Decimal("1.10")],
        "date": [moment.date()],
        "time": [moment.time()],
        "zoned": pyarrow.array([moment], pyarrow.timestamp("us", "Europe/Paris")),
        "nanoseconds": pyarrow.array([1], pyarrow.timestamp("ns", "UTC")),
        "short": pyarrow.array([1], pyarrow.duration("ns")),
        "duration": [datetime.timedelta(-1, 2, 3)],
        "map": pyarrow.array([[(1, b"x")]], pyarrow.map_(pyarrow.int8(), pyarrow.binary())),
        "half": pyarrow.array(numpy.array([1.5], "float16")),
        "uuid": pyarrow.array([bytes(16)], pyarrow.uuid()),
        "struct": [{"$": [2**63 - 1] * 20}],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    (row,) = pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist()
    answer = passed(Problem("here", [], row)).answer
    assert answer == row
    assert [(type(each), str(each)) for each in answer.values()] == [(type(each), str(each)) for each in row.values()]


def test_what_many_samples_share_travels_once():
    problem = Problem("here", [], "x" * 1000)
    outer = dataclasses.replace(problem, answer=problem)
    first, second, third = passed([outer, problem, outer])
    assert first is third and first.answer is second and first == outer
    assert len(encode([problem] * 100)) < 4000


@pytest.mark.parametrize(
    "message",
    [
        {"$": "dataclass", "v": ["pstats:FunctionProfile", [0] * 7]},
        {"$": "dataclass", "v": ["rollcall_runner.runtime.team:Team", []]},
        {"$": "named tuple", "v": ["rollcall_runner.runtime.team:Path", []]},
        {"$": "dtype", "v": "torch.load"},
    ],
)
def test_no_other_class_is_made_or_called(message):
    with pytest.raises(ValueError, match="is no c"):
        decode(json.dumps(message).encode())


def test_torchs_collectives_neither_send_nor_read_a_pickle():
    from tests.support.trainers import team
    from torch.distributed import distributed_c10d

    team()
    data, _ = distributed_c10d._object_to_tensor({"a": 1}, "cpu", None)
    assert bytes(data.tolist()) == b'{"a":1}'
    pickled = torch.tensor(list(pickle.dumps(os.getpid)), dtype=torch.uint8)
    with pytest.raises(ValueError, match="decode"):
        distributed_c10d._tensor_to_object(pickled, len(pickled), None)
    with pytest.raises(TypeError, match="cannot be passed between ranks"):
        distributed_c10d._object_to_tensor(os.getpid, "cpu", None)
