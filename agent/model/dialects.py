"""What each kind of server accepts. Servers drop much that they do not know without a word."""

from typing import Literal, NamedTuple


class Dialect(NamedTuple):
    name: str
    developer_role: Literal["developer", "user"] = "developer"
    reasoning: Literal["encrypted", "text"] = "encrypted"  # what a reasoning item needs to be sent back
    thinks: bool = True  # takes `reasoning` and `include`
    freeform_patch: bool = False  # takes custom tools and their calls
    web_search: bool = False
    type_lists: bool = False  # a schema's `type` may be a list, on which some chat templates crash
    images: bool = True
    rich_outputs: bool = True  # a call's output may be a list of parts, with images
    tools_in_input: bool = False  # declarations travel in an `additional_tools` item
    compacts: bool = True  # may have /responses/compact
    truncates: bool = False  # answers an overflow by dropping the oldest messages
    small: bool = False  # wants the short prompt
    context_window: int = 128_000  # unless the server or the user says


_OPENAI = Dialect("openai", freeform_patch=True, web_search=True, type_lists=True, context_window=272_000)
# Chat templates lose the developer role, or refuse a system message that is not first. All keep the user's.
_LOCAL = Dialect(
    "local",
    developer_role="user",
    reasoning="text",
    rich_outputs=False,
    compacts=False,
    small=True,
    context_window=32_768,
)

DIALECTS = {
    dialect.name: dialect
    for dialect in (
        _OPENAI,
        _OPENAI._replace(name="chatgpt", tools_in_input=True),  # a plan's token refuses top-level functions
        _OPENAI._replace(name="azure", web_search=False),  # its search cannot be kept off the live web
        Dialect("generic"),
        _LOCAL,
        _LOCAL._replace(name="llamacpp"),
        _LOCAL._replace(name="vllm"),
        _LOCAL._replace(name="lmstudio"),
        _LOCAL._replace(name="ollama", reasoning="encrypted", truncates=True),  # plain text in that field
    )
}


def for_model(dialect: Dialect, model: str) -> Dialect:
    """OpenAI's models before GPT-5 lack custom tools, and the GPT ones also lack reasoning."""
    if not dialect.freeform_patch or not model.startswith(("gpt-3", "gpt-4", "o1", "o3", "o4")):
        return dialect
    return dialect._replace(freeform_patch=False, thinks=model[0] == "o", context_window=128_000)


def after_refusal(dialect: Dialect, parameter: str, message: str) -> Dialect:
    """Less what a server has just refused. The name of a deployment does not tell what it takes."""
    if parameter == "include":
        return dialect._replace(thinks=False)
    if parameter.startswith("tools") and "'custom'" in message:
        return dialect._replace(freeform_patch=False)
    if parameter.startswith("tools") and "'web_search" in message:
        return dialect._replace(web_search=False)
    return dialect
