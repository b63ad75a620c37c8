"""Turns a prompt into tokens as training would, and tokens back into text."""

from tiercel.dataset.records import Broken
from tiercel.dataset.settings import own_stop_ids
from tiercel.dataset.template_source import HOW_TO_GIVE_ONE, date_for, find_templates, template_name
from tiercel.dataset.tokenizer import ModelTokenizer
from tiercel.errors import UserError
from tiercel.files.hub import ModelSource
from tiercel.memory import needs
from tiercel.memory.budget import Budget
from tiercel.options.data import ChatOptions


class Prompter:
    def __init__(self, model: ModelSource, options: ChatOptions, budget: Budget) -> None:
        self._tokenizer = ModelTokenizer(model, budget)
        self._budget = budget
        self._template = None
        stops = {*own_stop_ids(model), self._tokenizer.end_of_text}
        sources = find_templates(model.tokenizer_folder, options.chat_template)
        if sources and not options.joins_pairs:
            budget.admit(needs.template())
            from tiercel.dataset.habits import Habits, Markers
            from tiercel.dataset.template import ChatTemplate

            arguments = options.template_arg or {}
            variables = self._tokenizer.named | arguments
            name = template_name(model.name, options.chat_template)
            date = date_for(sources, options)
            self._template = ChatTemplate(name, sources, variables, date, budget)
            markers = Markers(self._tokenizer, own_stop_ids(model))
            stops.add(markers.ids.get(Habits(self._template, markers, [], {}).stop))
        self.has_template = self._template is not None
        self._is_always_raw = options.joins_pairs
        self.stop_ids = sorted(stop for stop in stops if stop is not None)

    def encode(self, prompt: str, system: str | None = None, raw: bool = False) -> list[int]:
        """The user's turn and the start of the assistant's; or, if raw, text to be continued."""
        template = None if raw else self._template
        if template is None and system is not None:
            remedy = "Leave out --raw." if raw else f"This model has none. {HOW_TO_GIVE_ONE}"
            remedy = "Leave out --chat-template none." if self._is_always_raw else remedy
            raise UserError(f"--system needs a chat template. {remedy}")
        size = len(f"{prompt}{system or ''}".encode(errors="replace"))
        self._budget.admit(needs.unbroken_text(size, "the prompt"))
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": prompt})
        try:
            if template is None:
                return self._tokenizer.with_start(self._tokenizer.encode(prompt))
            return self._tokenizer.encode(template.render(messages, {}, prompting=True))
        except Broken as broken:
            raise UserError(str(broken)) from None

    def decode(self, ids: list[int]) -> str:
        """Without special tokens."""
        return str(self._tokenizer.library.decode(ids, skip_special_tokens=True))
