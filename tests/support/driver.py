"""Drives a real session, or the real command line, against the scripted server."""

import json
import os
import subprocess
import sys
from pathlib import Path

from agent import config, events
from agent.items import is_call, is_output, text_of
from agent.session import open_session
from tests.support.responses import ResponsesServer, say

ROOT = Path(__file__).parents[2]
AGENT = [
    sys.executable,
    "-I",
    "-c",
    f"import sys; sys.path.insert(0, {str(ROOT)!r}); import agent.cli; agent.cli.main()",
]


def agent(*arguments, cwd, env=None, **options):
    if "stdin" not in options:
        options.setdefault("input", "")
    command = [*AGENT, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=60, **options
    )


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def envelope(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


def write_config(text):
    home = Path(os.environ["AGENT_HOME"])
    home.mkdir(exist_ok=True, mode=0o700)
    (home / "config.toml").write_text(text)


def assert_each_call_has_one_output(request):
    calls = [item["call_id"] for item in request["input"] if is_call(item)]
    assert calls == [item["call_id"] for item in request["input"] if is_output(item)]


def extends(later, earlier):
    same = all(later[key] == earlier[key] for key in ("instructions", "tools", "prompt_cache_key"))
    return same and later["input"][: len(earlier["input"])] == earlier["input"]


class Driver:
    def __init__(self, workspace, **server):
        self.workspace = workspace
        self.steps, self.events, self.answers, self.questions = [], [], [], []
        self.server = ResponsesServer(iter(self._next_step, None), **server)
        self.session = None

    def _next_step(self):
        return self.steps.pop(0) if self.steps else say("done")

    def __enter__(self):
        self.server.__enter__()
        return self

    def __exit__(self, *error):
        self.close()
        self.server.__exit__()

    def open(self, resume=None, cwd=None, command="interactive", **flags):
        self.close()
        flags = {"base_url": self.server.url, **flags}
        settings = config.load(flags, cwd=str(cwd or self.workspace), command=command)
        ask = self._ask if command == "interactive" else None
        self.session = open_session(settings, emit=self.events.append, ask=ask, resume=resume)
        return self.session

    def close(self):
        if self.session:
            self.session.close()
            self.session = None

    def turn(self, *steps, prompt="go", answers=()):
        """Runs a turn in which the model takes these steps. Returns the outputs of their calls."""
        self.steps[:] = steps
        self.answers[:] = [a if isinstance(a, events.Answer) else events.Answer(a) for a in answers]
        before = len(self.outputs())
        self.ending = (self.session or self.open()).run_turn(prompt)
        return self.outputs()[before:]

    def outputs(self):
        return [item["output"] for item in self.input() if is_output(item)]

    def input(self):
        return self.server.requests[-1]["input"] if self.server.raw else []

    def texts(self):
        return [text_of(item) for item in self.input() if item.get("type") == "message"]

    def seen(self, kind):
        return [event for event in self.events if type(event) is kind]

    def notices(self):
        return "\n".join(notice.message for notice in self.seen(events.Notice))

    def _ask(self, question):
        self.questions.append(question)
        return self.answers.pop(0)
