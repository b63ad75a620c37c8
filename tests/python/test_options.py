"""Each option is declared once, and reaches something that reads it."""

import re
from pathlib import Path

import pytest

import tiercel
from tiercel import _engine
from tiercel.exporting import ExportOptions
from tiercel.inspection import InspectOptions
from tiercel.merging import MergeOptions
from tiercel.options import Options
from tiercel.options.audit import AuditOptions
from tiercel.options.inference import EvalOptions, GenerateOptions
from tiercel.options.plan import PlanOptions

ENGINE_CALLS = {
    Options: lambda values: _engine.check_training(values, 1),
    PlanOptions: lambda values: _engine.plan(values | {"device": "cpu"}, print),
    EvalOptions: lambda values: _engine.check_evaluation(values, 1),
    GenerateOptions: lambda values: _engine.check_generation(values, []),
    AuditOptions: _engine.check_audit,
    MergeOptions: lambda values: _engine.merge(values, object()),
    ExportOptions: lambda values: _engine.export_checkpoint(values, object()),
}
each_job = pytest.mark.parametrize("command", ENGINE_CALLS, ids=lambda command: command.__name__)


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def handed_on(command):
    return command(**dict.fromkeys(command.declarations(), "set")).for_engine().keys()


def without_imports(file):
    return re.sub(r"from tiercel\S* import", "", file.read_text())


@each_job
def test_the_engine_reads_every_option_that_it_is_handed(command):
    """It reads them all before it finds that there is no model."""
    assert handed_on(command)
    with pytest.raises(tiercel.UserError, match=r"config\.json|no checkpoint"):
        ENGINE_CALLS[command](dict.fromkeys(handed_on(command)))


@each_job
def test_the_engine_refuses_a_key_that_it_does_not_read(command):
    of_another_job = "max_tokens" if command in (Options, PlanOptions) else "lr"
    with pytest.raises(TypeError, match=f"reads no option {of_another_job}$"):
        ENGINE_CALLS[command]({of_another_job: 1})


def test_the_package_reads_every_option_that_it_keeps():
    package = Path(tiercel.__file__).parent
    users = [
        file
        for file in package.rglob("*.py")
        if file.relative_to(package).parts[0] not in ("options", "torch")
    ]
    reading = re.compile(r'(?:options|chosen)(?:\.|, ")(\w+)')  # As an attribute, or by getattr.
    read = {name for file in users for name in reading.findall(without_imports(file))}
    assert InspectOptions.declarations().keys() <= read
    for command in ENGINE_CALLS:
        assert command.declarations().keys() - handed_on(command) <= read, command


@pytest.mark.parametrize(
    ("name", "choices", "ending"),
    [
        ("moments", "fp32|bf16|int8", "(fp32)"),
        ("recompute", "none|all|auto", "(auto)"),
        ("betas", "B1,B2", "(0.9,0.999)"),
        ("eps", "EPS", "(1e-8)"),
        ("save_every", "N|TIME", "(30m)"),
        ("storage_timeout", "TIME", "(1h)"),
        ("allow_truncation", "", "(over 5% with --seq-len)"),
    ],
)
def test_help_shows_the_engines_values_as_they_are_typed(name, choices, ending):
    declared = Options.declarations()[name]
    assert declared.metavar == choices
    assert declared.help.endswith(ending)


def test_help_and_validation_follow_the_engine(monkeypatch):
    monkeypatch.setitem(_engine.defaults, "schedule", "stairs")
    monkeypatch.setitem(_engine.choices, "schedule", ["stairs", "cliff"])
    assert Options.declarations()["schedule"].help.endswith("(stairs)")
    assert Options.parse({"schedule": "Cliff"}).schedule == "cliff"
    with pytest.raises(tiercel.UserError, match="one of stairs, cliff, not 'cosine'"):
        Options.parse({"schedule": "cosine"})
