"""Random chats under every real template that TRL ships, beside what transformers makes of them."""

import json
import re
from collections import Counter
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path
from random import Random

import pytest
from tokenizers import Tokenizer, decoders

from random_chats import random_chat, words_in
from tiercel import UserError
from tiny import make_tokenizer, read_examples, write_model, write_records

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {file.stem: file.read_text() for file in sorted(FOLDER.glob("*.jinja"))}
TAG = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]{3,}\]")
# What the generation_config.json of such models lists. A template has those that it mentions.
STOPS = """<|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|return|> <|call|> <end_of_turn> <turn|>
<|tool_response> <|END_OF_TURN_TOKEN|> <｜end▁of▁sentence｜> <end_of_utterance> </assistant>
<|content_model_end_sampling|>""".split()  # noqa: RUF001, SIM905
STOPS_OF_FAMILY = {"glm": ["<|user|>", "<|observation|>"], "phi": ["<|end|>"]}
KINDS = ("system", "reasoning", "tools")
BASES = [make_tokenizer(style) for style in ("gpt2", "llama3")]


class Model:
    """A tokenizer that has a template's special tokens, as Tiercel and transformers read it."""

    def __init__(self, folder, name, random):
        from transformers import PreTrainedTokenizerFast

        self.folder = folder
        template = TEMPLATES[name]
        stops = ["</s>", *(stop for stop in STOPS if stop in template)]
        stops += next((own for key, own in STOPS_OF_FAMILY.items() if name.startswith(key)), [])
        self.library = Tokenizer.from_str(random.choice(BASES).to_str())
        self.library.add_special_tokens(sorted({*TAG.findall(template), *stops}))
        self.library.decoder = decoders.ByteLevel()
        self.stops = [self.library.token_to_id(stop) for stop in stops]
        config = json.loads((write_model(folder, self.library) / "config.json").read_text())
        config |= {"vocab_size": self.library.get_vocab_size(), "eos_token_id": self.stops}
        named = {"bos_token": "<s>", "eos_token": "</s>"}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer_config.json").write_text(json.dumps(named))
        (folder / "chat_template.jinja").write_text(template)
        self.reference = PreTrainedTokenizerFast(
            tokenizer_object=self.library, chat_template=template, **named
        )

    def render(self, messages, record, prompting):
        from transformers.utils.chat_template_utils import _compile_jinja_template

        given = {"tools": record.get("tools"), "add_generation_prompt": prompting}
        given |= record["chat_template_kwargs"]
        try:
            if all(message.get("content", "") is not None for message in messages):
                return self.reference.apply_chat_template(messages, tokenize=False, **given)
            # That removes a content of null, without which DeepSeek's templates write no call.
            template = _compile_jinja_template(self.reference.chat_template)
            return template.render(messages=messages, **given, **self.reference.special_tokens_map)
        except Exception:
            return ""

    def encode(self, text):
        return self.reference(text, add_special_tokens=False)["input_ids"]

    def decode(self, ids):
        return self.library.decode(ids, skip_special_tokens=False)

    def read(self, record, **options):
        file = write_records(self.folder / "chat.jsonl", [record])
        return read_examples(self.folder, file, **options)


def spellings(messages):
    """The same chat in each form in which a server may hand it to a template."""

    def spell_call(call, form):
        given = call["function"]["arguments"]
        arguments = form(json.loads(given) if isinstance(given, str) else given) if form else given
        return call | {"function": call["function"] | {"arguments": arguments}}

    def spell(message, silence, form, is_listed):
        if "tool_calls" in message:
            calls = [spell_call(call, form) for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
            if not message["content"]:
                message = {
                    key: value for key, value in message.items() if value is not None
                } | silence
        if is_listed and message.get("content") is not None:
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    silences = [{}, {"content": ""}, {"content": None}]
    forms = [None, dict, lambda value: json.dumps(value, ensure_ascii=False)]
    seen = []
    for is_listed, silence, form in product([False, True], silences, forms):
        if (chat := [spell(message, silence, form, is_listed) for message in messages]) not in seen:
            seen.append(chat)
            yield chat


def answers_of(messages):
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def runs_of_targets(examples):
    """Each with all the tokens before it."""
    for ids, labels in examples:
        begin = 0
        for is_target, run in groupby(labels, key=lambda label: label >= 0):
            end = begin + len(list(run))
            if is_target:
                yield ids[:begin], ids[begin:end]
            begin = end


def context_words(record, index):
    """What a prompt must hold: the tools, the system prompt, and all since the last answer."""
    messages = record["messages"][:index]
    since = max(answers_of(messages), default=-1) + 1
    needed = [m for n, m in enumerate(messages) if n >= since or m["role"] == "system"]
    return words_in([record.get("tools"), [message["content"] for message in needed]])


def check_examples(model, record, examples):
    messages = record["messages"]
    runs = list(runs_of_targets(examples))
    assert len(runs) == len(answers_of(messages))
    for index, (before, targets) in zip(answers_of(messages), runs, strict=True):
        prompts = ((c, model.render(c[:index], record, True)) for c in spellings(messages))
        matches = ((chat, prompt) for chat, prompt in prompts if model.encode(prompt) == before)
        chat, prompt = next(matches, (None, None))
        assert chat, f"no generation prompt is {model.decode(before)!r}"
        assert context_words(record, index) <= words_in(prompt)

        learned = model.decode(targets)
        assert words_in(learned) == words_in(messages[index])
        assert [token in model.stops for token in targets] == [False] * (len(targets) - 1) + [True]
        assert '\\"zq' not in learned
        assert not leaves_reasoning_open(prompt + learned)
        # Beside its reasoning and its stop token, it is a stretch of what the template writes.
        said = re.split(r"</think>|<channel\|>", model.decode(targets[:-1]))[-1]
        written = (model.render(c[: index + 1], record, False) for c in spellings(messages))
        assert any(said.strip() in text for text in written)
        closed = model.render(chat[: index + 1], record, False)
        if is_plain(record) and closed.startswith(prompt) and not leaves_reasoning_open(closed):
            assert (closed + model.decode(targets[-1:])).startswith(prompt + learned)


def leaves_reasoning_open(text):
    return text.rfind("<think>") > text.rfind("</think>")


def is_plain(record):
    return not any("tool_calls" in m or "think" in json.dumps(m) for m in record["messages"])


def is_plainly_learnable(model, record):
    """Whether, in some spelling, each answer simply extends its prompt, with nothing lost."""

    def is_kept(chat, index):
        prompt = model.render(chat[:index], record, True)
        closed = model.render(chat[: index + 1], record, False)
        answer = closed[len(prompt) :]
        before_last_word = answer[: answer.rfind("zq")]
        is_past_reasoning = prompt.rstrip().endswith(("</think>", "<channel|>"))
        return (
            closed.startswith(prompt)
            and context_words(record, index) <= words_in(prompt)
            and words_in(chat[index]) <= words_in(answer)
            and '\\"zq' not in answer
            and not (is_past_reasoning and "<think>" in answer)
            and set(model.stops).isdisjoint(model.encode(before_last_word))
        )

    chats = spellings(record["messages"])
    return any(all(is_kept(chat, index) for index in answers_of(chat)) for chat in chats)


def try_template(folder, name, seed):
    """Counts the chats by what they have and by what became of them."""
    random = Random(f"{name} {seed}")
    model = Model(folder, name, random)
    counts = Counter()
    for kinds in [(), *((kind,) for kind in KINDS), random.sample(KINDS, random.randint(2, 3))]:
        record = random_chat(random, **dict.fromkeys(kinds, True))
        switches = [{}, {}, {"enable_thinking": True, "thinking": True}, {"enable_thinking": False}]
        record["chat_template_kwargs"] = random.choice(switches)
        label = "several" if len(kinds) > 1 else "".join(kinds) or "plain"
        try:
            examples = model.read(record, skip_broken=True)
        except UserError as refusal:
            named = re.search(
                r"chat\.jsonl, line 1: the chat template .* --drop (\w+)", str(refusal)
            )
            assert named and named[1] in kinds, (refusal, record)
            assert not is_plainly_learnable(model, record), (refusal, record)
            assert any(max(labels) >= 0 for _, labels in model.read(record, drop=kinds))
            counts[label, "refused"] += 1
        else:
            check_examples(model, record, examples)
            counts[label, "learned"] += 1
    return counts


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_follows_its_generation_prompt_or_the_lost_part_is_named(tmp_path, name):
    assert try_template(tmp_path, name, seed=0)["plain", "learned"] == 1
