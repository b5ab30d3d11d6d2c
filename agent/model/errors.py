"""What can go wrong with a request, and whether trying again can help."""

import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from agent.model.payload import string
from policies import PolicyError

MAX_MESSAGE = 600  # characters of a server's words


class NoModel(PolicyError):
    """No model can be used. The message says how to get one."""


class ModelError(Exception):
    """A request failed. The message names the cause and the fix."""

    status = 0  # HTTP's, if the failure came as one
    parameter = ""  # the request field at fault, if the server named it


class ContextOverflow(ModelError):
    def __init__(self, message: str, window: int | None = None) -> None:
        super().__init__(message)
        self.window = window


class Rejected(ModelError):
    """The server found fault with the request, perhaps with one item of the history."""


class Flagged(ModelError):
    """The provider's usage policy stopped the request. It is never sent again, whole or in part."""


class Unauthorized(ModelError):
    """The server refused the key. The client adds the fix, since it knows where the key came from."""


class Transient(ModelError):
    """Worth another try, after `delay` seconds if the server named a wait."""

    def __init__(self, message: str, delay: float | None = None) -> None:
        super().__init__(message)
        self.delay = delay


class Aborted(Exception):
    """The user stopped the request."""


_NO_QUOTA = "The account's quota is spent: add credit, or choose another provider."

# Failures that no retry mends, by code or HTTP status, each with its fix.
_FINAL: dict[str | int, str] = {
    "insufficient_quota": _NO_QUOTA,
    "credit_balance_exhausted": _NO_QUOTA,
    "organization_spend_limit_exceeded": _NO_QUOTA,
    "project_spend_limit_exceeded": _NO_QUOTA,
    "organization_usage_limit_exceeded": "The organisation's usage limit is reached: have it raised.",
    "usage_limit_reached": "The plan's limit is reached: wait for it to reset, or use an API key.",
    "billing_error": _NO_QUOTA,
    "not_found_error": "Choose another model with --model.",
    "subscription_sharing_usage_limit_exceeded": "The plan's limit is reached: see ChatGPT's settings.",
    "subscription_sharing_user_not_eligible": "This ChatGPT plan cannot be used here: use an API key.",
    "subscription_sharing_unsupported_capability": "A ChatGPT plan cannot do this: use an API key.",
    "usage_not_included": "The plan does not include this model: choose another with --model.",
    "model_not_found": "Choose another model with --model.",
    "needs_responses": 'Set wire_api = "responses" in the provider\'s table.',
    402: _NO_QUOTA,
    404: "Check the model's name, the base URL (usually ending in /v1), and the provider's wire_api.",
    501: "Check the base URL, and the provider's wire_api.",
}
_POLICY_CODES = {
    *("invalid_prompt", "content_filter", "content_policy_violation"),
    *("cyber_policy", "bio_policy", "misalignment_policy_violation"),
}
_OVERFLOW_CODES = {"context_length_exceeded", "exceed_context_size_error", "request_too_large", 413}
_KEY_CODES = {"invalid_api_key", "authentication_error", "permission_error", 401}
# The words by which servers tell a failure that they have no code for, each with the code that it stands for.
_WORDS = {
    "maximum (context|model) length|exceeds the max_model_len": "context_length_exceeded",  # vLLM
    "(exceed|greater than).{0,40}context (length|size|window)": "context_length_exceeded",  # Ollama
    "loaded with context length of only": "context_length_exceeded",  # LM Studio
    "(prompt|input) is too long|exceed context limit": "context_length_exceeded",  # Anthropic, Bedrock
    "input token count.{0,40}exceeds": "context_length_exceeded",  # Gemini
    "maximum prompt length|exceeded model token limit": "context_length_exceeded",  # xAI, Kimi
    "^your credit balance is too low": "billing_error",  # Anthropic
    "^you have reached your.{0,30} API usage limits": "organization_usage_limit_exceeded",  # Anthropic
    "^output blocked by content filtering": "content_filter",  # Anthropic
    "requires moderation on.{0,80}input was flagged|^request blocked: ": "content_filter",  # OpenRouter
    "^no endpoints found that support image": "image_not_supported",  # OpenRouter
    "^please pass a valid API key|^API key (not valid|expired)": "invalid_api_key",  # Gemini
    "^function tools with reasoning_effort are not supported": "needs_responses",  # OpenAI, on Chat
}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def classify(body: Any, status: int = 0, headers: Mapping[str, str] | None = None) -> ModelError:
    """The error for an HTTP reply's body or, with no status, for an event in a stream."""
    headers = headers or {}
    body = body[0] if isinstance(body, list) and body else body  # Gemini's form
    fields = (body.get("error") or body) if isinstance(body, dict) else body
    if not isinstance(fields, dict):
        fields = {"message": fields}
    said = str(fields.get("message") or fields.get("detail") or "no reason given")
    if upstream := string(fields, "metadata", "raw"):  # OpenRouter's own message says nothing
        said += f": {upstream}"
    code = str(fields.get("code"))
    if not status and re.fullmatch("[45][0-9][0-9]", code):
        status = int(code)
    told = [meaning for words, meaning in _WORDS.items() if re.search(words, said[:MAX_MESSAGE], re.I)]
    kinds = string(fields, "type"), string(fields, "metadata", "error_type")  # the second is OpenRouter's
    codes: list[str | int] = [*told, code, status, *kinds]
    message = f"HTTP {status}: {said}" if status else said
    fix = next((_FINAL[key] for key in codes if key in _FINAL), None)
    invalid = status in (400, 422) or (not status and any(_is_invalid(str(key)) for key in codes))

    error: ModelError
    if _OVERFLOW_CODES.intersection(codes):
        window = fields.get("n_ctx")
        error = ContextOverflow(message, window if isinstance(window, int) else None)
    elif _POLICY_CODES.intersection(codes):
        error = Flagged(message)
    elif fix is None and _KEY_CODES.intersection(codes):
        error = Unauthorized(message)
    elif "image_not_supported" in codes or (fix is None and invalid):
        error = Rejected(message)
    elif fix is None and _may_pass(status, headers):
        error = Transient(message, _delay(said, headers))
    else:
        fix = "Redirects are not followed: set base_url to the final address." if status // 100 == 3 else fix
        error = ModelError(f"{message}\n{fix}" if fix else message)
    error.status, error.parameter = status, str(fields.get("param") or "")
    return error


def _is_invalid(code: str) -> bool:
    return code.startswith("invalid_") or "image" in code


def _may_pass(status: int, headers: Mapping[str, str]) -> bool:
    told = headers.get("x-should-retry")
    return told == "true" if told else status in (0, 408, 409, 429) or status >= 500


def _delay(said: str, headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", headers.get(name, "")):
            return float(headers[name]) * unit
    if "retry-after" in headers:
        from email.utils import mktime_tz, parsedate_tz

        if (date := parsedate_tz(headers["retry-after"])) and date[0] < 10000:
            return max(0.0, mktime_tz(date) - time.time())
    part = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|h|m(?!il))"
    if match := re.search(f"(?:try again|retry) in (?:{part})+", said.lower()):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, match[0]))
    return None


def blot(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return text


def redact(text: str, secrets: Iterable[str]) -> str:
    """Servers quote what they were sent. Shortening comes last, so that no secret is cut and then missed."""
    text = blot(text, secrets)
    return text if len(text) <= 2 * MAX_MESSAGE else f"{text[:MAX_MESSAGE]} … {text[-MAX_MESSAGE:]}"
