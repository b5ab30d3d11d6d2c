"""What each kind of server accepts. Servers drop much that they do not know without a word."""

import re
from typing import Literal, NamedTuple

from agent.model.errors import ModelError, Rejected


class Dialect(NamedTuple):
    name: str
    wire: str = "responses"  # unless `wire_api` names another
    catalog: str = ""  # the provider's name there
    default_model: str = ""  # a pattern, of which the newest match is taken
    lists_models: bool = True  # /models has the names that requests take
    developer_role: Literal["developer", "user"] = "developer"
    reasoning: Literal["encrypted", "text"] = "encrypted"  # what a reasoning item needs to be sent back
    thinks: bool = True  # takes the fields that ask for reasoning
    adaptive_thinking: bool = False  # on Messages; older models take a budget
    freeform_patch: bool = False  # takes custom tools and their calls
    web_search: bool = False
    type_lists: bool = False  # a schema's `type` may be a list, on which some chat templates crash
    plain_schemas: bool = False  # has refused a tool's schema, so gets only what every server takes
    images: bool = True
    rich_outputs: bool = True  # a call's output may be a list of parts, with images
    tools_in_input: bool = False  # declarations travel in an `additional_tools` item
    compacts: bool = True  # may have /responses/compact
    truncates: bool = False  # answers an overflow by dropping the oldest messages
    small: bool = False  # wants the short prompt
    context_window: int = 128_000  # unless the server or the user says


# Its newer models take more than this window, at twice the price.
_OPENAI = Dialect(
    "openai", catalog="openai", default_model=r"gpt-[0-9.]+-sol", context_window=272_000
)._replace(freeform_patch=True, web_search=True, type_lists=True)
_CLAUDE = Dialect("anthropic", "messages", "anthropic", "claude-opus(-[0-9]{1,2}){1,2}", type_lists=True)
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

# In the words of Gemini, Anthropic and OpenAI.
_SCHEMA_REFUSAL = "(?i)function_?declaration|input_schema|invalid schema for function"

DIALECTS = {
    dialect.name: dialect
    for dialect in (
        _OPENAI,
        _OPENAI._replace(name="chatgpt", tools_in_input=True),  # a plan's token refuses top-level functions
        # Its search cannot be kept off the live web, and requests name a deployment.
        _OPENAI._replace(
            name="azure", catalog="azure", default_model="", web_search=False, lists_models=False
        ),
        _CLAUDE,
        _CLAUDE._replace(name="bedrock", catalog="aws", default_model="", lists_models=False),
        _CLAUDE._replace(name="vertex", catalog="google", lists_models=False),
        Dialect("gemini", "chat", "google", "gemini-[0-9.]+-flash"),
        Dialect("openrouter", "chat", "openrouter", "anthropic/claude-sonnet-[0-9.]+"),
        Dialect("deepseek", "chat", "deepseek"),
        Dialect("mistral", "chat", "mistral"),
        Dialect("generic"),
        _LOCAL,
        _LOCAL._replace(name="llamacpp"),
        _LOCAL._replace(name="vllm"),
        _LOCAL._replace(name="lmstudio"),
        _LOCAL._replace(name="ollama", reasoning="encrypted", truncates=True),  # plain text in that field
    )
}


def for_model(dialect: Dialect, model: str) -> Dialect:
    """Claude thinks adaptively from 4.6. Before GPT-5 there are no custom tools, and no reasoning GPT."""
    if "claude" in model and not re.search(r"claude-(3|[a-z]+-4(-[0-5])?($|[-@][0-9]{8}))", model):
        return dialect._replace(adaptive_thinking=True)
    if not dialect.freeform_patch or not model.startswith(("gpt-3", "gpt-4", "o1", "o3", "o4")):
        return dialect
    return dialect._replace(freeform_patch=False, thinks=model[0] == "o", context_window=128_000)


def for_wire(dialect: Dialect, wire: str) -> Dialect:
    """Less what only Responses has."""
    if wire == "responses":
        return dialect
    # Chat servers move a later system message to the top, or lose it.
    role = dialect.developer_role if dialect.name in ("openai", "azure") else "user"
    return dialect._replace(developer_role=role, freeform_patch=False, web_search=False, compacts=False)


def after_refusal(dialect: Dialect, error: ModelError, *, answered: bool) -> Dialect:
    """Less what a server has just refused. The name of a deployment does not tell what it takes."""
    parameter, message = error.parameter, str(error)
    if isinstance(error, Rejected) and re.search(_SCHEMA_REFUSAL, message):
        return dialect._replace(plain_schemas=True, type_lists=False)
    if answered:  # the thread has used the rest, whereas an MCP server can bring a new schema at any time
        return dialect
    if parameter == "include" or re.search("(?i)adaptive.{0,40}not supported|thinking.type", message):
        return dialect._replace(thinks=False)
    if parameter.startswith("tools") and "'custom'" in message:
        return dialect._replace(freeform_patch=False)
    if parameter.startswith("tools") and "'web_search" in message:
        return dialect._replace(web_search=False)
    return dialect
