"""`tiercel audit`."""

from tiercel import auditing
from tiercel.auditing import wording
from tiercel.commands.parsing import Commands, add_model_command
from tiercel.console.streams import conclude
from tiercel.options.audit import AuditOptions

EXIT_OVER_THE_LIMIT = 3


def declare(commands: Commands) -> None:
    add_model_command(
        commands,
        "audit",
        _run,
        AuditOptions,
        summary="measure what a model has memorized",
        usage="MODEL DATA... [--control DATA] [--base MODEL] --out DIR [options]",
        data_help="what the model was trained on: files or folders of text, chats or token ids",
    )


def _run(model: str, data: list[str], **options: object) -> int:
    found = auditing.audit(model, data, **options)
    lines = [wording.verdict(found), *wording.findings(found), *wording.cautions(found)]
    lines.append(f"The report is in {options['out']}. It quotes the data.")
    conclude("\n".join(lines))
    return EXIT_OVER_THE_LIMIT if found["passed"] is False else 0
