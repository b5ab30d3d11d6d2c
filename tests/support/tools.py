"""The built-in tools as a model is offered them, with no session."""

from unittest.mock import Mock

from agent.tools.toolbox import Toolbox


def definitions(provider, web_search="cached"):
    return Toolbox(Mock(), None, keep_plan=print, redact=str).definitions(provider, web_search)
