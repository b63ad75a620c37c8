"""Chats and completions: the tokens are those of transformers, and the answers are targets."""

import json
from datetime import datetime
from itertools import groupby

import pytest
from tokenizers import Tokenizer, decoders, processors

import tiercel
from tiercel import UserError, _engine, dataset
from tiercel.console.display import PlainDisplay
from tiercel.files import hub
from tiercel.memory.budget import Budget
from tiercel.options.data import ChatOptions, DataOptions
from tiercel.reporting.reporter import Reporter
from tiny import END, PROSE, START, make_tokenizer, read_examples, write_model, write_records

TOKENIZER = make_tokenizer("gpt2")
TOKENIZER.add_special_tokens(["<|end|>", "<|call|>", "<|user|>"])
TOKENIZER.post_processor = processors.TemplateProcessing(
    single="<s> $A", special_tokens=[("<s>", START)]
)

# Each has a habit of a family of real templates. [[ and ]] stand around what the assistant says.
TEMPLATES = {
    "writes its own start token": """{{ bos_token }}{% for m in messages %}<{{ m.role }}>
{% if m.role == 'assistant' %}[[{{ m.content | trim }}<|end|>]]
{%- else %}{{ m.content | trim }}<|end|>{% endif %}{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}<assistant>{{ '\\n' }}{% endif %}""",
    "ends the whole chat": """{% for m in messages %}<{{ m.role }}>
{% if m.role == 'assistant' %}[[{{ m.content }}<|end|>]]{% else %}{{ m.content }}{% endif %}
{%- endfor %}{{ '<assistant>\\n' if add_generation_prompt else eos_token }}""",
}
WITH_TOOLS = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>
{% if m.tool_calls %}[[{{ m.tool_calls[0].function.name + ' ' }}
{%- for name, value in m.tool_calls[0].function.arguments.items() %}
{{- name }}={{ value }}{% endfor %}<|call|>]]
{%- elif m.role == 'assistant' %}[[{{ m.content }}<|end|>]]
{%- else %}{{ m.content }}<|end|>{% endif %}{% endfor %}
{%- if add_generation_prompt %}<assistant>{{ '\\n' }}{% endif %}"""


def template_of(body="m.content", end="<|end|>", prompt="", only="true"):
    """Each message that `only` admits is its role, the expression `body`, and `end`."""
    return (
        f"{{% for m in messages if {only} %}}<{{{{ m.role }}}}>{{{{ {body} }}}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<assistant>{prompt}{{% endif %}}"
    )


def turns(*contents, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    roles = ["user", "assistant"] * len(contents)
    return opening + [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


CHATS = [
    turns("Hi", "Hello é😀"),
    turns("Say assistant", "assistant", "Say assistant", "<b>\n\n  it</b>", system="Be brief"),
    turns("1?", "one", "and\n    2?", "2"),
    turns("Recite", PROSE[:20_000].strip(), "More", "No", "Unanswered"),
]


def unmarked(template):
    return template.replace("[[", "").replace("]]", "")


def marked(template):
    return template.replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), TOKENIZER)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 704}))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return folder


@pytest.fixture
def read(tmp_path, model):
    def read(records, folder=model, **options):
        return read_examples(folder, write_records(tmp_path / "a.jsonl", records), **options)

    return read


def reference(folder, template, chats, **arguments):
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer rebuilds SmolLM2's as GPT-2's, and so loses the file's rule for digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    examples = []
    for chat in chats:
        given = tokenizer.apply_chat_template(
            chat, chat_template=template, return_assistant_tokens_mask=True, **arguments
        )
        pairs = zip(given["input_ids"], given["assistant_masks"], strict=True)
        examples.append((given["input_ids"], [token if mask else -1 for token, mask in pairs]))
    return examples


def answers(example):
    runs = groupby(example[1], key=lambda label: label >= 0)
    return [TOKENIZER.decode(list(run), skip_special_tokens=False) for kept, run in runs if kept]


def shown(examples):
    """The text of each, with its targets in brackets."""

    def stretches(ids, labels):
        for is_target, run in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] >= 0):
            text = TOKENIZER.decode([token for token, _ in run], skip_special_tokens=False)
            yield f"[{text}]" if is_target else text

    return ["".join(stretches(*example)) for example in examples]


def prepared(model, file, **options):
    """The notes and the model's files that training on a file would give."""
    chosen, source = DataOptions.read(options), hub.ModelSource(model)
    sources, reporter = dataset.find_sources(file, None), Reporter(PlainDisplay())
    with dataset.token_file(sources, source, chosen, Budget(None), reporter) as tokens:
        return tokens.notes, tokens.model_files()


@pytest.mark.parametrize("form", [unmarked, marked])
@pytest.mark.parametrize("habit", TEMPLATES)
def test_tokens_and_targets_agree_with_transformers(read, model, habit, form):
    examples = read([{"messages": chat} for chat in CHATS], chat_template=form(TEMPLATES[habit]))
    assert examples == reference(model, marked(TEMPLATES[habit]), CHATS)
    assert all(ids.count(START) == ("bos_token" in TEMPLATES[habit]) for ids, _ in examples)


def test_smollm2_agrees_with_transformers(read):
    source = hub.find_model("HuggingFaceTB/SmolLM2-135M-Instruct", Budget(None))
    own = json.loads((source.folder / "tokenizer_config.json").read_text())["chat_template"]
    head = "{{'<|im_start|>' + message['role'] + '\n'"
    body = "{{ message['content'] + '<|im_end|>' }}"
    with_marks = own.replace(
        head + " + message['content'] + '<|im_end|>' + '\n'}}",
        head + "}}{% if message.role == 'assistant' %}[[" + body + "]]{% else %}" + body
        + "{% endif %}{{ '\n' }}",
    )  # fmt: skip
    examples = read([{"messages": chat} for chat in CHATS], source.folder)
    assert [ids for ids, _ in examples] == [ids for ids, _ in reference(source.folder, None, CHATS)]
    assert examples == reference(source.folder, marked(with_marks), CHATS)

    prompter = dataset.Prompter(source, ChatOptions(), Budget(None))
    prompt = turns("Hi", system="Be brief")
    [(ids, _)] = reference(source.folder, None, [prompt], add_generation_prompt=True)
    assert (prompter.encode("Hi", "Be brief"), prompter.stop_ids) == (ids, [2])


def test_tool_calls_are_targets_and_their_results_are_not(read, model):
    tools = [{"type": "function", "function": {"name": "weather", "description": "<é>"}}]

    def chat(arguments):
        call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [
            *turns("Rain?"),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "dry"},
            {"role": "assistant", "content": "No"},
        ]

    records = [
        {"messages": chat(form({"city": "Oslo"})), "tools": tools} for form in (dict, json.dumps)
    ]
    examples = read(records, chat_template=unmarked(WITH_TOOLS))
    assert (
        examples == reference(model, marked(WITH_TOOLS), [chat({"city": "Oslo"})], tools=tools) * 2
    )
    assert answers(examples[0]) == ["weather city=Oslo<|call|>", "No<|end|>"]


def test_every_spelling_of_a_chat_gives_the_same(read):
    chat = turns("Add\n\n1 2", "3", system="Be brief")
    speakers = zip(["system", "human", "gpt"], chat, strict=True)
    first, *others = read(
        [
            {"messages": chat},
            {"Messages": json.dumps(chat[1:]), "system": "Be brief"},
            {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]},
            {"conversations": [{"From": name, "value": m["content"]} for name, m in speakers]},
            {"prompt": chat[:2], "completion": chat[2:]},
            {"instruction": "Add", "input": "1 2", "output": 3, "system": "Be brief", "text": "x"},
        ],
        chat_template="plain",
    )
    assert others == [first] * 5
    assert answers(first) == ["3</s>"]


def test_the_turns_to_learn_can_be_chosen(read):
    chat = turns("1?", "one", "2?", "two")

    def learned(record, **options):
        return answers(read([record], chat_template="plain", **options)[0])

    assert learned({"messages": chat}) == ["one</s>", "two</s>"]
    assert learned({"messages": chat}, train_on="last") == ["two</s>"]
    assert learned({"prompt": chat[:3], "completion": chat[3:]}) == ["two</s>"]
    assert learned({"messages": [*chat[:3], chat[3] | {"weight": 0}]}) == ["one</s>"]
    assert learned({"messages": chat[:2]}, train_on="all") == [
        "User:\n1?\n\nAssistant:\none</s>\n\n"
    ]


@pytest.mark.parametrize("completion", [" value", " value</s>"])
def test_a_completion_has_one_end_token_which_is_trained_on(read, completion):
    [(ids, labels)] = read([{"prompt": "The", "completion": completion}])
    assert ids == [*TOKENIZER.encode("The value").ids, END]
    assert answers((ids, labels)) == [" value</s>"]


def test_template_arguments_come_from_the_option_or_the_record(read):
    template = "{{ 'quick ' if enable_thinking is false }}" + template_of()
    chat = {"messages": turns("Hi", "Ho")}
    records = [chat, chat | {"chat_template_kwargs": {"enable_thinking": True}}]
    examples = read(records, chat_template=template, template_arg=["enable_thinking=false"])
    assert [TOKENIZER.decode(ids).startswith("quick") for ids, _ in examples] == [True, False]
    with pytest.raises(UserError, match="does not use --template-arg enable_thinkng"):
        read(records, chat_template=template, template_arg=["enable_thinkng=false"])


def test_without_a_template_chats_get_the_remedy_and_alpaca_its_own(read):
    with pytest.raises(UserError, match=r"line 1 is a chat.*no chat template.*--chat-template"):
        read([{"messages": CHATS[0]}], skip_broken=True)
    [(ids, _)] = read([{"instruction": "Add", "input": "", "output": "3"}])
    assert TOKENIZER.decode(ids) == "### Instruction:\nAdd\n\n### Response:\n3\n\n"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'a' * 10**10 }}", "limit of 64 MiB"),
        ("{{ 9 ** 9999 }}", "digits"),
        ("{{ raise_exception('roles must alternate') }}", "line 1: .*roles must alternate"),
        ("{% if %}", "not valid Jinja: line 1"),
        ("nowhere.jinja", "found no chat template in nowhere"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_faults_are_named(read, template, cause):
    with pytest.raises(UserError, match=cause):
        read([{"messages": CHATS[0]}], chat_template=template)


STRIPS_REASONING = template_of("m.content.split('</think>')[-1]", prompt="<think>")
LAST_REASONING = template_of(
    "('<think>' + m.reasoning_content + '</think>' if loop.last and m.reasoning_content else '')"
    " + m.content"
)
MOVES_SYSTEM = template_of(
    "(messages[0].content + ': ' if loop.last and m.role == 'user' else '') + m.content",
    only="m.role != 'system'",
)
THOUGHTFUL = [
    {"role": "user", "content": "1?"},
    {"role": "assistant", "content": "one", "reasoning_content": "hm"},
    {"role": "user", "content": "2?"},
    {"role": "assistant", "content": "<think>so</think>two"},
]
CALL = {"type": "function", "function": {"name": "sky", "arguments": {"at": "Oslo"}}}
CALLING = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "a"},
    {"role": "assistant", "content": "No"},
]
WRITES_CALLS = "m.tool_calls[0].function | tojson if m.tool_calls else m.content"


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (
            LAST_REASONING,
            THOUGHTFUL,
            [
                "<user>1?<|end|><assistant>[<think>hm</think>one<|end|>]",
                "<user>1?<|end|><assistant>one<|end|><user>2?<|end|>"
                "<assistant>[<think>so</think>two<|end|>]",
            ],
        ),
        (
            STRIPS_REASONING,
            THOUGHTFUL,
            [
                "<user>1?<|end|><assistant><think>[\nhm\n</think>\n\none<|end|>]",
                "<user>1?<|end|><assistant>one<|end|><user>2?<|end|>"
                "<assistant><think>[so</think>two<|end|>]",
            ],
        ),
        (
            STRIPS_REASONING,
            turns("1?", "one"),
            ["<user>1?<|end|><assistant><think>[</think>\n\none<|end|>]"],
        ),
        (
            MOVES_SYSTEM,
            turns("1?", "one", "2?", "two", system="Hush"),
            [
                "<user>Hush: 1?<|end|><assistant>[one<|end|>]",
                "<user>1?<|end|><assistant>one<|end|><user>Hush: 2?<|end|><assistant>[two<|end|>]",
            ],
        ),
        (template_of(end="."), turns("1?", "one"), ["<user>1?.<assistant>[one</s>]"]),
        (
            template_of(),
            [{"role": "assistant", "content": "Hi"}, *turns("1?", "one")],
            ["<assistant>[Hi<|end|>]<user>1?<|end|><assistant>[one<|end|>]"],
        ),
        (
            template_of(
                "m.tool_calls[0].function.values() | join if m.content is none else m.content"
            ),
            [CALLING[0], CALLING[1] | {"content": ""}],
            ['<user>Rain?<|end|><assistant>[sky{"at": "Oslo"}<|end|>]'],
        ),
        (
            template_of(WRITES_CALLS, end="{{ '<|end|>' if not m.tool_calls }}").replace(
                "{% endfor %}", "{% endfor %}<system>Act<|end|>"
            ),
            CALLING[:2],
            [
                "<user>Rain?<|end|><system>Act<|end|><assistant>"
                '[{"name": "sky", "arguments": {"at": "Oslo"}}<|end|>]'
            ],
        ),
    ],
    ids=[
        "earlier",
        "stripped",
        "no reasoning",
        "system",
        "no stop",
        "greeting",
        "null content",
        "last turn",
    ],
)
def test_each_answer_is_learned_after_its_own_prompt(read, template, messages, expected):
    assert shown(read([{"messages": messages}], chat_template=template)) == expected


def test_with_all_tokens_as_targets_none_is_learned_twice(read):
    assert shown(
        read([{"messages": THOUGHTFUL}], chat_template=LAST_REASONING, train_on="all")
    ) == [
        "<[user>1?<|end|><assistant><think>hm</think>one<|end|>]",
        "<user>1?<|end|><assistant>one<|end|><user>[2?<|end|>"
        "<assistant><think>so</think>two<|end|>]",
    ]
    forbidding = [THOUGHTFUL[0], THOUGHTFUL[1] | {"weight": 0}, *THOUGHTFUL[2:]]
    with pytest.raises(UserError, match="an answer that the record forbids"):
        read([{"messages": forbidding}], chat_template=LAST_REASONING, train_on="all")


def test_a_model_that_stops_by_opening_the_next_turn_learns_that_token(read, tmp_path):
    folder = write_model(tmp_path / "model", TOKENIZER)
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": 704}
    config["eos_token_id"] = [END, TOKENIZER.token_to_id("<|user|>")]
    (folder / "config.json").write_text(json.dumps(config))
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    template += "{{ '<|assistant|>' if add_generation_prompt }}"
    examples = read([{"messages": turns("1?", "one", "2?", "two")}], folder, chat_template=template)
    assert shown(examples) == [
        "<|user|>1?<|assistant|>[one<|user|>]2?<|assistant|>[two<|user|>]",
    ]


def test_a_template_that_needs_tools_is_judged_with_them(model, tmp_path):
    template = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + template_of(WRITES_CALLS)
    file = write_records(tmp_path / "a.jsonl", [{"messages": CALLING, "tools": [CALL]}])
    notes, files = prepared(model, file, chat_template=template)
    assert notes.warnings == []
    stops = json.loads(files["generation_config.json"])["eos_token_id"]
    assert TOKENIZER.token_to_id("<|end|>") in stops


def test_what_is_said_around_a_dropped_call_becomes_one_answer(read):
    chat = [CALLING[0], CALLING[1] | {"content": "Wait."}, *CALLING[2:]]
    examples = read([{"messages": chat}], chat_template=template_of(), drop="tools")
    assert shown(examples) == ["<user>Rain?<|end|><assistant>[Wait.\n\nNo<|end|>]"]


def test_arguments_in_a_string_are_not_quoted_twice(read):
    text = CALL | {"function": {"name": "sky", "arguments": '{"at":"Oslo"}'}}
    record = {"messages": [CALLING[0], CALLING[1] | {"tool_calls": [text]}]}
    [example] = read([record], chat_template=template_of(WRITES_CALLS))
    assert answers(example) == ['{"name": "sky", "arguments": {"at": "Oslo"}}<|end|>']


@pytest.mark.parametrize(
    ("template", "record", "named", "kind"),
    [
        # Each of these short texts occurs elsewhere in what the template writes.
        (
            template_of(only="m.role != 'system'"),
            turns("a", "b", system="user"),
            "the system prompt",
            "system",
        ),
        (
            template_of("raise_exception('no') if m.role == 'system' else m.content"),
            turns("a", "b", system="s"),
            r"the system prompt \(no\)",
            "system",
        ),
        (
            template_of(),
            [*turns("a"), THOUGHTFUL[1] | {"content": "hm"}],
            "the reasoning of answer 1",
            "reasoning",
        ),
        (template_of(prompt="</think>"), THOUGHTFUL[2:], "the reasoning of answer 1", "reasoning"),
        (template_of(), CALLING, "a tool call of answer 1", "tools"),
        (template_of(WRITES_CALLS, only="m.role != 'tool'"), CALLING, "tool result 1", "tools"),
        (
            template_of(WRITES_CALLS),
            [CALLING[0], CALLING[1] | {"content": "Wait"}],
            "the text beside a tool call in answer 1",
            "tools",
        ),
        (
            template_of(),
            {"messages": turns("sky", "b"), "tools": [CALL]},
            "the definition of tool 1",
            "tools",
        ),
    ],
)
def test_a_part_that_would_be_lost_is_refused_by_name_unless_it_is_dropped(
    read, template, record, named, kind
):
    records = [
        {"messages": turns("Hi", "Ho")},
        record if "tools" in record else {"messages": record},
    ]
    others = [other for other in ("reasoning", "tools", "system", "media") if other != kind]
    with pytest.raises(UserError, match=rf"a\.jsonl, line 2: .*{named}.* --drop {kind}\.$"):
        read(records, chat_template=template, skip_broken=True, drop=others)
    [_, rest] = read(records, chat_template=template, drop=kind)
    assert len(answers(rest)) == 1


def test_only_what_cannot_be_kept_is_dropped(read):
    everything = "reasoning,tools,system"
    record = {"messages": [*turns(system="Hush"), *THOUGHTFUL]}
    kept = read([record], chat_template=LAST_REASONING)
    assert read([record], chat_template=LAST_REASONING, drop=everything) == kept
    calls = template_of(WRITES_CALLS)
    without_definitions = read([{"messages": CALLING}], chat_template=calls)
    record = {"messages": CALLING, "tools": [CALL]}
    assert read([record], chat_template=calls, drop=everything) == without_definitions


def test_a_message_is_never_lost_in_silence(read):
    chat = {"messages": turns("a", "b")}
    with pytest.raises(UserError, match=r"line 1: .*leaves out user message 1"):
        read([chat], chat_template=template_of(only="m.role != 'user'"), skip_broken=True)
    cut = {"messages": turns("What is </think> for?", "b")}
    with pytest.raises(UserError, match=r"line 2: .*leaves out user message 1"):
        read([chat, cut], chat_template=STRIPS_REASONING)


@pytest.mark.parametrize("template", [None, "plain", "none"])
def test_an_empty_answer_is_broken(read, template):
    records = [{"prompt": "1?", "completion": "one"}, {"prompt": "2?", "completion": " "}]
    with pytest.raises(UserError, match=r"line 2: .* is empty"):
        read(records, chat_template=template)
    assert len(read(records, chat_template=template, skip_broken=True)) == 1


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        ({"prompt": "", "completion": "two"}, "the question before answer 1 is empty"),
        ({"instruction": " ", "output": "two", "system": "Count"}, "the question before answer 1"),
        ({"messages": turns("1?", "one", "\n", "two")}, "the question before answer 2 is empty"),
        ({"messages": turns("2?", "<think>Hm.</think>")}, "answer 1 is empty after its reasoning"),
        ({"messages": turns("2?", "<think>\nFirst I")}, "answer 1 never closes its <think>"),
    ],
)
def test_half_an_exchange_is_broken(read, record, fault):
    greeting = {"messages": [{"role": "assistant", "content": "Hello"}]}
    records = [greeting, {"messages": turns("Which tag?", "<think> does it")}, record]
    with pytest.raises(UserError, match=f"line 3: {fault}"):
        read(records, chat_template=template_of())
    assert len(read(records, chat_template=template_of(), skip_broken=True)) == 2


@pytest.mark.parametrize(
    ("column", "value", "option", "remedy"),
    [
        ("reasoning", "Count.", "--drop reasoning", {"drop": "reasoning"}),
        ("system", "Be brief", "--drop system", {"drop": "system"}),
        ("history", [["0?", "zero"]], "--columns history=", {"columns": "history="}),
    ],
)
def test_what_a_bare_pair_cannot_keep_is_named(read, column, value, option, remedy):
    pair = {"prompt": "1?", "completion": " one"}
    with pytest.raises(UserError, match=f"line 1: the record's {column} column .*{option}$"):
        read([pair | {column: value}])
    assert read([pair | {column: value}], **remedy) == read([pair])


def test_a_model_without_an_end_token_cannot_learn_to_stop(read, tmp_path):
    folder = write_model(tmp_path / "model", make_tokenizer("gpt2"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    for template in (None, "chatml"):
        with pytest.raises(UserError, match=r"line 1: .*learn to stop.*eos_token"):
            read([{"prompt": "1?", "completion": "one"}], folder, chat_template=template)


def test_a_pair_is_a_chat_unless_it_is_rendered_or_no_template_is_wanted(read):
    source = hub.find_model("HuggingFaceTB/SmolLM2-135M-Instruct", Budget(None))
    pair, chat = {"prompt": "Hi", "response": "Ho"}, {"messages": turns("Hi", "Ho")}
    [(ids, labels)] = read([chat], source.folder)
    assert read([pair], source.folder) == [(ids, labels)]

    prompter = dataset.Prompter(source, ChatOptions(), Budget(None))
    library = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    prompt = library.decode(prompter.encode("Hi"), skip_special_tokens=False)
    rendered = [{"prompt": prompt, "response": "Ho" + end} for end in ("", "<|im_end|>\n")]
    assert read(rendered, source.folder) == [(ids[:-1], labels[:-1])] * 2

    joined, still_chat = read([pair, chat], source.folder, chat_template="none")
    assert (joined[0], still_chat) == ([*library.encode("HiHo").ids, 2], (ids, labels))
    raw = dataset.Prompter(source, ChatOptions(chat_template="none"), Budget(None))
    assert raw.encode("Hi") == library.encode("Hi").ids


@pytest.mark.parametrize("template", [None, "plain", "alpaca"])
@pytest.mark.parametrize("style", ["gpt2", "llama2", "llama3"])
def test_an_answer_follows_the_tokens_that_generate_prompts_with(read, tmp_path, style, template):
    library = make_tokenizer(style)
    library.decoder = decoders.Replace("_", " ") if style == "llama2" else decoders.ByteLevel()
    folder = write_model(tmp_path / "model", library)
    options = ChatOptions(chat_template=template)
    prompter = dataset.Prompter(hub.ModelSource(folder), options, Budget(None))
    starts = ["bute", "the", " the", "\nthe", "     the", "77", "\n" + PROSE[:20_000].strip()]
    pairs = [(prompt, start) for prompt in ("an attri", "It is ", "It\n", "7") for start in starts]
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    examples = read(records, folder, chat_template=template)
    for (prompt, answer), (ids, labels) in zip(pairs, examples, strict=True):
        before = prompter.encode(prompt)
        assert (ids[: len(before)], set(labels[: len(before)])) == (before, {-1})
        learned = [label for label in labels if label >= 0]
        assert learned == ids[len(before) : len(before) + len(learned)]
        assert learned[-1] == END
        assert library.decode(learned) == answer.replace("_", " " if style == "llama2" else "_")


def test_the_examples_of_a_record_are_counted_as_one(model, tmp_path):
    chats = [turns(*["?", "a"] * number, system="Hush") for number in (1, 2, 1)]
    file = tmp_path / "one-line.json"
    file.write_text(json.dumps([{"messages": chat} for chat in chats]))
    facts = tiercel.data(model, file, chat_template=MOVES_SYSTEM, out=tmp_path / "set")
    assert (facts["records"], facts["target_tokens"]) == (3, 2 * 4)
    tokens = _engine.TokenFile(tmp_path / "set/data.tokens")
    assert (tokens.records, tokens.header.documents) == (3, 4)
    assert tiercel.data(model, [tmp_path / "set"] * 2)["records"] == 6


def test_a_template_is_told_one_date_which_is_noted_only_if_it_asks(read, model, tmp_path):
    template = "{{ day if day is defined else strftime_now('%d %b %Y') }}" + template_of()
    records = [{"messages": turns("Hi", "Ho")}]
    [text] = shown(read(records, chat_template=template, template_arg="now=2021-03-04"))
    assert text.startswith("04 Mar 2021<user>")

    file = write_records(tmp_path / "a.jsonl", records)
    before = str(datetime.now().date())
    notes, _ = prepared(model, file, chat_template=template)
    assert before <= notes.date <= str(datetime.now().date())
    assert prepared(model, file, chat_template=template, template_arg="day=Monday")[0].date == ""
    with pytest.raises(UserError, match="now takes a date"):
        read(records, chat_template=template, template_arg="now=soon")


def test_the_saved_template_prompts_with_the_arguments_of_training(read, model, tmp_path):
    template = "{{ motto }}{{ 'quick' if enable_thinking is false }}" + template_of()
    arguments = {"enable_thinking": False, "motto": "é😀 '%}\n\"{{ 1 }}"}
    records = [{"messages": turns("Hi", "Ho")}]
    [(ids, _)] = read(records, chat_template=template, template_arg=arguments)
    file = write_records(tmp_path / "a.jsonl", records)
    _, files = prepared(model, file, chat_template=template, template_arg=arguments)
    saved, chat = files["chat_template.jinja"], records[0]["messages"]
    assert reference(model, saved, [chat])[0][0] == ids
    assert reference(model, saved, [chat], enable_thinking=True)[0][0] != ids
