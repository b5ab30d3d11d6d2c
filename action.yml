name: agent
description: Runs a coding agent on the checkout, with every command sandboxed.

inputs:
  prompt:
    description: The task. It reaches the agent on standard input, never through a shell.
  prompt-file:
    description: A file that holds the task, in place of `prompt`.
  api-key:
    description: The model provider's key. Commands never see it.
  model:
    description: The model's name.
  base-url:
    description: The address of a Responses API other than OpenAI's.
  sandbox:
    description: read-only or workspace-write.
    default: read-only
  read:
    description: minimal (system folders, toolchains on PATH and the workspace) or all.
    default: minimal
  allow-hosts:
    description: Hosts that commands may reach, separated by spaces or lines.
  output-schema:
    description: A JSON Schema file that the answer must match.
  patch-out:
    description: A file for all that the run changed, as one patch.
  max-steps:
    description: The most steps that the turn may take.
  timeout:
    description: The most seconds that the turn may take.
  fail-on-denial:
    description: Whether the step fails when the sandbox denied something.
    default: "false"
  arguments:
    description: More arguments for `agent exec`, one on each line.
  working-directory:
    description: The workspace.
    default: .

outputs:
  answer:
    description: The agent's final message. Treat it as untrusted text.
    value: ${{ steps.agent.outputs.answer }}
  exit-code:
    description: The exit code of `agent exec`.
    value: ${{ steps.agent.outputs.exit-code }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false

    # -I keeps a `pip.py` or an `agent/` in the checkout from being imported.
    # In a `container:` job, Python is not where it was built to be, and needs help to find libpython.
    - shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -I -m venv "$RUNNER_TEMP/agent-venv"
        "$RUNNER_TEMP/agent-venv/bin/python" -I -m pip install --quiet --constraint "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH"

    - id: agent
      shell: bash
      env:
        AGENT_ACTION_INPUTS: ${{ toJSON(inputs) }}
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        exec "$RUNNER_TEMP/agent-venv/bin/python" -I "$GITHUB_ACTION_PATH/containers/action.py"
