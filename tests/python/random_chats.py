"""Seeded chats in which every text has a word that occurs nowhere else."""

import json
import re
from itertools import count

WORD = re.compile(r"zq\d+x")
STARTS = ["", "", "", "", " ", "\n", "\n\n", "  ", "é", ":", "4"]
ENDS = ["", "", ".", "\n", " 😀", ' "so"', "\n\n  <b> & 'c'", " a\\n"]


def words_in(value):
    return set(WORD.findall(value if isinstance(value, str) else json.dumps(value)))


def random_chat(random, system=False, reasoning=False, tools=False):
    """A record of one to three exchanges, with the kinds of part that are asked for."""
    numbers = count()

    def word():
        return f"zq{next(numbers)}x"

    def text():
        return random.choice(STARTS) + word() + random.choice(ENDS)

    def answer(content):
        message = {"role": "assistant", "content": content}
        if not reasoning or random.random() < 0.2:
            return message
        if content and is_inline:
            return message | {"content": f"<think>\n{word()}\n</think>\n\n{content}"}
        return message | dict.fromkeys(["reasoning_content", "thinking"], text())

    def call():
        arguments = form({key: text()})
        function = {"name": name, "arguments": arguments}
        return {"id": f"call{next(numbers):05}", "type": "function", "function": function}

    is_inline, form = random.random() < 0.5, random.choice([dict, json.dumps])
    name, key = word(), word()
    messages = [{"role": "system", "content": text()}] if system else []
    for _ in range(random.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        if tools and random.random() < 0.7:
            calls = [call() for _ in range(random.choice([1, 1, 2]))]
            messages.append(answer(random.choice(["", None, text()])) | {"tool_calls": calls})
            messages += [
                {"role": "tool", "name": name, "tool_call_id": each["id"], "content": text()}
                for each in calls
            ]
        messages.append(answer(text()))
    if not tools or (random.random() < 0.3 and any("tool_calls" in m for m in messages)):
        return {"messages": messages}
    properties = {key: {"type": "string", "description": "A place"}}
    parameters = {"type": "object", "properties": properties, "required": [key]}
    function = {"name": name, "description": word(), "parameters": parameters}
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}
