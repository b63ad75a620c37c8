"""Each limit of size, nesting or rate that the docs state, tried just past it.

The command has 10 s of CPU time and 2 GiB of writable pages, and must name the limit.
"""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tiny import make_tokenizer, write_model

DOCS = Path(__file__).parents[2] / "docs"
KIB, MIB = 2**10, 2**20
MOST_RESIDENT_BYTES = 512 * MIB
RECORD_CHARS = 2**26
DATA = ["data", "model", "--no-cache"]
TRAIN = ["train", "model", "text.txt", "--out", "out", "--steps", "1", "--threads", "1"]
SCRATCH = [*TRAIN, "--from-scratch"]
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
ENDLESS_IF_LARGE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
    "{% if messages[70] %}" + ENDLESS + "{% endif %}"
)
CLUSTER = "memory: 8 GiB\nmemory_bandwidth: 50 GB/s\ncpu_flops: 1 Tflop/s\n"


def nested(levels):
    return "[" * levels + "]" * levels


def padded(text, size):
    return text + " " * (size - len(text))


def put(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def data(name, content, *more):
    return [*DATA, put(name, content), *more]


def chat(messages, first="a"):
    turns = [{"role": ("user", "assistant")[n % 2], "content": "a"} for n in range(messages)]
    turns[0]["content"] = first
    return json.dumps({"messages": turns}) + "\n"


def template(source, records=None):
    records = records or chat(2) * 9
    return data("a.jsonl", records, "--skip-broken", "--chat-template", put("a.jinja", source))


def long_text(start, end):
    return start + "a " * ((RECORD_CHARS + 1 - len(start + end)) // 2 + 1) + end


def table(name, write):
    import pyarrow

    write(pyarrow.table({"text": [long_text("", "")]}), name)
    return [*DATA, name]


def parquet():
    from pyarrow.parquet import write_table

    return table("a.parquet", write_table)


def arrow():
    from pyarrow.feather import write_feather

    return table("a.arrow", write_feather)


def sheet(rows):
    from openpyxl import Workbook

    book = Workbook()
    for row in rows:
        book.active.append([row])
    book.save("a.xlsx")
    return [*DATA, "a.xlsx"]


def config(**changes):
    put(
        "model/config.json", json.dumps(json.loads(Path("model/config.json").read_text()) | changes)
    )
    return SCRATCH


def model_file(name, content):
    put(f"model/{name}", content)
    return TRAIN


def header(text):
    return model_file("model.safetensors", struct.pack("<Q", len(text)) + text.encode())


def index(text):
    return model_file("model.safetensors.index.json", text)


def options(text):
    return [*SCRATCH, "--config", put("a.yaml", text)]


def cluster(text):
    return ["plan", "model", "--cluster", put("a.yaml", text)]


def too_deep():
    return f'{{"a": {nested(64)}}}'


def too_large(limit=8 * MIB):
    return padded("{}", limit + 1)


# The page and its words for a limit; then each way past it, and what the message must have.
LIMITS = {
    ("data.md", "67,108,864 characters"): {
        "JSON lines": (lambda: data("a.jsonl", long_text('{"text": "', '"}')), "67,108,864"),
        "JSON array": (
            lambda: data("a.json", "[" + long_text('{"text": "', '"}') + "]"),
            "67,108,864",
        ),
        "pandas": (lambda: data("a.json", long_text('{"text": {"0": "', '"}}')), "67,108,864"),
        "CSV": (lambda: data("a.csv", "text\n" + long_text("", "")), "67,108,864"),
        "Parquet": (parquet, "67,108,864"),
        "Arrow": (arrow, "67,108,864"),
    },
    ("data.md", "Nesting in a record | 200 levels"): {
        "record": (lambda: data("a.jsonl", f'{{"text": "a", "b": {nested(200)}}}'), "200 levels"),
        "array": (lambda: data("a.json", f'[{{"text": "a", "b": {nested(200)}}}]'), "200 levels"),
        "cell": (lambda: data("a.csv", f"messages\n{nested(201)}\n"), "200 levels"),
    },
    ("data.md", "Messages in a chat | 2,000"): {
        "messages": (lambda: data("a.jsonl", chat(2001), "--chat-template", "plain"), "2,000"),
    },
    ("data.md", "50; 1,048,576"): {
        "title rows": (lambda: data("a.csv", "A title\n" * 51 + "text\na\n"), r"\b50\b"),
        "a sheet's title rows": (lambda: sheet(["A title"] * 51 + ["text", "a"]), r"\b50\b"),
        "lines": (lambda: data("a.csv", 'text\n"' + "a\n" * 2**20 + 'a"\n'), "1,048,576"),
    },
    ("data.md", "2 million characters"): {
        "spaces": (lambda: data("a.txt", " " * (2**21 + 2**15)), "2,097,152"),
    },
    ("chats.md", "A template's file | 1 MiB"): {
        "template": (lambda: template(padded("{{ 1 }}", MIB + 1)), "1 MiB"),
    },
    ("chats.md", "3 s and 64 MiB"): {
        "compile time": (lambda: template("{{ 9 ** (9 ** 9) > 0 }}"), "a.jinja .* 3 s"),
        "compile memory": (lambda: template("{{ 'a' * (65 * 2**20) }}"), "a.jinja .* 64 MiB"),
    },
    ("chats.md", "render a chat | 2 s"): {
        "render time": (lambda: template(ENDLESS), "a.jinja .* 2 s"),
    },
    ("chats.md", "10 ms for each value in it"): {
        "a large chat's time": (
            lambda: template(ENDLESS_IF_LARGE, chat(80)),
            "a.jinja .* 3 s",
        ),
    },
    ("chats.md", "render a chat | 16 MiB"): {
        "render memory": (lambda: template("{{ messages[0].role * 2**22 }}"), "a.jinja .* 16 MiB"),
    },
    ("chats.md", "2 KiB for each value and 64 bytes for each character"): {
        "a large chat's memory": (
            lambda: template("{{ messages[0].content * 65 }}", chat(2, "a " * 261_000)),
            "a.jinja .* 32 MiB",
        ),
    },
    ("chats.md", "limit of 1,000 calls"): {
        "macros": (
            lambda: template("{% macro f(n) %}{{ f(n - 1) if n }}{% endmacro %}{{ f(999) }}"),
            "a.jinja .* limit of recursion",
        ),
    },
    ("models.md", "Layers | 1,024"): {
        "layers": (lambda: config(num_hidden_layers=1025), "1,?024"),
    },
    ("models.md", "Heads | 4,096"): {
        "heads": (lambda: config(num_attention_heads=4097, head_dim=2), "4,?096"),
    },
    ("models.md", "attention width | 2²⁰"): {
        "hidden": (lambda: config(hidden_size=2**20 + 1), "1,?048,?576"),
        "MLP": (lambda: config(intermediate_size=2**20 + 1), "1,?048,?576"),
        "attention": (lambda: config(head_dim=2**19 + 2), "524,?288"),
    },
    ("models.md", "positions | 2²⁴"): {
        "vocabulary": (lambda: config(vocab_size=2**24 + 1), "16,?777,?216"),
        "positions": (
            lambda: config(model_type="gpt2", max_position_embeddings=2**24 + 1),
            "16,?777,?216",
        ),
    },
    ("models.md", "8 MiB and 64 levels"): {
        "large config.json": (lambda: model_file("config.json", too_large()), r"8(\.0+)? MiB"),
        "deep config.json": (lambda: model_file("config.json", too_deep()), "64 levels"),
    },
    ("models.md", "32 MiB and 64 levels"): {
        "large index": (lambda: index(too_large(32 * MIB)), r"32(\.0+)? MiB"),
        "deep index": (lambda: index(too_deep()), "64 levels"),
        "large header": (lambda: header(too_large(32 * MIB)), r"32(\.0+)? MiB"),
        "deep header": (lambda: header(too_deep()), "64 levels"),
    },
    ("training.md", "256 KiB and 32 levels"): {
        "large options": (lambda: options(padded("seed: 1", 256 * KIB + 1)), "256 KiB"),
        "deep options": (lambda: options(f"mix: {nested(32)}"), "32 deep"),
    },
    ("training.md", "an alias may stand only for a single value"): {
        "alias": (lambda: options("betas: &a [0.9, 0.9]\nmix: [*a, *a]"), "alias"),
    },
    ("planning.md", "up to 256 KiB"): {
        "cluster file": (lambda: cluster(padded(CLUSTER, 256 * KIB + 1)), "256 KiB"),
    },
    ("offloading.md", "up to 64 paths"): {
        "paths": (lambda: [*SCRATCH, *(f"--offload=p{n}" for n in range(65))], r"\b64\b"),
    },
    ("clusters.md", "at most 1,024 ranks"): {
        "ranks": (lambda: [*SCRATCH, "--ranks", "1025"], "1,?024"),
    },
    ("clusters.md", "X may not exceed the number of heads"): {
        "X": (lambda: [*SCRATCH, "--ranks", "3", "--grid", "3,1,1,1"], "at most 2 parts"),
    },
    ("lora.md", "from 1 to 1,024"): {
        "LoRA rank": (lambda: [*TRAIN, "--lora", "1025"], "1,?024"),
    },
    ("memorization.md", "from 1 to 4,096"): {
        "context": (lambda: [*SCRATCH, "--goldfish=4", "--goldfish-context=4097"], "4,?096"),
    },
    ("training.md", "within the model's limit"): {
        "row": (lambda: [*SCRATCH, "--seq-len", "65"], r"\b64\b"),
    },
    ("evaluation.md", "within the model's limit"): {
        "evaluated row": (lambda: ["eval", "model", "text.txt", "--seq-len", "65"], r"\b64\b"),
    },
    ("memory.md", "A budget that is too small is refused once"): {
        "budget": (lambda: [*SCRATCH, "--memory", "40MiB"], "at least --memory"),
    },
    ("offloading.md", "more room than its paths have is refused"): {
        "size=": (
            lambda: [*config(vocab_size=2**20), "--memory=200MiB", "--offload=p,size=1MiB"],
            r"has 1(\.0+)? MiB",
        ),
    },
}
CASES = {name: case for cases in LIMITS.values() for name, case in cases.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("limits")


@pytest.fixture(scope="module")
def run(folder):
    command = [sys.executable, Path(__file__).with_name("capped.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Each thread's stack counts against the cap.
    threads = {"RAYON_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}
    with subprocess.Popen(command, cwd=folder, env=os.environ | threads, **pipes) as server:

        def run(arguments):
            print(json.dumps(arguments), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer("gpt2")


@pytest.fixture
def _fresh_files(folder, tokenizer, monkeypatch):
    monkeypatch.chdir(folder)
    write_model(folder / "model", tokenizer)
    put("text.txt", "A tiercel is a male falcon. " * 50)
    yield
    for entry in folder.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


@pytest.mark.usefixtures("_fresh_files")
@pytest.mark.parametrize("name", CASES)
def test_input_just_past_a_limit_is_refused_quickly_and_by_name(run, name):
    prepare, limit = CASES[name]
    code, output, peak_bytes = run(prepare())
    assert code == 2, output[-1000:]
    assert re.search(limit, output.rpartition("error:")[2]), output[-1000:]
    assert peak_bytes < MOST_RESIDENT_BYTES


@pytest.mark.parametrize(("page", "words"), LIMITS)
def test_the_docs_state_the_limit_that_is_tried(page, words):
    assert words in " ".join((DOCS / page).read_text().split())
