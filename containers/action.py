"""The GitHub Action's step: turns its inputs into one `agent exec`, with no shell in between."""

import json
import os
import secrets
import subprocess
import sys
import tempfile

VALUE_FLAGS = ("model", "sandbox", "read", "output-schema", "patch-out", "max-steps", "timeout")
VARIABLES = {"api-key": "OPENAI_API_KEY", "base-url": "OPENAI_BASE_URL"}  # `--base-url` is never sent a key


def arguments(inputs: dict[str, str]) -> list[str]:
    # With `=`, a value that starts with a dash stays a value.
    words = [f"--{name}={inputs[name].strip()}" for name in VALUE_FLAGS if inputs.get(name)]
    words += [f"--allow-host={host}" for host in inputs.get("allow-hosts", "").split()]
    fail_on_denial = inputs.get("fail-on-denial", "").strip().lower() or "false"
    if fail_on_denial not in ("true", "false"):
        raise ValueError("`fail-on-denial` must be true or false")
    if fail_on_denial == "true":
        words.append("--fail-on-denial")
    return words + [line.strip() for line in inputs.get("arguments", "").splitlines() if line.strip()]


def prompt(inputs: dict[str, str]) -> bytes:
    if bool(inputs.get("prompt")) == bool(inputs.get("prompt-file")):
        raise ValueError("give exactly one of `prompt` and `prompt-file`")
    if inputs.get("prompt"):
        return inputs["prompt"].encode()
    # This read is not sandboxed, so a link in a pull request could send a runner's file to the model.
    named = os.path.abspath(inputs["prompt-file"])
    if os.path.commonpath([named, os.getcwd()]) == os.getcwd() and os.path.realpath(named) != named:
        raise ValueError(
            "`prompt-file` is reached through a symbolic link in the checkout; name the file itself"
        )
    with open(named, "rb") as file:
        return file.read()


def set_outputs(outputs: dict[str, str]) -> None:
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as file:
        for name, value in outputs.items():
            end = secrets.token_hex(16)  # no answer can end the value early and add outputs of its own
            file.write(f"{name}<<{end}\n{value}\n{end}\n")


def main() -> int:
    inputs = json.loads(os.environ.pop("AGENT_ACTION_INPUTS"))
    try:
        task, words = prompt(inputs), arguments(inputs)
    except (ValueError, OSError) as error:
        print(f"agent: {error}", file=sys.stderr)
        return 2
    os.environ.update(
        {variable: inputs[name].strip() for name, variable in VARIABLES.items() if inputs.get(name)}
    )
    agent = os.path.join(os.path.dirname(sys.executable), "agent")
    resume = secrets.token_hex(16)
    # The runner obeys `::command::` lines in a step's output, and a model writes this one's.
    print(f"::stop-commands::{resume}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        answer_file = os.path.join(folder, "answer")
        command = [agent, "exec", f"--cd={inputs.get('working-directory') or '.'}", "-o", answer_file]
        code = subprocess.run([*command, *words, "-"], input=task, stderr=subprocess.STDOUT).returncode
        answer = ""
        if os.path.exists(answer_file):
            with open(answer_file, encoding="utf-8") as file:
                answer = file.read().rstrip("\n")
    print(f"\n::{resume}::", flush=True)
    code = code if code >= 0 else 128 - code
    set_outputs({"answer": answer, "exit-code": str(code)})
    return code


if __name__ == "__main__":
    sys.exit(main())
