"""From the keys and values of a row to a record, with nothing lost."""

import json
import random
import re
import shlex
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiercel
from tiercel import UserError, cli
from tiercel.dataset.columns import Columns
from tiercel.dataset.fields import record_of
from tiercel.dataset.records import Broken, PairRecord, Unsupported
from tiercel.options.data import DataOptions
from tiny import make_tokenizer, write_model, write_records

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{{ 'assistant:' if add_generation_prompt }}"
TIDE = {"name": "tide", "arguments": {"port": "Hull"}}
MOON = {"name": "moon", "arguments": {}}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def wrapped(*functions):
    return [{"type": "function", "function": function} for function in functions]


def read(row, **options):
    chosen = DataOptions.read(options)
    return record_of(row, Columns(chosen.columns or {}), chosen)


def chat(*messages, **options):
    return read({"messages": list(messages)}, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), make_tokenizer("gpt2"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def learned(model, file, **options):
    examples = tiercel.data(model, file, show=9, **options)["examples"]
    return [s["text"] for example in examples for s in example["stretches"] if s["target"]]


def test_roles_are_those_that_every_template_knows():
    spellings = ["Developer", "human.", "\uff21\uff29", "ipython", "tool_response", "gpt"]
    record = chat(*({"from": role, "value": "x"} for role in spellings))
    roles = [message["role"] for message in record.messages]
    assert roles == ["system", "user", "assistant", "tool", "tool", "assistant"]
    assert record.answers == [2, 5]


SWITCHES = ["loss", "train", "training", "loss_mask", "loss_weight", "weight", "Weight"]
OFF, ON = [False, 0, 0.0, "0", "False", "no"], [True, 1, 1.0, "1", "true"]


def flags(is_on):
    return st.one_of(
        st.tuples(st.sampled_from(SWITCHES), st.sampled_from(ON if is_on else OFF)),
        st.tuples(st.just("masked"), st.sampled_from(OFF if is_on else ON)),
    ).map(lambda flag: (is_on, dict([flag])))


@settings(max_examples=60)
@given(st.lists(st.booleans().flatmap(flags), min_size=1, max_size=4), st.booleans())
def test_an_answer_is_learned_unless_a_flag_forbids_it(marks, on_parts):
    def answer(flag):
        return (
            assistant([{"type": "text", "text": "a", **flag}])
            if on_parts
            else assistant("a", **flag)
        )

    record = chat(*(turn for _, flag in marks for turn in (user("q", weight=0), answer(flag))))
    assert record.messages == [user("q"), assistant("a")] * len(marks)
    assert record.answers == [2 * n + 1 for n, (is_on, _) in enumerate(marks) if is_on]
    assert list(record.forbidden) == [2 * n + 1 for n, (is_on, _) in enumerate(marks) if not is_on]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user("q"), assistant("a", weight=0.5)], "message 2 has weight 0.5"),
        ([user("q"), assistant("a", loss_mask=[0, 1])], "message 2 has loss_mask"),
        ([user("q"), assistant("a", train_detail=[{"train": False}])], "train_detail"),
        ([user("q"), assistant([{"text": "a", "weight": 0}, {"text": "b"}])], "only some parts"),
        ([user("q", train=True), assistant("a")], "--train-on all"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(messages, cause):
    with pytest.raises(Unsupported, match=cause):
        chat(*messages)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Which?"), assistant("A hobby.")], "Images": ["wing.png"]},
        {"prompt": [user("Which?")], "completion": "A hobby.", "audio_path": "call.wav"},
        {"messages": [user("Which?", images=["aGk="]), assistant("A hobby.")]},
        {"messages": [user([{"type": "image"}, {"text": "Which?"}]), assistant("A hobby.")]},
        {"messages": [user(["Which?", {"type": "input_audio"}]), assistant("A hobby.")]},
        {"messages": [user([{"video": "a.mp4"}, {"text": "Which?"}]), assistant("A hobby.")]},
    ],
)
def test_media_are_refused_unless_dropped(tmp_path, model, row):
    file = write_records(tmp_path / "a.jsonl", [{"text": "sound", "image": "x"}, row])
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: .*(mage|audio|video).*--drop media"):
        tiercel.data(model, file, skip_broken=True)
    assert read(row, drop="media").messages == [user("Which?"), assistant("A hobby.")]


def test_an_empty_list_of_media_is_none():
    assert read({"messages": [user("q"), assistant("a")], "images": [], "video": None}).answers


EARLIER = [user("Name one."), assistant("A saker."), user("Another?")]
GOOD, BAD = assistant("A lanner."), assistant("A heron.")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": EARLIER, "chosen": [GOOD], "rejected": [BAD]},
        {"conversations": EARLIER, "chosen": GOOD, "rejected": BAD},
        {"chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]},
        {"prompt": "Another?", "chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]},
        {"prompt": EARLIER, "chosen": [*EARLIER, GOOD], "rejected": [BAD], "messages": EARLIER},
        {"system": "Hm.", "Question ": "Another?", "chosen": "A lanner.", "rejected": "No."},
        {"instruction": "Another?", "chosen": "A lanner.", "rejected": "No.", "output": "No."},
    ],
)
def test_a_pair_is_refused_with_a_remedy_that_learns_the_chosen_answer(tmp_path, model, row):
    file = write_records(tmp_path / "a.jsonl", [row])
    with pytest.raises(UserError, match="line 1: this is preference data") as refusal:
        tiercel.data(model, file, skip_broken=True)
    [columns] = shlex.split(re.search("--columns (.*)", str(refusal.value))[1])
    assert learned(model, file, columns=columns) == ["A lanner.</s>"]


@pytest.mark.parametrize(("good", "bad"), [(True, False), ("TRUE", "FALSE"), (1, 0)])
def test_an_answer_that_is_labelled_bad_is_never_learned(tmp_path, model, good, bad):
    rows = [
        {"messages": [*EARLIER, GOOD], "label": good},
        {"prompt": EARLIER, "completion": [BAD], "label": bad},
    ]
    file = write_records(tmp_path / "a.jsonl", rows)
    with pytest.raises(UserError, match=r"line 2: this is preference data.*--skip-broken"):
        tiercel.data(model, file)
    assert learned(model, file, skip_broken=True) == ["A lanner.</s>"]
    assert learned(model, file, columns="label=")[-1] == "A heron.</s>"


def test_a_weight_of_the_whole_record_is_honoured_or_refused():
    row = {"prompt": "q", "completion": "a"}
    assert read(row | {"weight": 1}) == read(row | {"weight": 3}, columns="weight=") == read(row)
    assert read(row | {"loss": 2.31}) == read(row)
    for flag in ({"sample_weight": "0"}, {"train": False}):
        with pytest.raises(Broken, match="not to be learned"):
            read(row | flag)
    with pytest.raises(Unsupported, match="weight 3"):
        read(row | {"weight": 3})


def test_context_and_system_prompts_are_read():
    passage = "The mews is behind the east barn."
    row = {"prompt": "Where?", "response": "East.", "context": passage}
    assert read(row) == PairRecord(f"{passage}\n\nWhere?", "East.")
    assert read(row | {"prompt": f"{passage} Where?"}).prompt == f"{passage} Where?"
    assert read(row | {"System Prompt": "Be terse.", "history": [["Hi", "Ho"]]}).messages == [
        {"role": "system", "content": "Be terse."},
        *(user("Hi"), assistant("Ho"), user(f"{passage}\n\nWhere?"), assistant("East.")),
    ]
    alpaca = {"instruction": "Where?", "input": "Now.", "context": passage, "output": 0.25}
    assert read(alpaca).messages == [user(f"Where?\n\nNow.\n\n{passage}"), assistant("0.25")]
    both = {"system": "One.", "messages": [{"role": "system", "content": "Two."}, user("q")]}
    assert read(both).messages[0]["content"] == "One.\n\nTwo."


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_messages_in_a_cell_are_a_chat(spell):
    row = {"prompt": EARLIER, "completion": [GOOD]}
    record = read({name: spell(value) for name, value in row.items()})
    assert (record.messages, record.answers) == ([*EARLIER, GOOD], [3])
    with pytest.raises(Broken, match="prompt is text, and not JSON"):
        read({"prompt": spell(EARLIER)[:-9], "completion": "a"})
    for answer in ([{"role": "falconer", "content": "Ann"}], EARLIER):
        assert read({"prompt": "JSON?", "completion": spell(answer)}).completion == spell(answer)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("q"), assistant("a", reasoning="Hm.")]},
        {"messages": [user("q"), assistant([{"type": "thinking", "thinking": "Hm."}, "a"])]},
        {
            "messages": [
                user("q"),
                assistant([{"type": "reasoning", "value": "Hm."}, {"value": "a"}]),
            ]
        },
        {"prompt": "q", "reasoning": "Hm.", "response": "a"},
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(row):
    assert read(row).messages[1] == assistant("a", reasoning_content="Hm.", thinking="Hm.")


@pytest.mark.parametrize(
    "turns",
    [
        [assistant("", tool_calls=[TIDE, json.dumps(MOON)])],
        [assistant("", tool_calls=json.dumps(wrapped(TIDE, {"name": "moon"})))],
        [{"from": "function_call", "value": json.dumps([TIDE, MOON])}],
        [{"role": "tool_call", "content": json.dumps(call)} for call in (TIDE, MOON)],
        [
            assistant(
                [
                    {"type": "tool_use", "name": c["name"], "input": c["arguments"]}
                    for c in (TIDE, MOON)
                ]
            )
        ],
    ],
)
def test_calls_have_one_form(turns):
    record = chat(user("q"), *turns)
    assert record.messages[1:] == [assistant("", tool_calls=wrapped(TIDE, MOON))]
    assert record.answers == [1]


def test_the_results_of_tools_are_kept_whole():
    hits = [{"title": "Tides", "text": "High at six."}]
    assert chat({"role": "tool", "content": hits}).messages[0]["content"] == hits
    result = {"type": "tool_result", "tool_use_id": "a1", "content": [{"text": "High."}]}
    assert chat(user([result, {"type": "text", "text": "So?"}])).messages == [
        {"role": "tool", "tool_call_id": "a1", "content": "High."},
        user("So?"),
    ]


def test_tools_are_wrapped_as_transformers_describes_a_function():
    from transformers.utils import get_json_schema

    def tide(port: str):
        """When the water is high.

        Args:
            port: Its name.
        """

    described = get_json_schema(tide)
    bare = described["function"]
    for tools in ([described], [bare], json.dumps([bare]), [json.dumps(bare)], bare):
        variables = read({"messages": [user("q")], "tools": tools}).variables
        assert json.dumps(variables) == json.dumps({"tools": [described]})


def test_a_row_of_any_shape_is_read_or_refused():
    keys = ["role", "content", "type", "text", "name", "function", "arguments", "tool_calls"]
    keys += ["function_call", "reasoning", "weight", "tools", "image", "tool_use", "value"]
    leaves = [None, "", "a", 0, 1, 2.5, float("nan"), True, "[]", "{}", json.dumps(GOOD), TIDE]
    leaves += ["text", "tool_use", "tool_result", "thinking", "function"]
    extras = ["system", "tools", "history", "context", "reasoning", "label", "weight", "input"]
    chance = random.Random(0)

    def some(names, depth):
        return {name: value(depth) for name in chance.sample(names, chance.randrange(3))}

    def message(depth):
        role = chance.choice(["user", "assistant", "tool", "system", "tool_call"])
        return {"role": role, "content": value(depth)} | some(keys, depth)

    def value(depth):
        match chance.randrange(6) if depth else 5:
            case 0:
                return [value(depth - 1) for _ in range(chance.randrange(3))]
            case 1:
                return {"type": chance.choice(leaves)} | some(keys, depth - 1)
            case 2:
                return [message(depth - 1)]
        return chance.choice(leaves)

    outcomes = Counter()
    for _ in range(10_000):
        sides = chance.choice([("prompt", "completion"), ("instruction", "output"), ("messages",)])
        row = {side: chance.choice([value(2), [message(2), message(2)]]) for side in sides}
        try:
            outcomes[type(read(row | some(extras, 2))).__name__] += 1
        except (Broken, Unsupported) as refusal:
            outcomes[type(refusal).__name__] += 1
    assert outcomes.keys() == {"ChatRecord", "PairRecord", "Broken", "Unsupported"}


def test_columns_that_are_not_read_are_listed(tmp_path, model, capsys):
    rows = [{"id": 1, "prompt": "q", "completion": "a", "blank": ""}]
    rows += [{"prompt": "q", "completion": "a", "label": "birds", "hint": "h"}]
    file = write_records(tmp_path / "a.jsonl", rows)
    assert cli.main(["data", str(model), str(file)]) == 0
    assert "Not read   'id', 'hint', 'label'" in capsys.readouterr().out
    tiercel.train(model, file, out=tmp_path / "out", from_scratch=True, steps=1, threads=1)
    assert "Not read 'id', 'hint', 'label'" in capsys.readouterr().err


def test_a_named_column_that_is_empty_gives_way_to_no_other():
    row = {"q": "Why?", "a": None, "text": "other"}
    with pytest.raises(Broken, match="a is null"):
        read(row, columns="prompt=q,completion=a")


def test_a_character_of_several_tokens_is_shown_whole(tmp_path, model):
    file = write_records(tmp_path / "a.jsonl", [{"text": "隼と鷲"}])
    [example] = tiercel.data(model, file, show=1, goldfish=2, goldfish_context=1)["examples"]
    assert "".join(stretch["text"] for stretch in example["stretches"]) == "隼と鷲</s>"


def test_an_answer_beside_a_chat_is_learned_if_the_chat_awaits_one(model, tmp_path):
    answered = [user("1?"), assistant("one")]
    file = write_records(
        tmp_path / "a.jsonl",
        [
            {"messages": [*answered, user("2?")], "response": "two"},
            {"messages": answered, "completion": "uno"},
        ],
    )
    assert learned(model, file) == ["two</s>", "one</s>"]
    assert tiercel.data(model, file)["unread_columns"] == ["completion"]


def test_keys_of_messages_that_the_template_leaves_out_are_listed(model, tmp_path):
    messages = [user("1?", name="Ann", files=["a"], mood=None), assistant("one", thought="Hm")]
    file = write_records(tmp_path / "a.jsonl", [{"messages": messages}])
    listed = ["messages.name", "messages.files", "messages.thought"]
    assert tiercel.data(model, file)["unread_columns"] == listed
    with_names = TEMPLATE.replace("m.role", "m.name or m.role")
    assert tiercel.data(model, file, chat_template=with_names)["unread_columns"] == listed[1:]


@pytest.mark.parametrize("flag", ["masked", "skip_loss"])
def test_a_flag_may_forbid_by_being_true(flag):
    assert chat(user("1?"), assistant("two", **{flag: True})).answers == []
    pair = {"prompt": "1?", "completion": "two"}
    assert read(pair | {flag: False}) == PairRecord("1?", "two")
    with pytest.raises(Broken, match=f"{flag} True, so it is not to be learned"):
        read(pair | {flag: True})


def test_a_mask_that_could_mean_either_is_refused():
    with pytest.raises(Unsupported, match="message 2 has a mask"):
        chat(user("1?"), assistant("two", mask=1))


def test_the_remedy_for_openais_preference_data_keeps_its_tools():
    request = {"messages": [user("Tide?")], "tools": wrapped({"name": "tide"})}
    row = {"input": request, "preferred_output": [assistant("Low")]}
    row["non_preferred_output"] = [assistant("No idea")]
    with pytest.raises(Unsupported) as refusal:
        read(row)
    record = read(row, columns=str(refusal.value).rpartition("--columns ")[2])
    assert record.messages == [user("Tide?"), assistant("Low")]
    assert record.variables == {"tools": request["tools"]}
