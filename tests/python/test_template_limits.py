"""Templates that spend time or memory in every way that Jinja offers."""

import gc
import json
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiercel
from tiercel import UserError, _engine
from tiercel.dataset import template_limits
from tiercel.dataset.template import ChatTemplate
from tiercel.dataset.template_limits import Limits
from tiercel.dataset.template_source import BUILT_IN
from tiercel.memory.budget import Budget
from tiny import make_tokenizer, write_model

CHAT = [{"role": "user", "content": "Two?"}, {"role": "assistant", "content": "Four."}]
MEMORY, TIME, DEPTH = "16 MiB of memory", "s of CPU time", "limit of recursion"
FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
ENDLESS = FOR_EVER.replace("BODY", "")


def grown(step, start="'ab'", times=60, name="x"):
    """`n.x` becomes `step`, over and over. No part of it is a constant that compiling folds."""
    start = f"{{% set n = namespace({name}={start}) %}}"
    return f"{start}{{% for i in range({times}) %}}{{% set n.{name} = {step} %}}{{% endfor %}}"


BIG = "{% set big = messages | length * 10**9 %}"
VAST_LIST = grown("[n.x, n.x]")
VAST_COMPARISON = (
    VAST_LIST + "{% set first = n.x %}" + grown("[n.y, n.y]", name="y") + "{{ first == n.y }}"
)
HOSTILE = {
    "nested loops": (ENDLESS, TIME),
    "loops of filters": ("{{ range(99999) | map('center', 9999) | map('list') | max }}", TIME),
    "a loop that allocates nothing": (
        grown("n.x ~ n.x", times=20) + "{% for a in [0] * 999999 if 'bb' in n.x %}{% endfor %}",
        TIME,
    ),
    "a macro that branches": (
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        TIME,
    ),
    "a macro without end": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", DEPTH),
    "a recursive loop": ("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", DEPTH),
    "**": (BIG + "{{ 9 ** big > 0 }}", TIME),
    "squares": (grown("n.x * n.x", "3"), TIME),
    "*": (BIG + "{{ 'a' * big }}", MEMORY),
    "* of a list": (BIG + "{{ [1] * big }}", MEMORY),
    "+": (grown("n.x + n.x"), MEMORY),
    "+ of lists": (grown("n.x + n.x", "[1]"), MEMORY),
    "~": (grown("n.x ~ n.x"), MEMORY),
    "join": (grown("n.x | join(n.x)"), MEMORY),
    "replace": (grown("n.x.replace('a', n.x ~ 'a')"), MEMORY),
    "tojson": (grown("n.x | tojson", "'\"'"), MEMORY),
    "format": (BIG + "{{ '{:{}}'.format('a', big) }}", MEMORY),
    "%": (BIG + "{{ '%*s' % (big, 'a') }}", MEMORY),
    "center": (BIG + "{{ 'a' | center(big) }}", MEMORY),
    "indent": (BIG + "{{ 'a\nb' | indent(big) }}", MEMORY),
    "the indent of tojson": (BIG + "{{ [1] | tojson(indent=big) }}", MEMORY),
    "batch": (BIG + "{{ [1] | batch(big, 0) | list }}", MEMORY),
    "small values": (FOR_EVER.replace("BODY", "{{ b }}"), MEMORY),
    "output": (FOR_EVER.replace("BODY", "word " * 99), MEMORY),
    "a block": ("{% set x %}" + FOR_EVER.replace("BODY", "word " * 99) + "{% endset %}", MEMORY),
    "printing a vast list": (grown("[n.x, n.x]", "'a' * 999") + "{{ n.x }}", MEMORY),
    "a vast message": (grown("[n.x, n.x]", "'a' * 999") + "{{ raise_exception(n.x) }}", MEMORY),
    "a constant": ("{{ 'a' | center(10**9) }}", "64 MiB of memory to compile"),
    "a constant power": ("{{ 9 ** (9 ** 9) > 0 }}", "s of CPU time to compile"),
}


def render(source, chat=CHAT):
    return ChatTemplate("the template T", {"default": source}, {}, "", Budget(None)).render(
        chat, {}
    )


@pytest.fixture
def little_time(monkeypatch):
    """test_limits.py waits for the real limits."""
    monkeypatch.setattr(template_limits, "RENDERING", Limits(0.2, 16))
    monkeypatch.setattr(template_limits, "COMPILING", Limits(0.2, 64))
    monkeypatch.setattr(template_limits, "SECONDS_PER_CHAR", 0)
    monkeypatch.setattr(template_limits, "SECONDS_PER_VALUE", 0)


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_template_is_refused_by_name_and_limit(kind, request):
    source, limit = HOSTILE[kind]
    if TIME in limit:
        request.getfixturevalue("little_time")
    with pytest.raises(UserError, match=f"^the template T .*{limit}.*another --chat-template"):
        render(source)
    assert gc.isenabled()
    assert render("{{ messages[1].content }}") == "Four."


@pytest.mark.parametrize("kind", ["+", "small values", "printing a vast list"])
def test_python_s_own_count_of_the_memory_stays_within_the_limit(kind):
    template = ChatTemplate("T", {"default": HOSTILE[kind][0]}, {}, "", Budget(None))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=MEMORY):
            template.render(CHAT, {})
        assert 4 << 20 < tracemalloc.get_traced_memory()[1] < 17 << 20
    finally:
        tracemalloc.stop()


def test_each_thread_has_limits_of_its_own(little_time):
    with ThreadPoolExecutor(3) as pool:
        endless, greedy = (pool.submit(render, text) for text in (ENDLESS, HOSTILE["~"][0]))
        while not endless.done():
            assert pool.submit(render, "{{ messages | length }}").result() == "2"
            assert len(bytes(100 << 20)) == 100 << 20
    assert TIME in str(endless.exception()) and MEMORY in str(greedy.exception())


def test_time_without_a_core_and_memory_that_was_given_back_do_not_count():
    assert _engine.call_within(lambda: time.sleep(0.5) or 7, 0.1, 1 << 20, "") == 7
    assert render("{% for a in range(999) %}{{ ('a' * (10**5 + a))[0] }}{% endfor %}") == "a" * 999


def test_the_limits_grow_with_the_chat(little_time, monkeypatch):
    text = "word " * 8_000_000
    chat = [CHAT[0], {"role": "assistant", "content": text}]
    monkeypatch.setattr(template_limits, "SECONDS_PER_CHAR", 1e-6)
    assert render(BUILT_IN["chatml"], chat).endswith(f"assistant\n{text}<|im_end|>\n")
    chat[1]["content"] = text[:500_000]
    with pytest.raises(UserError, match="31 MiB of memory for a chat of this size"):
        render(f"{{% if messages[1] %}}{HOSTILE['~'][0]}{{% endif %}}", chat)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), make_tokenizer("gpt2"))
    (folder / "chats.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n" * 1000)
    return folder


def test_no_command_skips_or_misses_the_limit(model, tmp_path):
    (file := tmp_path / "greedy.jinja").write_text(HOSTILE["~"][0])
    (later := tmp_path / "later.jinja").write_text(
        f"{{% if messages[0].content == 'Two?' %}}{HOSTILE['~'][0]}{{% endif %}}{BUILT_IN['plain']}"
    )
    for template in (file, later):
        with pytest.raises(UserError, match=f"line 1: the chat template {template} .*{MEMORY}"):
            tiercel.data(model, model / "chats.jsonl", chat_template=template, skip_broken=True)
        with pytest.raises(UserError, match=f"^the chat template {template} .*{MEMORY}"):
            tiercel.generate(model, "Two?", chat_template=template)


def test_an_operation_that_nothing_can_stop_ends_the_process_with_the_reason():
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_CPU, (20, 20))\n"
        "from tiercel.dataset import template, template_limits as limits\n"
        "limits.RENDERING = limits.Limits(0.1, 16)\n"
        "from tiercel.memory.budget import Budget\n"
        "template.ChatTemplate('T', {'default': sys.argv[1]}, {}, '', Budget(None)).render([], {})"
    )
    command = [sys.executable, "-c", program, VAST_COMPARISON]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("error: T is stuck in one operation, past its limit of CPU")
