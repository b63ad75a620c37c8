"""Small models and tokenizers that need no PyTorch, and a look into token files."""

import json
from pydoc_data.topics import topics

from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tiercel import _engine, dataset
from tiercel.console.display import PlainDisplay
from tiercel.files.hub import ModelSource
from tiercel.memory.budget import Budget
from tiercel.options.data import DataOptions
from tiercel.reporting.reporter import Reporter

VOCABULARY = 700
START, END = 0, 1
PROSE = topics["types"] + topics["specialnames"]
GROUPED_DIGITS = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def make_tokenizer(style):
    """In the manner of GPT-2, of Llama 2 (no splitting, a marked start) or of Llama 3."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if style == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    else:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", START)]
        )
    if style == "llama2":
        alphabet = []
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("_"), normalizers.Replace(" ", "_")]
        )
    if style == "llama3":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(GROUPED_DIGITS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<unk>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    runs = ["7" * 30, "-" * 30, "\n" + " " * 30 + "\n", "é\t"] * 30
    tokenizer.train_from_iterator(PROSE[:20_000].splitlines(keepends=True) + runs, trainer)
    return tokenizer


def write_model(folder, tokenizer=None):
    """A folder for --from-scratch."""
    folder.mkdir(exist_ok=True)
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        "eos_token_id": END,
    }
    (folder / "config.json").write_text(json.dumps(config))
    if tokenizer is not None:
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def read_examples(model, *data, **options):
    """The ids and the labels of each document that Tiercel makes of the data."""
    chosen = DataOptions.read({"no_cache": True} | options)
    sources = dataset.find_sources(data, chosen.mix)
    reporter = Reporter(PlainDisplay())
    with dataset.token_file(sources, ModelSource(model), chosen, Budget(None), reporter) as tokens:
        file = _engine.TokenFile(tokens.path)
        return [file.read_start(file.document(n), 2**31) for n in range(file.header.documents)]


def read_documents(model, *data, **options):
    return [ids for ids, _ in read_examples(model, *data, **options)]


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file
