"""Folders, globs and packed files give the rows that are meant, or a message with the cause."""

import bz2
import gzip
import json
import lzma
import tracemalloc

import pytest

from rollcall.spec import UserError
from rollcall_runner.tasks.data import json_rows, rows
from rollcall_runner.tasks.data.dataset import load_problems, read_problems
from rollcall_runner.tasks.data.sources import DataSource, training_sources

HUB = ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/test-00000-of-00001.jsonl"]
ROWS = [{"prompt": f'é "{n}"\n😀', "answer": f"{n}"} for n in range(20)]
TEXTS = {
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in ROWS),
    "json": json.dumps(ROWS, indent=1),
    "csv": "prompt,answer\r\n" + "".join(f'"é ""{n}""\n😀",{n}\r\n' for n in range(20)),
}


def prompts(folder, path, **changes):
    return [each.messages[0]["content"] for each in load_problems(DataSource.of({"path": path} | changes), folder)]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"prompt": name, "answer": "1"}))


@pytest.mark.parametrize(
    ("names", "source", "wanted"),
    [
        (["b.jsonl", "a.json", "README.md", ".cache/c.jsonl", "dataset_info.json"], {}, ["a.json", "b.jsonl"]),
        (HUB, {}, HUB[:2]),
        (HUB, {"split": "test"}, HUB[2:]),
        (HUB, {"path": "set/**/*-00001-*"}, HUB[1:2]),
        (["train/a.jsonl", "val/a.jsonl"], {"split": "validation"}, ["val/a.jsonl"]),
        (["main/train.jsonl", "socratic/train.jsonl"], {"subset": "main"}, ["main/train.jsonl"]),
        (["0/part.jsonl", "1/part.jsonl"], {"path": "set/*/part.jsonl"}, ["0/part.jsonl", "1/part.jsonl"]),
        (["[a].jsonl", "a.jsonl"], {"path": "set/[a].jsonl"}, ["[a].jsonl"]),
        (["README.md"], {}, "holds no data file"),
        (["a.jsonl"], {"path": "set/*.csv"}, "matches no data file"),
        (HUB[1:], {}, "1 of the 2 shards"),
        (HUB, {"split": "dev"}, "only of `test`, `train`"),
        (["all.jsonl", "test.jsonl"], {}, "all.jsonl says no split"),
        (["a.jsonl", "a.json"], {}, "two copies"),
        (["main/train.jsonl", "socratic/train.jsonl"], {}, "two subsets"),
        (["main/train.jsonl", "socratic/train.jsonl"], {"subset": "mian"}, "two subsets"),
    ],
)
def test_which_files_a_folder_or_a_glob_stands_for(tmp_path, names, source, wanted):
    fill(tmp_path / "set", names)
    if isinstance(wanted, list):
        assert prompts(tmp_path, **{"path": "set"} | source) == wanted
    else:
        with pytest.raises(UserError, match=wanted):
            prompts(tmp_path, **{"path": "set"} | source)


def zstd(data):
    import pyarrow

    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        pytest.param("zst", zstd, marks=pytest.mark.slow),
    ],
)
def test_a_packed_file_is_read_whole_or_refused(tmp_path, kind, suffix, pack):
    file, packed = tmp_path / f"a.{kind}.{suffix}", pack(TEXTS[kind].encode())
    file.write_bytes(packed)
    assert prompts(tmp_path, file.name) == [row["prompt"] for row in ROWS]
    file.write_bytes(packed[:-12])
    with pytest.raises(UserError, match=f"not a whole .{suffix} file"):
        prompts(tmp_path, file.name)


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_it_does_not_matter_where_a_chunk_ends(tmp_path, monkeypatch, kind, encoding):
    (tmp_path / f"a.{kind}").write_bytes(TEXTS[kind].encode(encoding))
    source = DataSource.of({"path": f"a.{kind}"})
    whole = load_problems(source, tmp_path)
    for size in (5, 7, 64):
        for module in (rows, json_rows):
            monkeypatch.setattr(module, "CHUNK_BYTES", size)
        assert load_problems(source, tmp_path) == whole


@pytest.mark.slow
@pytest.mark.parametrize("kind", TEXTS)
def test_memory_does_not_grow_with_the_file(tmp_path, kind):
    row = {"prompt": "x" * 20_000, "answer": "1"}
    texts = {"jsonl": f"{json.dumps(row)}\n" * 1000, "json": json.dumps([row] * 1000)}
    (tmp_path / f"a.{kind}").write_text(texts.get(kind, "prompt,answer\n" + f"{row['prompt']},1\n" * 1000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_problems(DataSource.of({"path": f"a.{kind}"}), tmp_path)) == 1000
        assert tracemalloc.get_traced_memory()[1] < 12e6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_what_save_to_disk_wrote_last(tmp_path):
    import datasets

    table = datasets.Dataset.from_list(ROWS)
    table.save_to_disk(tmp_path / "one", num_shards=3)
    table.select(range(4)).save_to_disk(tmp_path / "one", num_shards=2)
    datasets.load_from_disk(tmp_path / "one").map(lambda _: {"prompt": "cached"})
    assert prompts(tmp_path, "one") == table["prompt"][:4]
    splits = {"train": table.select([0]), "test": table.select([1]), "aime": table.select([2])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "three")
    assert [prompts(tmp_path, "three", split=name) for name in splits] == [[row["prompt"]] for row in ROWS[:3]]


def test_the_sources_of_a_mix_have_names_of_their_own():
    paths = [
        "data/math.jsonl.gz",
        "code/",
        "shards/*.parquet",
        "org/gsm8k",
        "a/train.csv",
        "b/train.csv",
        "train-5.csv",
    ]
    mix = [*({"path": path} for path in paths), {"path": "x.csv", "name": "code"}]
    names = [source.name for source in training_sources({"data": {"mix": mix}})]
    assert (names[0], *names[2:4], names[-1]) == ("math", "shards", "gsm8k", "code")
    assert len(set(names)) == len(mix)
