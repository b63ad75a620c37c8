"""Records to the documents of a token file."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from tiercel import _engine
from tiercel.dataset.encoder import Document, Encoder
from tiercel.dataset.examples import Boundaries
from tiercel.dataset.extents import width_of
from tiercel.dataset.notes import Notes
from tiercel.dataset.records import (
    Broken,
    ChatRecord,
    IdRecord,
    PairRecord,
    Record,
    TextRecord,
    Unsupported,
)
from tiercel.dataset.rows import SMALL_CHARS, Place
from tiercel.dataset.settings import own_stop_ids
from tiercel.dataset.template_arguments import check_arguments, with_defaults, without_defaults
from tiercel.dataset.template_source import (
    BUILT_IN,
    HOW_TO_GIVE_ONE,
    date_for,
    find_templates,
    template_name,
)
from tiercel.dataset.tokenizer import ModelTokenizer
from tiercel.errors import UserError
from tiercel.files.hub import ModelSource
from tiercel.memory import needs
from tiercel.memory.budget import Budget
from tiercel.options.data import DROPPABLE, DataOptions

if TYPE_CHECKING:
    from tiercel.dataset.chats import Chats

SET_END = "Set eos_token in its tokenizer_config.json."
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
        note_unread: Callable[[str], None],
    ) -> None:
        self._model = model
        self._options = options
        self._writer = writer
        self._notes = notes
        self._budget = budget
        self._warn = warn
        self._note_unread = note_unread
        self._vocabulary = _engine.vocabulary_size(model.folder)
        self._templates = find_templates(model.tokenizer_folder, options.chat_template)
        self._date = date_for(self._templates, options)
        self._no_end = f"{model.name} names no end-of-text token"
        self._encoder: Encoder | None = None

    def add(self, record: Record, place: Place) -> None:
        document = Document(place, len(self._notes.files) - 1)
        if isinstance(record, PairRecord) and self._is_chat(record):
            question = {"role": "user", "content": record.prompt}
            answer = {"role": "assistant", "content": record.completion}
            record = ChatRecord([question, answer], [1], {})
        elif isinstance(record, ChatRecord) and record.beside_pair and not self._templates:
            record = self._bare_pair(record, place)
        if isinstance(record, PairRecord | ChatRecord):
            self._admit_lesson(record, place)
        match record:
            case TextRecord(blocks):
                if self._tokenizer.end_of_text is None:
                    self._warn(f"{self._no_end}, so texts end without one. {SET_END}")
                self._started_encoder().add(document, blocks)
            case PairRecord():
                self._add_pair(record, document)
            case ChatRecord():
                self._add_chat(record, document)
            case IdRecord(ids, is_target):
                self._check_range(ids)
                self.drain()
                self._writer.append(ids, b"" if self._options.train_on == "all" else is_target)
                self._writer.end_document(document.file, place.line, 0 in is_target)
        kind = KIND_NAMES[type(record)]
        self._notes.kinds[kind] = self._notes.kinds.get(kind, 0) + 1

    def _admit_lesson(self, record: PairRecord | ChatRecord, place: Place) -> None:
        if isinstance(record, PairRecord):
            texts = [record.prompt, record.completion]
        else:
            values = (value for message in record.messages for value in message.values())
            texts = [value for value in values if isinstance(value, str)]
        if (chars := sum(map(len, texts))) > SMALL_CHARS:
            self._started_encoder()
            self._budget.admit(needs.lesson(chars * max(map(width_of, texts)), place))

    @property
    def _prompts_with_template(self) -> bool:
        return bool(self._templates) and not self._options.joins_pairs

    def _is_chat(self, pair: PairRecord) -> bool:
        return self._prompts_with_template and not self._chats.is_rendered(pair.prompt)

    def _bare_pair(self, chat: ChatRecord, place: Place) -> PairRecord:
        for part in chat.beside_pair:
            if part not in (self._options.drop or ()):
                option = f"--drop {part}" if part in DROPPABLE else f"--columns {part}="
                raise Unsupported(
                    f"the record's {part} column needs a chat template, and {self._model.name} has "
                    f"none. {HOW_TO_GIVE_ONE} Or train without that column: {option}"
                )
            self._warn_of_drop(part, place)
        return PairRecord(*(message["content"] for message in chat.messages[-2:]))

    def _warn_of_drop(self, kind: str, place: Place) -> None:
        message = f"--drop {kind} left out what the chat template cannot keep, first in"
        self._warn(f"{message} {place}.", message)

    def _add_pair(self, pair: PairRecord, document: Document) -> None:
        prompt, completion = pair.prompt, pair.completion
        learns_all = self._options.train_on == "all"
        if not completion.strip() and not learns_all:
            raise Broken(
                "the completion is empty, which would teach the model to say nothing. Fill it in, "
                "or remove the record."
            )
        stop = self._chats.habits.stop if self._prompts_with_template else ""
        if stop:  # The text is a rendered chat, so it ends as a turn does.
            self._note_use_of_template([stop])
            has_stop = self._chats.markers.last_in(completion.rstrip()) in {
                stop,
                *self._chats.markers.stops,
            }
            completion = completion.rstrip() if has_stop else completion + stop
        elif self._tokenizer.end_of_text is None:
            raise Unsupported(f"{self._no_end}, so it would not learn to stop. {SET_END}")
        begin, seam = len(prompt), None
        if not self._options.joins_pairs:
            begin, seam = self._boundaries.meet(prompt, completion)
        text = prompt + completion
        targets = None if learns_all else [(begin, len(text))]
        document = document._replace(targets=targets, is_whole=True, gets_end=not stop, seam=seam)
        self._started_encoder().add(document, [text])

    def _add_chat(self, chat: ChatRecord, document: Document) -> None:
        if not self._templates and not chat.is_alpaca:
            raise UserError(
                f"{document.place} is a chat, and {self._model.name} has no chat template. "
                f"{HOW_TO_GIVE_ONE}"
            )
        lesson = self._chats.lesson(chat)
        self._note_use_of_template(lesson.stops)
        for key in lesson.unread_keys:
            self._note_unread(f"messages.{key}")
        for kind in sorted(lesson.dropped):
            self._warn_of_drop(kind, document.place)
        document = document._replace(is_whole=True, gets_start=False, gets_end=False)
        for number, (text, targets, seam) in enumerate(lesson.examples):
            example = document._replace(targets=targets, seam=seam, continues_record=number > 0)
            self._started_encoder().add(example, [text])

    def _note_use_of_template(self, stops: list[str]) -> None:
        if self._chats.template.has_read_date:
            self._notes.date = self._date
        for stop in dict.fromkeys(stops):
            if (token := self._chats.markers.ids[stop]) not in self._notes.stop_ids:
                self._notes.stop_ids.append(token)

    def vocabulary_digest(self) -> str:
        return self._tokenizer.digest

    @cached_property
    def _tokenizer(self) -> ModelTokenizer:
        """Loaded for the first text, so that data of token ids needs none."""
        tokenizer = ModelTokenizer(self._model, self._budget)
        self._notes.vocabulary = tokenizer.digest
        if tokenizer.end_of_text is not None:
            self._notes.stop_ids.append(tokenizer.end_of_text)
        return tokenizer

    @cached_property
    def _boundaries(self) -> Boundaries:
        return Boundaries(self._tokenizer)

    @cached_property
    def _chats(self) -> "Chats":
        """Imports Jinja, which other records do without."""
        named = self._tokenizer.named
        self._budget.admit(needs.template())
        from tiercel.dataset.chats import Chats
        from tiercel.dataset.habits import Markers
        from tiercel.dataset.template import ChatTemplate

        if not self._templates:
            self._warn(
                "the model has no chat template, so Alpaca records get the one named alpaca."
            )
        sources = self._templates or {"default": BUILT_IN["alpaca"]}
        arguments = self._options.template_arg or {}
        check_arguments(sources, arguments)
        name = template_name(self._model.name, self._options.chat_template)
        template = ChatTemplate(name, sources, named | arguments, self._date, self._budget)
        markers = Markers(self._tokenizer, own_stop_ids(self._model))
        options = self._options
        chats = Chats(template, markers, self._boundaries, options.train_on, options.drop or ())
        self.note_template(with_defaults(sources, arguments))
        if chats.habits.stop:
            self._notes.stop_ids.insert(0, markers.ids[chats.habits.stop])
        return chats

    @cached_property
    def _has_foreign_tokens(self) -> bool:
        """If not, looking at every id would only cost time."""
        return bool(self._tokenizer.library.get_vocab_size() > self._vocabulary)

    def note_template(self, source: str) -> None:
        """Arguments on which parts of the data differ become no default."""
        known = self._notes.template
        if source and known and source != known:
            source = without_defaults(source)
            if source != without_defaults(known):
                raise UserError(
                    "the data was prepared with different chat templates. Prepare all of it with "
                    "one."
                )
        self._notes.template = source or known

    def _started_encoder(self) -> Encoder:
        if self._encoder is None:
            threads = getattr(self._options, "threads", None) or _engine.default_threads()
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
