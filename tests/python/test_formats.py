"""Files as `datasets`, pandas and Excel write them, and the splits among them."""

import datetime
import json
import shlex
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather

import tiercel
from tiercel import UserError, dataset
from tiercel.dataset.columns import Columns
from tiercel.dataset.convert import READERS
from tiercel.dataset.rows import Reading
from tiercel.dataset.sources import format_of
from tiercel.memory.budget import Budget
from tiercel.options import Options
from tiny import make_tokenizer, read_documents, write_model, write_records

PAIRS = [{"prompt": f"Count é {n},\nplease", "completion": f" {n + 1}."} for n in range(12)]
TRAINING = {"from_scratch": True, "steps": 2, "batch_size": 2, "seq_len": 32, "threads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), make_tokenizer("gpt2"))


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(name):
    reading = Reading(Columns({}), Budget(None), Path(), False, False, lambda _: None)
    [source] = dataset.find_sources(name)
    return [row for file in source.files for _, row in READERS[format_of(file)](file, reading)]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "list"])
def test_every_layout_of_pandas_json_gives_the_rows(model, orient):
    frame = pd.DataFrame(PAIRS, index=range(20, 8, -1))
    expected = read_documents(model, write_records(Path("a.jsonl"), PAIRS))
    for indent in (None, 2):
        if orient == "list":
            Path("a.json").write_text(json.dumps(frame.to_dict(orient), indent=indent))
        else:
            frame.to_json("a.json", orient=orient, indent=indent)
        assert read_documents(model, "a.json") == expected


def test_one_record_in_a_json_file_is_no_table():
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    for record in (
        {"input_ids": [4]},
        {"messages": turns},
        {"prompt": turns[0], "response": turns[1]},
    ):
        Path("a.json").write_text(json.dumps(record))
        assert rows_of("a.json") == [record]


@pytest.mark.parametrize("first", ["data", "test"])
def test_keys_around_the_records_are_listed(model, first):
    document = {first: None, "test": PAIRS[:1], "data": PAIRS, "version": 12}
    Path("a.json").write_text(f"```json\n// exported\n{json.dumps(document, indent=1)}\n```\n")
    facts = tiercel.data(model, "a.json")
    assert (facts["records"], facts["unread_columns"]) == (len(PAIRS), ["test", "version"])


@pytest.mark.parametrize("form", ["parquet", "saved"])
def test_json_features_are_objects_as_datasets_reads_them(form):
    call = {"name": "tide", "arguments": {"port": None, "days": [1, 2]}}
    records = [
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "When?"}]},
                {"role": "assistant", "content": '"Soon"', "tool_calls": [call]},
            ],
            "tools": [{"name": "tide"}, {"name": "moon", "description": "Its phase"}],
        }
    ]
    message = {"role": datasets.Value("string"), "content": datasets.Json()}
    for kind, row in [
        (datasets.Json(), records[0]),
        (message, records[0] | {"messages": records[0]["messages"][:1]}),
    ]:
        features = {"messages": datasets.List(kind), "tools": datasets.List(datasets.Json())}
        written = datasets.Dataset.from_list([row], datasets.Features(features))
        name = f"{len(row['messages'])}.{form}"
        written.to_parquet(name) if form == "parquet" else written.save_to_disk(name)
        assert rows_of(name) == [written[0]] == [row]


def test_a_saved_dataset_gives_each_record_once(model, capsys):
    datasets.Dataset.from_list(PAIRS).save_to_disk("saved", num_shards=3)
    datasets.load_from_disk("saved").map(lambda row: {"prompt": "changed"})
    assert list(Path("saved").glob("cache-*.arrow"))
    assert rows_of("saved") == PAIRS
    feather.write_feather(pa.Table.from_pylist(PAIRS), "a.arrow", chunksize=5)
    assert rows_of("a.arrow") == PAIRS
    capsys.readouterr()
    tiercel.data(model, "saved")
    assert "warning" not in capsys.readouterr().err
    Path("a.arrow").write_bytes(Path("a.arrow").read_bytes()[:700])
    with pytest.raises(UserError, match=r"a\.arrow cannot be read as Arrow"):
        tiercel.data(model, "a.arrow")


def test_images_in_parquet_are_refused_unless_dropped(model):
    picture = {"bytes": b"\x89PNG\xff", "path": None}
    datasets.Dataset.from_list([PAIRS[0] | {"image": picture, "id": 7}]).to_parquet("a.parquet")
    with pytest.raises(UserError, match=r"row 1: the record has 'image'.*--drop media"):
        tiercel.data(model, "a.parquet")
    assert tiercel.data(model, "a.parquet", drop="media")["unread_columns"] == ["image", "id"]


def test_a_workbook_gives_the_tables_of_its_sheets(model):
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"About": ["Counting"]}).to_excel(book, sheet_name="Notes")
        pd.DataFrame(PAIRS[:5]).to_excel(
            book, sheet_name="One", startrow=2, startcol=1, index=False
        )
        pd.DataFrame(PAIRS[5:]).to_excel(book, sheet_name="Two", index=False)
        pd.DataFrame(PAIRS[:2]).to_excel(book, sheet_name="Test", index=False)
    expected = read_documents(model, write_records(Path("a.jsonl"), PAIRS))
    assert read_documents(model, "a.xlsx") == expected
    assert tiercel.data(model, "a.xlsx")["unread_columns"] == ["the sheet Notes", "the sheet Test"]


def test_cells_read_as_the_sheet_shows_them(model):
    shown = {"7": 7, "0.3": 0.1 + 0.2, "TRUE": True, "2031-05-06": datetime.date(2031, 5, 6)}
    shown |= {"a\nb": "a_x000D_\nb", "7%": 0.07}
    book = openpyxl.Workbook()
    for row in [["prompt", "completion"], *(["?", value] for value in shown.values())]:
        book.active.append(row)
    book.active["B7"].number_format = "0%"
    book.save("a.xlsx")
    assert [row["completion"] for row in rows_of("a.xlsx")] == list(shown)
    book.active["B3"] = "#DIV/0!"
    book.save("a.xlsx")
    with pytest.raises(UserError, match="sheet Sheet, row 3: completion is the error #DIV/0!"):
        tiercel.data(model, "a.xlsx")


def test_a_cell_that_is_merged_over_rows_is_in_each():
    book = openpyxl.Workbook()
    for row in [["prompt", "completion", "system"], ["a", "b", "Rhyme."], ["c", "d"], ["e", "f"]]:
        book.active.append(row)
    book.active.merge_cells("C2:C3")
    book.save("a.xlsx")
    assert [row["system"] for row in rows_of("a.xlsx")] == ["Rhyme.", "Rhyme.", ""]


def write_files(names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_records(Path(name), [{"text": f"the file {name}"}])


def splits(data, **options):
    found = dataset.find_splits(data, Options.read({"out": "out"} | options))
    return [[str(file) for source in sources for file in source.files] for sources in found]


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "validation.jsonl", "test.jsonl"],
        [f"data/{split}-00000-of-00001.jsonl" for split in ("train", "validation", "test")],
        ["train/a.jsonl", "val/a.jsonl", "test/a.jsonl"],
        ["wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"],
        ["birds_train2.jsonl", "birds_val2.jsonl", "birds_test2.jsonl"],
    ],
)
def test_a_folder_has_the_splits_that_datasets_finds(names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    write_files(f"d/{name}" for name in names)
    base = str(Path("d").resolve())
    theirs = DataFilesDict.from_patterns(get_data_patterns(base), base)
    train, validation = (
        [str(Path(file).relative_to(Path.cwd().resolve())) for file in theirs[split]]
        for split in ("train", "validation")
    )
    assert splits("d") == splits("d/**/*.*") == [train, validation]
    assert splits("d", holdout=0.1) == splits("d", holdout=0) == [train, []]
    assert splits("d", eval_data="d") == [train, validation]
    assert splits("d", eval_data=f"d/{names[2]}") == [train, [f"d/{names[2]}"]]
    assert splits([f"d/{name}" for name in names])[0] == [f"d/{name}" for name in names]


def test_only_a_split_is_taken_for_one():
    documents = ["d/contest.txt", "d/dev-notes.txt", "d/testing.md", "d/training.md"]
    write_files([*documents, "e/chats.jsonl", "e/chats_test.jsonl", "f/test.csv", "f/dev.csv"])
    assert splits("d") == [documents, []]
    assert splits("e") == [["e/chats.jsonl"], []]
    assert splits("e/*test*") == [["e/chats_test.jsonl"], []]
    with pytest.raises(UserError, match="none for training"):
        splits("f")


@pytest.mark.parametrize(
    ("readable", "missed"),
    [(["a.md", "b.txt"], "old/C.PDF"), (["a.jsonl"], "b.jsonl.xz"), (["README.md"], "main.py")],
)
def test_a_folder_is_refused_for_documents_that_cannot_be_read(readable, missed):
    readable = [f"my data/{name}" for name in readable]
    write_files([*readable, f"my data/{missed}"])
    with pytest.raises(UserError, match=f"1 file in no format .* my data/{missed}") as refusal:
        splits("my data")
    patterns = shlex.split(str(refusal.value).rpartition("as in ")[2].removesuffix("."))
    assert splits(patterns) == [readable, []]


def test_pictures_and_the_originals_of_conversions_are_left_out():
    readable = ["d/manual.txt", "d/pages/1.txt"]
    write_files([*readable, "d/manual.pdf", "d/pages.zip", "d/logo.png", "d/LICENSE"])
    assert splits("d") == [readable, []]


def test_what_eval_data_names_is_not_trained_on():
    write_files(["d/a.jsonl", "d/b.jsonl"])
    Path("link.jsonl").symlink_to("d/b.jsonl")
    for data in ("d", ["d/b.jsonl", "d/a.jsonl"]):
        assert splits(data, eval_data="link.jsonl") == [["d/a.jsonl"], ["link.jsonl"]]
    with pytest.raises(UserError, match="leaves none of it to train on"):
        splits("d/a.jsonl", eval_data="d")


def test_a_run_on_a_saved_dataset_dict_is_measured_on_its_validation_split(model):
    parts = {"train": PAIRS[:6], "validation": PAIRS[6:9], "test": PAIRS[9:]}
    saved = {name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}
    datasets.DatasetDict(saved).save_to_disk("saved")
    for name, rows in parts.items():
        write_records(Path(f"{name}.jsonl"), rows)
    found = tiercel.train(model, "saved", out="found", eval_every=1, **TRAINING)
    named = tiercel.train(
        model, "train.jsonl", eval_data="validation.jsonl", out="named", **TRAINING
    )
    assert (found.loss, found.eval_loss) == (named.loss, named.eval_loss)
    assert tiercel.eval("found", "saved", seq_len=32).loss == pytest.approx(found.eval_loss, 1e-2)
    assert tiercel.data(model, "saved")["records"] == 6
