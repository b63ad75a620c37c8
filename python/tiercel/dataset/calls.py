"""Tools and the calls of them, in the form that chat templates take."""

from typing import Any

from tiercel.dataset.cells import objects_in, structured
from tiercel.dataset.records import Broken

ARGUMENT_NAMES = ("arguments", "parameters", "args", "input")
ABOUT_A_CALL = ("id", "type", "index")


def tools_in(value: Any) -> list[dict[str, Any]]:
    return [_tool(tool) for tool in objects_in(value, "tools")]


def calls_in(value: Any, where: str) -> list[dict[str, Any]]:
    return [_call(call, where) for call in objects_in(value, f"the calls of {where}")]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("function") is not None:
        return _typed(tool) | {"function": structured(tool["function"], "a tool", dict)}
    if "name" not in tool or tool.get("type", "function") != "function":
        return tool  # A model's built-in tool, such as {"type": "code_interpreter"}.
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if key != "type"
    }
    return {"type": "function", "function": function}


def _call(call: dict[str, Any], where: str) -> dict[str, Any]:
    if call.get("function") is None:
        function = {key: value for key, value in call.items() if key not in ABOUT_A_CALL}
        call = {"id": call["id"]} if "id" in call else {}
    else:
        function = dict(structured(call["function"], f"a call in {where}", dict))
    if not isinstance(function.get("name"), str):
        raise Broken(f'a call in {where} has no name. Write {{"name": "...", "arguments": {{}}}}.')
    given = next((name for name in ARGUMENT_NAMES if function.get(name) is not None), None)
    if given != "arguments":
        function["arguments"] = function.pop(given) if given else {}
    return _typed(call) | {"function": function}


def _typed(item: dict[str, Any]) -> dict[str, Any]:
    """Keys keep their order, since templates print them in it."""
    return item if "type" in item else {"type": "function", **item}
