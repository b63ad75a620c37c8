"""`--config FILE.yaml`: options by their names, with the values that the command line takes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from tiercel.errors import UserError
from tiercel.options import values
from tiercel.options.names import RIVALS, suggest
from tiercel.options.yaml_file import YamlFile, entries_of, is_null, name_of

Readers = Mapping[str, values.Reader[Any]]

# What other trainers call the same thing.
KNOWN_AS = {
    "base_model": "model",
    "datasets": "data",
    "learning_rate": "lr",
    "lr_scheduler_type": "schedule",
    "max_grad_norm": "clip",
    "max_length": "seq_len",
    "max_seq_length": "seq_len",
    "max_steps": "steps",
    "model_name_or_path": "model",
    "num_epochs": "epochs",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "router_aux_loss_coef": "router_loss",
    "sequence_len": "seq_len",
    "warmup_ratio": "warmup",
    "warmup_steps": "warmup",
}


def fill_from_config(
    given: Mapping[str, object], file: Path, readers: Readers, arguments: Readers
) -> dict[str, object]:
    """The file may name the `arguments` too, which count if `given` has those keys."""
    merged = dict(given)
    for name, value in _read(file, {**arguments, **readers}).items():
        wanted = name in readers or name in given
        if wanted and given.get(name) is None and given.get(RIVALS.get(name, name)) is None:
            merged[name] = value
    return merged


def _read(path: Path, readers: Readers) -> dict[str, object]:
    found: dict[str, object] = {}
    file = YamlFile(path, "--config", "options", "lr: 1e-4")
    for key, node in file.entries():
        place = file.place(key.start_mark)
        name = name_of(key)
        if name not in readers:
            remedy = suggest(KNOWN_AS.get(name, name), readers)
            raise UserError(f"{place}: there is no option {name[:100]}. {remedy}")
        if name in found:
            raise UserError(f"{place}: {name} is given twice. Remove one.")
        try:
            found[name] = value = _value(node, name, readers[name] is values.flag)
            if value is not None:
                readers[name](value)
        except yaml.YAMLError as error:
            raise file.syntax_error(error) from None
        except ValueError as expected:
            raise UserError(f"{place}: {name} takes {expected}.") from None
    if isinstance(data := found.get("data"), str):
        found["data"] = [data]
    return found


def _value(node: yaml.Node, name: str, is_flag: bool) -> object:
    """Scalars stay text, since YAML 1.1 takes 1e-4 for a word and a folder 010 for eight."""
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, name, is_flag) for item in node.value]
    if name == "columns" and (entries := entries_of(node)):
        return {field.value: _value(column, name, is_flag) or "" for field, column in entries}
    if isinstance(node, yaml.ScalarNode) and not is_flag and not is_null(node):
        return node.value
    return yaml.constructor.SafeConstructor().construct_document(node)
