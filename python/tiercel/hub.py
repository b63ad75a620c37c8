"""Finds a model, or an adapter and its base model, in a folder or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

from tiercel import _engine
from tiercel.budget import MIB, Budget
from tiercel.errors import UserError
from tiercel.outputs import finish_save

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
XET_BYTES = 8 * 2**30  # An allowance for the buffers of the hub's fast downloader.
CLIENT_BYTES = 64 * MIB
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


@dataclass(frozen=True)
class ModelSource:
    """A folder with a model's configuration and tokenizer. A hub model's weights come later."""

    folder: Path
    hub_name: str | None = None
    hub_files: tuple[str, ...] = ()
    adapter: Path | None = None
    """The peft folder that the user named. All else is then of its base model, whose folder may be
    the same."""

    @property
    def name(self) -> str:
        return self.hub_name or str(self.folder)

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter may have been trained with another chat template than its base model's."""
        if self.adapter is not None and (self.adapter / "tokenizer.json").exists():
            return self.adapter
        return self.folder

    def fetch_weights(self) -> None:
        """Downloads the weights that transformers would load, and no other copy of them."""
        if self.hub_name is None:
            return
        with _hub_errors(self.hub_name):
            if WEIGHTS in self.hub_files:
                self.fetch(WEIGHTS)
            elif SHARD_INDEX in self.hub_files:
                index = json.loads(self.fetch(SHARD_INDEX).read_bytes())
                for shard in sorted(set(index["weight_map"].values())):
                    self.fetch(shard)
            else:
                raise UserError(
                    f"found no {WEIGHTS} for {self.hub_name}. If you are offline, connect once to "
                    "download it. If the model has only other formats, load it in transformers, "
                    "call save_pretrained(FOLDER), and give that folder."
                )

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        assert self.hub_name is not None
        # The folder is named after its commit, which keeps all files of one revision.
        return Path(hf_hub_download(self.hub_name, file, revision=self.folder.name))


def find_model(name: str, budget: Budget, base: str | None = None) -> ModelSource:
    """If `name` is an adapter, `base` replaces the model that it names."""
    found = _find_folder(name, budget)
    if ADAPTER_CONFIG not in found.hub_files and not os.path.lexists(found.folder / ADAPTER_CONFIG):
        return found
    with _hub_errors(name) if found.hub_name else nullcontext():
        for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            if file in found.hub_files:
                found.fetch(file)
    if base:
        source = _find_folder(base, budget)
    else:
        source = found if _is_its_own_base(found) else _find_base(found.folder, budget)
    return replace(source, adapter=found.folder)


def _is_its_own_base(adapter: ModelSource) -> bool:
    """transformers takes the weights beside an adapter from a folder, but never from the hub."""
    if adapter.hub_name is not None or not (adapter.folder / "config.json").exists():
        return False
    # Some trainers leave the base model's config.json beside an adapter, and no weights.
    return any(os.path.lexists(adapter.folder / file) for file in (WEIGHTS, SHARD_INDEX, *PICKLES))


def _find_base(adapter: Path, budget: Budget) -> ModelSource:
    name, revision = _engine.base_of_adapter(adapter)
    # A relative name was relative to where training ran, which is often where the adapter lies.
    beside = adapter.absolute().parent / name
    if name and not os.path.isdir(os.path.expanduser(name)) and os.path.isdir(beside):
        return ModelSource(finish_save(beside))
    try:
        return _find_folder(name, budget, revision or None)
    except UserError as error:
        raise UserError(
            f"cannot find the base model that {adapter / ADAPTER_CONFIG} names: {error} Or correct "
            "base_model_name_or_path there, or run `tiercel merge` with --base."
        ) from None


def _find_folder(name: str, budget: Budget, revision: str | None = None) -> ModelSource:
    folder = Path(os.path.expanduser(name))
    if name and os.path.isdir(folder):
        return ModelSource(finish_save(folder))
    if os.path.isfile(folder):
        raise UserError(f"{name} is a file. Give the model's folder, the one with config.json.")
    if not HUB_NAME.fullmatch(name):
        raise UserError(f"there is no folder {name!r}. Give a model's folder or its hub name.")

    budget.require(CLIENT_BYTES, "downloading a model")
    from huggingface_hub import constants

    cramped = budget.limit_bytes is not None or _engine.available_memory_bytes() < XET_BYTES
    if cramped and "HF_HUB_DISABLE_XET" not in os.environ:
        constants.HF_HUB_DISABLE_XET = True

    with _hub_errors(name):
        folder = _fetch_configuration(name, revision).parent
        source = ModelSource(folder, name, _list_files(name, folder))
        for file in source.hub_files:
            if any(fnmatch(file, pattern) for pattern in SMALL_FILES):
                source.fetch(file)
    return source


def _fetch_configuration(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision))
    except errors.EntryNotFoundError as absent:
        try:
            return Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision))
        except errors.EntryNotFoundError:
            raise absent from absent.__cause__


def _list_files(name: str, snapshot: Path) -> tuple[str, ...]:
    from huggingface_hub import list_repo_files

    try:
        return tuple(list_repo_files(name, revision=snapshot.name))
    except Exception:  # Offline, in any of the ways that the client's HTTP library has.
        return tuple(str(path.relative_to(snapshot)) for path in snapshot.rglob("*.*"))


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor a model on the hub. Check the name; for a private "
            "model, run `hf auth login`."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise UserError(
            f"{name} lacks config.json or a file of weights. Name a model in transformers' format."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a folder, is not wholly in the cache, and the hub did not supply it "
            f"({cause}). Check the name, the network and HF_HUB_OFFLINE."
        ) from None
