"""A budget is refused once, with a figure that does for every stage, whatever the files' shape."""

import json
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

import tiercel
from data_shapes import FORMATS, record_of, text_of, write_as
from fake_hub import serving
from measured import MIB, advised_bytes, run_measured, train_arguments
from tiercel import _engine
from tiercel.dataset.extents import JsonEnds, RowEnds
from tiercel.dataset.notes import Notes
from tiercel.dataset.packed import PackedNames
from tiny import make_tokenizer, read_documents, write_model, write_records

TINY_BUDGET = 44 * MIB
"""The interpreter fits in it, and little else."""
BRIEFLY = {"steps": 1, "threads": 1, "allow_truncation": True, "device": "cpu"}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    records = [{"text": text_of(400 + 10 * n)} for n in range(20)]
    return write_records(tmp_path_factory.mktemp("texts") / "a.jsonl", records)


@pytest.fixture(scope="module")
def model(tmp_path_factory, texts):
    root = tmp_path_factory.mktemp("models")
    untrained = write_model(root / "untrained", make_tokenizer("gpt2"))
    return tiercel.train(untrained, texts, out=root / "model", from_scratch=True, **BRIEFLY).out


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Its weights take 24 MiB in fp32, and a checkpoint 72."""
    folder = write_model(tmp_path_factory.mktemp("wide"), make_tokenizer("gpt2"))
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6}
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | sizes))
    return folder


@pytest.fixture
def ram():
    if not _engine.is_in_ram(Path("/dev/shm")) or _engine.is_in_ram(Path("/var/tmp")):
        pytest.skip("needs a tmpfs and a disk")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def check_one_refusal(arguments, budget=TINY_BUDGET):
    refused = run_measured([*arguments, "--memory", budget])
    figure = advised_bytes(refused)
    assert refused.peak_bytes <= budget
    finished = run_measured([*arguments, "--memory", figure])
    assert finished.returncode == 0, refused.stderr + finished.stderr
    assert finished.peak_bytes <= figure
    return refused, finished, figure


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("seed", range(len(FORMATS)))
def test_the_first_figure_does_for_any_shape_of_data(model, tmp_path, seed):
    draw = random.Random(seed)
    extension = FORMATS[seed]
    is_text = extension not in ("parquet", "arrow")
    kind, chars = draw.choice(
        [("ids", 3 * MIB), ("chat", MIB // 4), ("unread", 8 * MIB)]
        + ([("spaces", MIB)] if is_text else [])
    )
    mark = draw.choice(["", "中", "😀"])
    sizes = [50, *(draw.randrange(chars // 2, chars) for _ in range(2)), 50]
    options = {"ensure_ascii": draw.random() < 0.5} if extension.startswith("json") else {}
    records = [record_of(kind, size, mark) for size in sizes]
    data = write_as(tmp_path / f"a.{extension}", records, **options)
    chosen = BRIEFLY | {"no_cache": True, "chat_template": "chatml", "out": tmp_path / "out"}
    check_one_refusal(train_arguments(model, data, **chosen))


def test_one_long_record_is_refused_once_and_near_its_need(model, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [record_of("unread", 40 * 10**6)])
    arguments = train_arguments(model, data, out=tmp_path / "out", no_cache=True, **BRIEFLY)
    refused, finished, figure = check_one_refusal(arguments, 64 * MIB)
    assert "a.jsonl, line 1" in refused.stderr
    assert figure < 2 * finished.peak_bytes


def test_a_long_list_is_not_taken_for_text_without_a_boundary(model, tmp_path):
    record = {"text": "A few words.", "flags": [None, True, 1.0] * 100_000}
    data = write_as(tmp_path / "a.jsonl", [record], separators=",:")
    _, finished, figure = check_one_refusal(["data", model, data], 36 * MIB)
    assert figure < 2.5 * finished.peak_bytes


@pytest.mark.parametrize("command", ["eval", "generate", "audit", "data"])
def test_every_command_refuses_once(model, texts, tmp_path, command):
    rest = {
        "eval": [texts, "--device", "cpu"],
        "generate": ["--prompt", "A few", "--max-tokens", 2, "--device", "cpu"],
        "audit": [texts, "--out", tmp_path, "--suffix", 4, "--base", model, "--device", "cpu"],
        "data": [texts, "--show", 1],
    }
    _, finished, figure = check_one_refusal([command, model, *rest[command]], 36 * MIB)
    assert figure < 2.5 * finished.peak_bytes


def test_the_figure_covers_local_ranks(model, texts, tmp_path):
    arguments = train_arguments(model, texts, out=tmp_path, ranks=2, no_cache=True, **BRIEFLY)
    check_one_refusal(arguments)


def test_an_adapter_s_figure_covers_a_tokenizer_that_the_data_does_not_need(model, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [record_of("ids", 200)] * 4)
    arguments = train_arguments(model, data, out=tmp_path / "out", lora=2, **BRIEFLY)
    check_one_refusal(arguments, 38 * MIB)


def test_the_names_that_a_prepared_set_lists_count(model, tmp_path):
    writer = _engine.TokenFileWriter(tmp_path / "a.tokens")
    writer.append([5, 6, 7], b"")
    writer.end_document(0, 1, False)
    writer.finish(Notes(PackedNames(f"texts/{n}.txt" for n in range(300_000))).dump())
    refused, _, _ = check_one_refusal(["data", model, tmp_path / "a.tokens"])
    assert "the names of the data's files" in refused.stderr


def test_compiling_a_template_takes_no_more_than_is_left(model, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [record_of("chat", 50)])
    template = "{{ 'a' | center(60 * 10**6) }}"
    refused = run_measured(["data", model, data, "--chat-template", template, "--memory", "84MiB"])
    assert "to compile within this --memory" in refused.stderr
    assert refused.peak_bytes <= 84 * MIB


def test_many_row_groups_and_a_large_unread_column_stay_small(model, tmp_path):
    rows = 3000
    columns = {"text": [f"Row {n}." for n in range(rows)], "notes": [text_of(20_000)] * rows}
    data = tmp_path / "a.parquet"
    parquet.write_table(pa.table(columns), data, row_group_size=1, write_statistics=False)
    finished = run_measured(["data", model, data, "--json", "--memory", "132MiB"])
    assert json.loads(finished.stdout)["records"] == rows, finished.stderr
    assert finished.peak_bytes <= 132 * MIB


def test_slices_of_a_parquet_footer_give_every_row_in_order(model, tmp_path, monkeypatch):
    monkeypatch.setattr("tiercel.dataset.parquet_layout.SLICE_BYTES", 500)
    records = [{"text": text_of(9000 * (n % 5), str(n)), "id": n} for n in range(40)]
    expected = read_documents(model, write_records(tmp_path / "a.jsonl", records))
    for version in ("1.0", "2.0"):
        options = {"row_group_size": 3, "data_page_version": version, "write_page_index": True}
        assert (
            read_documents(model, write_as(tmp_path / "a.parquet", records, **options)) == expected
        )


def test_a_text_that_every_row_of_parquet_repeats_is_not_held_for_each(model, tmp_path):
    data = tmp_path / "a.parquet"
    repeated = pa.DictionaryArray.from_arrays([0] * 200, [text_of(MIB)])
    table = pa.table({"input_ids": [[5, 6]] * 200, "text": repeated})
    parquet.write_table(table, data, store_schema=False)
    check_one_refusal(["data", model, data])


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_ends_of_records_are_found_across_blocks(size):
    def ends(splitter, text):
        starts = range(0, len(text), size)
        return [at + end for at in starts for end in splitter.ends(text[at : at + size])]

    values = [json.dumps(value) for value in ({"a": '\\"}]'}, {"b": [{"c": "{\\"}]})]
    first = 1 + len(values[0])
    found = ends(JsonEnds(1), f"[{values[0]},{values[1]}")
    assert found == [1, first, first + 1 + len(values[1])]
    rows = ['a,"b\n""\n"\n', '5" disk,"\n"\n', '"",c\n']
    assert ends(RowEnds(), "".join(rows)) == [len("".join(rows[: n + 1])) for n in range(3)]


def test_outputs_in_ram_count_and_scratch_goes_to_a_disk(wide_model, texts, ram):
    options = BRIEFLY | {"from_scratch": True, "seq_len": 16, "steps": 2, "save_every": 1}
    arguments = train_arguments(wide_model, texts, out=ram / "out", keep_checkpoints=1, **options)
    refused, finished, figure = check_one_refusal(arguments)
    assert "is in RAM, where the model and up to 2 checkpoints take" in refused.stderr
    assert finished.peak_bytes + (24 + 2 * 72) * MIB <= figure
    paths = json.loads((ram / "out" / "plan.json").read_text())["paths"]
    assert paths and "/dev/shm" not in json.dumps(paths)


def test_nothing_is_offloaded_to_ram(wide_model, texts, ram, tmp_path):
    options = BRIEFLY | {"from_scratch": True, "seq_len": 16, "offload": ram, "out": tmp_path}
    refused, _, _ = check_one_refusal(train_arguments(wide_model, texts, **options))
    assert "give --offload only folders on a disk" in refused.stderr
    assert json.loads((tmp_path / "plan.json").read_text())["paths"] == []


def test_a_token_file_in_ram_counts_and_no_cache_is_kept_there(model, tmp_path, ram, monkeypatch):
    monkeypatch.setenv("TIERCEL_CACHE", str(ram / "cache"))
    data = tmp_path / "a.jsonl"
    data.write_text((json.dumps({"input_ids": [7] * 10_000}, separators=",:") + "\n") * 600)
    _, finished, figure = check_one_refusal(["data", model, data, "--out", ram / "set"])
    assert 24 * 10**6 < bytes_in(ram) < 25 * 10**6
    assert finished.peak_bytes + bytes_in(ram) <= figure


@pytest.fixture
def hub(model, monkeypatch, tmp_path):
    with serving({"a/model": model}) as server:
        for name, value in server.environment(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TIERCEL_CACHE", str(tmp_path / "cache"))
        yield server


def test_the_engines_need_is_refused_before_weights_are_downloaded(hub, texts, tmp_path):
    options = BRIEFLY | {"batch_size": 2048, "micro_batch": 2048, "seq_len": 64}
    arguments = train_arguments("a/model", texts, out=tmp_path / "out", **options)
    refused = run_measured([*arguments, "--memory", "110MiB"])
    assert advised_bytes(refused) > 110 * MIB
    assert "too small for training" in refused.stderr
    assert hub.was_asked_for("tokenizer.json") and not hub.was_asked_for("model.safetensors")


def test_a_download_into_ram_counts(hub, model, texts, ram, tmp_path, monkeypatch):
    large = write_model(tmp_path / "large", make_tokenizer("gpt2"))
    (large / "model.safetensors").write_bytes(bytes(100 * MIB))
    hub.folders["a/large"] = large
    monkeypatch.setenv("HF_HUB_CACHE", str(ram))
    refused = run_measured(["eval", "a/large", texts, "--device", "cpu", "--memory", "160MiB"])
    assert advised_bytes(refused) > 160 * MIB
    assert "HF_HOME on a disk" in refused.stderr
    assert not hub.was_asked_for("model.safetensors")


def test_an_audit_checks_its_data_before_it_downloads_weights(hub, texts, tmp_path):
    control = write_records(tmp_path / "a.jsonl", [{"input_ids": [5, 6], "labels": [-100, -100]}])
    audit = ["audit", "a/model", texts, "--suffix", 4, "--out", tmp_path / "out"]
    refused = run_measured([*audit, "--control", control])
    assert refused.returncode == 2 and "--control" in refused.stderr
    assert not hub.was_asked_for("model.safetensors")
    assert run_measured(audit).returncode == 0
