"""The parser's messages on one line, without its account of every type that it tried."""

import re

from harness.errors import InputError

_WORDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "list": "a list"}
_ONLY_THE_TYPE = ("Expected a <class", "Expected a typing", "Expected a value", "Not a valid subclass")


def explain(error: Exception, given: dict[str, str]) -> InputError:
    """`given` has each option's text."""
    message = " ".join(str(error).split())
    key = next(iter(re.findall(r'Parser key "([^"]+)"', message)), "")
    attempts = re.split(r"\n *- ", str(error).partition("Given value type")[0].split("Subclass types expect")[0])[1:]
    causes = [" ".join(each.split()) for each in attempts if not each.startswith(_ONLY_THE_TYPE)]
    cause = next((each for each in causes if "class_path" in each or "import path" in each or not key), "")
    if cause:
        cause = re.sub(r"Problem with given class_path '(.*?)':", r"\1:", cause)
        cause = re.sub(
            r"Expected a dot import path string: (.*)", r"there is no class '\1'. Give its full path.", cause
        )
        return InputError(f"{key}: {cause}"[:400].removeprefix(": "))
    if key in given and not given[key].startswith("{") and "class_path" not in given[key]:
        kinds = re.findall(r"Expected a (?:<class '(?:\w+\.)*(\w+)'>|typing\.(Literal\[.*?\]))", message)
        expected = dict.fromkeys(_WORDS.get(name, literal) for name, literal in kinds if name in _WORDS or literal)
        if expected:
            wanted = " or ".join(expected).replace("Literal", "one of ")
            return InputError(f"{key} must be {wanted}, not '{given[key]}'.")
    return InputError(message[:400])
