"""Reading data files."""

import csv
import gzip
import io
import json
import sys
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tiercel import UserError
from tiercel.dataset import rows, table_rows, text_file
from tiercel.files.decoding import decode
from tiny import (
    END,
    VOCABULARY,
    make_tokenizer,
    read_documents,
    read_examples,
    write_model,
    write_records,
)

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXTS = ["def f():\n\n    return 'é😀'  \n", '\tsecond\u2028"record", with; all|separators']
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
TOKENIZER = make_tokenizer("gpt2")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), TOKENIZER)


def expected(texts):
    return [[*TOKENIZER.encode(text).ids, END] if text else [] for text in texts]


def table(lines, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(lines)
    return text.getvalue()


CELLS = [[index, text] for index, text in enumerate(TEXTS)]
FILES = {
    "a.JSONL": "\n" + "\n  \n".join(json.dumps(r, ensure_ascii=False) for r in RECORDS),
    "keys.ndjson": "".join(json.dumps({" TEXT ": text}) + "\n" for text in TEXTS),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"data": RECORDS}, indent=1),
    "jq.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "a.csv": table([["id", "text"], *CELLS]),
    "title.CSV": table([["Export, 2024"], [], ["Id", "Text"], ["", ""], *CELLS, []], ";"),
    "fenced.csv": "```csv\n" + table([["text"], *([text] for text in TEXTS)]) + "```",
    "hint.csv": "sep=|\n" + table([["id", "text"], *CELLS], "|"),
    "one.csv": table([["text"], *([text] for text in TEXTS)], ";"),
    "a.tsv": table([["id", "text"], *CELLS], "\t"),
}


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [
        *[("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")],
        *[("utf-16-le", "\n"), ("utf-32", "\n"), ("utf-32-be", "\r\n")],
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, model, encoding, newline):
    for name, content in (FILES | {"B.Txt": TEXTS[0], "c.md": TEXTS[0]}).items():
        (tmp_path / name).write_text(content, encoding, newline=newline)
    files = [tmp_path / name for name in [*FILES, "B.Txt", "c.md"]]
    assert read_documents(model, *files) == expected(TEXTS * len(FILES) + TEXTS[:1] * 2)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_utf8_is_never_taken_for_another_encoding(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".ZST", zstd.compress)])
def test_compressed_files_are_read_whole_or_refused(tmp_path, model, suffix, compress):
    parquet.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    contents = {name: FILES[name].encode() for name in ("a.JSONL", "array.json", "a.csv")}
    for name, content in (contents | {"a.parquet": (tmp_path / "a.parquet").read_bytes()}).items():
        file = tmp_path / (name + suffix)
        file.write_bytes(compress(content[:20]) + compress(content[20:]))
        assert read_documents(model, file) == expected(TEXTS)
        file.write_bytes(file.read_bytes()[:-5])
        with pytest.raises(UserError, match=f"{file.name} cannot be unpacked"):
            read_documents(model, file)


def test_parquet_rows_are_told_apart_by_their_nulls(tmp_path, model):
    columns = {
        "input_ids": [[4, 5], None, None],
        "Text": [None, "it", None],
        "image": [b"\xff"] * 3,
    }
    file = tmp_path / "a.parquet"
    parquet.write_table(pa.table(columns), file, row_group_size=2)
    assert read_documents(model, file, skip_broken=True) == [[4, 5], *expected(["it"])]
    with pytest.raises(UserError, match=r"a\.parquet, row 3: input_ids is null"):
        read_documents(model, file)


@settings(max_examples=20)
@given(
    texts=st.lists(st.text(st.sampled_from('a"\\u\n😀é,; ]}'), min_size=1), min_size=1, max_size=4),
    block_chars=st.integers(1, 30),
)
def test_json_and_csv_give_the_same_texts_wherever_blocks_end(
    tmp_path_factory, model, texts, block_chars
):
    folder = tmp_path_factory.mktemp("blocks")
    (folder / "a.json").write_text(json.dumps([{"n": 1.5e3, "text": t} for t in texts], indent=1))
    (folder / "b.csv").write_text(table([["n", "text"], *([1, text] for text in texts)]))
    read_block = text_file.TextFile.read_block

    def read_little(file, chars=0, to_line_end=False):
        return read_block(file, block_chars, to_line_end)

    with mock.patch.object(text_file.TextFile, "read_block", read_little):
        assert read_documents(model, folder) == expected(texts * 2)


def test_folders_and_patterns_give_their_data_in_order(tmp_path, model, capsys):
    for name in ["b/train", "a", ".hidden/a", "b/test", "run/metrics"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_records(tmp_path / f"{name}.jsonl", [{"text": name}])
    (tmp_path / "README.md").write_text("About these records")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert read_documents(model, tmp_path) == expected(["a", "b/train"])
    warnings = capsys.readouterr().err
    assert "README.md" in warnings and "left out test" in warnings
    assert read_documents(model, f"{tmp_path}/*/tr*.jsonl") == expected(["b/train"])


def test_ids_are_taken_as_they_are_without_a_tokenizer(tmp_path):
    records = [[5, END, 0], [], [VOCABULARY - 1], [n % VOCABULARY for n in range(60_000)], [4, 2]]
    file = write_records(tmp_path / "ids.jsonl", [{"input_ids": ids} for ids in records])
    assert read_documents(write_model(tmp_path / "model"), file) == records


def test_labels_and_masks_choose_the_targets(tmp_path, model):
    records = [
        {"input_ids": [4, 5, 6], "labels": [-100, -100, 6]},
        {"input_ids": [0, 4, 5, 6], "attention_mask": [0, 1, 1, 1], "labels": [0, 4, 5, -100]},
        {"input_ids": [4.0, 5.0, 6.0], "completion_mask": [0, 0, 1]},
    ]
    assert read_examples(model, write_records(tmp_path / "ids.jsonl", records)) == [
        ([4, 5, 6], labels) for labels in ([-1, -1, 6], [-1, 5, -1], [-1, -1, 6])
    ]


def test_columns_can_be_named(tmp_path, model):
    (tmp_path / "a.csv").write_text("Question,Answer,text\nWhy, not,other\n")
    usual = write_records(tmp_path / "b.jsonl", [{"prompt": "Why", "completion": " not"}])
    columns = "prompt=question,completion=answer"
    named, detected = read_examples(model, tmp_path / "a.csv", usual, columns=columns)
    assert named == detected
    with pytest.raises(UserError, match=r"--columns text=body fits no record of .*'Question'"):
        read_examples(model, tmp_path / "a.csv", columns={"text": "body"})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "open', "not a JSON record"),
        (b'{"text": "a"} {"text": "b"}', "not a JSON record"),
        (b'{"text": "a", }', "comma"),
        (b'{"a": ' + b"[" * 5000, "nested too deeply"),
        (b'{"text": "a", "b": ' + b"[" * 200 + b"]" * 200 + b"}", "within 200 levels"),
        (b'[{"text": "a"}]', "not a JSON object"),
        (b'{"content": "a"}', "keys are 'content'.*--columns"),
        (b'{"Text": "a", "text": "b"}', "both 'Text' and 'text'"),
        (b'{"text": null}', "text is null"),
        (b'{"text": ["a"]}', "text is not a string"),
        (b'{"input_ids": [1, 2.5]}', "whole numbers"),
        (b'{"input_ids": [1, true]}', "whole numbers"),
        (b'{"input_ids": "1 2"}', "whole numbers"),
        (b'{"input_ids": [1, -100]}', "token id -100 is out of range"),
        (b'{"input_ids": [700]}', "token id 700 is out of range"),
        (b'{"input_ids": [99999999999999999999]}', "out of range"),
        (b'{"input_ids": [1, 2], "labels": [2]}', "2 input_ids and 1 labels"),
        (b'{"input_ids": [1, 2], "labels": [2, -100]}', "not shifted"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "role 'narrator'"),
        (b'{"messages": [{"role": "user"}]}', "message 1 has no content"),
        (b'{"messages": [{"role": "user", "content": [{"type": "table"}]}]}', "not text"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (rb'{"text": "\ud83d"}', "half a character"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_skipped_only_on_request(tmp_path, model, capsys, line, cause):
    file = tmp_path / "bad.jsonl"
    file.write_bytes(b'{"input_ids": [1, 2]}\n\n' + line + b'\n{"input_ids": [3]}\n')
    with pytest.raises(UserError, match=f"bad.jsonl, line 3: .*{cause}"):
        read_documents(model, file)
    assert read_documents(model, file, skip_broken=True) == [[1, 2], [3]]
    assert "skipped 1 broken record" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.jsonl", b'\xef\xbb\xbf\n{"text": ""}\n', "a.jsonl is empty"),
        ("a.txt", b"fine\nfine\nPK\x03\x04\x00", "line 3: there is a NUL"),
        ("a.txt", "cut short".encode("utf-16")[:-1], "not UTF-8, UTF-16 or UTF-32"),
        ("a.docx", b"PK", "no format"),
        ("a.xlsx", b"PK", "cannot be read as a workbook"),
        ("a.csv", "text\nd\u2019été".encode("cp1252"), "line 2: this is not UTF-8.*CSV UTF-8"),
        ("a.json", b'[{"text": "a"},\n\n {"text": 1.5}]', r"line 3 \(record 2\): text is not"),
        ("a.json", b'[{"text": "a"},\n{"text":\n b}]', r"line 3 \(record 2\): this is not JSON"),
        ("a.json", b'[{"text": "a"}', "expected ',' and found the end"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.csv", b"q,a\n1,2\n", "line 1: the header's columns are 'q', 'a'.*--columns"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c, d\n', "line 4: the header has 2 cells, and this row 3"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: a quote is out of place or not closed"),
        ("a.csv", b"text,Text\na,b\n", "both 'text' and 'Text'"),
        ("a.parquet", b"PAR1 but no more", "cannot be read as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, model, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_documents(model, tmp_path / name)


def test_skipping_loses_only_what_is_broken(tmp_path, model):
    (tmp_path / "a.csv").write_text('id,text\n1,"open\n2,b\n3,c\n')
    (tmp_path / "b.txt").write_bytes(b"words " * 30_000 + b"caf\xe9")
    (tmp_path / "c.tsv").write_text('id\ttext\n1\t"So," she said\n')
    assert read_documents(model, tmp_path, skip_broken=True) == expected(
        ["b", "c", '"So," she said']
    )


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{"text": "%s"}\n'), ("a.json", '[{"text": "%s"}]'), ("a.csv", 'text\n"%s"\n')],
)
def test_a_record_past_the_limit_is_refused(tmp_path, model, monkeypatch, name, form):
    for module in (rows, text_file, table_rows):
        monkeypatch.setattr(module, "MOST_RECORD_CHARS", 150_000)
    (tmp_path / name).write_text(form % ("word " * 29_000))
    assert read_documents(model, tmp_path / name) == expected(["word " * 29_000])
    (tmp_path / name).write_text(form % ("word " * 31_000))
    with pytest.raises(UserError, match=r"line \d.*the record has over"):
        read_documents(model, tmp_path / name)
