"""Records to the documents of a token file."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tiercel import _engine
from tiercel.budget import Budget
from tiercel.dataset.encoder import Document, Encoder
from tiercel.dataset.notes import Notes
from tiercel.dataset.records import (
    Broken,
    ChatRecord,
    IdRecord,
    PairRecord,
    Record,
    Span,
    TextRecord,
)
from tiercel.dataset.rows import Place
from tiercel.dataset.template_source import BUILT_IN, HOW_TO_GIVE_ONE, find_templates
from tiercel.dataset.tokenizer import ModelTokenizer
from tiercel.errors import UserError
from tiercel.hub import ModelSource
from tiercel.options.data import DataOptions

if TYPE_CHECKING:
    from tiercel.dataset.template import ChatTemplate

KIND_NAMES = {TextRecord: "text", PairRecord: "completion", ChatRecord: "chat", IdRecord: "ids"}


class Documents:
    """A record is taken to come from the last of the files that `notes` lists."""

    def __init__(
        self,
        model: ModelSource,
        options: DataOptions,
        writer: _engine.TokenFileWriter,
        notes: Notes,
        budget: Budget,
        warn: Callable[..., None],
    ) -> None:
        self._model = model
        self._options = options
        self._writer = writer
        self._notes = notes
        self._budget = budget
        self._warn = warn
        self._vocabulary = _engine.vocabulary_size(model.folder)
        self._templates = find_templates(model.tokenizer_folder, options.chat_template)
        self._encoder: Encoder | None = None

    def add(self, record: Record, place: Place) -> None:
        document = partial(Document, place, len(self._notes.files) - 1)
        match record:
            case TextRecord(blocks):
                self._started_encoder().add(document(), blocks)
            case PairRecord(prompt, completion):
                text = prompt + completion
                targets = None if self._options.train_on == "all" else [(len(prompt), len(text))]
                if not completion:
                    self._warn(f"{place}: the completion is empty.", "no completion")
                self._started_encoder().add(document(targets, is_whole=True), [text])
            case ChatRecord():
                text, targets = self._render(record, place)
                encoder = self._started_encoder()
                encoder.add(document(targets, is_whole=True, is_framed=False), [text])
            case IdRecord(ids, is_target):
                self._check_range(ids)
                self.drain()
                self._writer.append(ids, b"" if self._options.train_on == "all" else is_target)
                self._writer.end_document(len(self._notes.files) - 1, place.line, 0 in is_target)
        kind = KIND_NAMES[type(record)]
        self._notes.kinds[kind] = self._notes.kinds.get(kind, 0) + 1

    def _render(self, chat: ChatRecord, place: Place) -> tuple[str, list[Span] | None]:
        from tiercel.dataset.chats import render_chat

        if not self._templates and not chat.is_alpaca:
            raise UserError(
                f"{place} is a chat, and {self._model.name} has no chat template. {HOW_TO_GIVE_ONE}"
            )
        return render_chat(
            self._template,
            chat,
            self._options.train_on,
            lambda message: self._warn(f"{place}: {message}", message),
        )

    def vocabulary_digest(self) -> str:
        return self._tokenizer.digest

    @cached_property
    def _tokenizer(self) -> ModelTokenizer:
        """Loaded for the first text, so that data of token ids needs none."""
        tokenizer = ModelTokenizer(self._model, self._budget)
        self._notes.vocabulary = tokenizer.digest
        if tokenizer.end_of_text is not None:
            self._notes.stop_ids.append(tokenizer.end_of_text)
        else:
            self._warn(
                f"{self._model.name} names no end-of-text token, so records end without one. To "
                "add it, set eos_token in tokenizer_config.json."
            )
        return tokenizer

    @cached_property
    def _template(self) -> "ChatTemplate":
        from tiercel.dataset.template import ChatTemplate

        if not self._templates:
            self._warn(
                "the model has no chat template, so Alpaca records get the one named alpaca."
            )
        sources = self._templates or {"default": BUILT_IN["alpaca"]}
        arguments = self._options.template_arg or {}
        template = ChatTemplate(sources, self._tokenizer, arguments)
        for name in arguments:
            if name not in template.source + template.tool_source:
                self._warn(f"the chat template does not use --template-arg {name}.")
        self.note_template(template.source)
        if template.stop_id is not None:
            self._notes.stop_ids.insert(0, template.stop_id)
        return template

    @cached_property
    def _has_foreign_tokens(self) -> bool:
        """If not, looking at every id would only cost time."""
        return bool(self._tokenizer.library.get_vocab_size() > self._vocabulary)

    def note_template(self, source: str) -> None:
        if source and self._notes.template not in ("", source):
            raise UserError(
                "the data was prepared with different chat templates. Prepare all of it with one."
            )
        self._notes.template = source or self._notes.template

    def _started_encoder(self) -> Encoder:
        if self._encoder is None:
            threads = getattr(self._options, "threads", None) or _engine.usable_cores()
            self._encoder = Encoder(
                self._tokenizer, self._budget, threads, self._append, self._writer.end_document
            )
        return self._encoder

    def drain(self) -> None:
        if self._encoder is not None:
            self._encoder.drain()

    def close(self) -> None:
        if self._encoder is not None:
            self._encoder.close()

    def _append(self, ids: list[int], is_target: bytes, place: Place) -> None:
        try:
            if self._has_foreign_tokens:
                self._check_range(ids)
        except Broken as broken:  # Too late to skip: a part of the record may be written.
            raise UserError(f"{place}: {broken}") from None
        self._writer.append(ids, is_target)

    def _check_range(self, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary:
            stray = next(token for token in ids if not 0 <= token < self._vocabulary)
            raise Broken(
                f"token id {stray} is out of range: the model's vocab_size is {self._vocabulary}. "
                "Use the tokenizer that belongs to the model."
            )
