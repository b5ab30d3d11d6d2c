"""Lets Harbor, the harness of Terminal-Bench, run this checkout's agent with its sandbox on."""

import json
import shlex
import shutil
import tempfile
from pathlib import Path

from harbor.agents.installed.base import BaseInstalledAgent, with_prompt_template
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGES = ("agent", "sandbox", "policies", "containers")
FILES = ("pyproject.toml", "constraints.txt", "README.md")
INSTALLED, LOGS = "/installed-agent", "/logs/agent"

# A task may ask for a change anywhere in its container, and for downloads. The provider's key, the agent's
# own code, protected files and Harbor's logs stay out of commands' reach.
FLAGS = "--sandbox workspace-write --add-dir / --allow-network --hide /logs"

# The task's own Python is never changed: where it will not do, uv fetches one for us alone.
_HAS_PYTHON = "python3 -I -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'"
_FETCH_PYTHON = f"""
export UV_UNMANAGED_INSTALL={INSTALLED}/uv UV_PYTHON_INSTALL_DIR={INSTALLED}/python
curl --fail --silent --show-error --location https://astral.sh/uv/install.sh | sh
{INSTALLED}/uv/uv venv --no-project --managed-python --python 3.13 --seed {INSTALLED}/venv
"""


class SandboxedAgent(BaseInstalledAgent):
    def __init__(self, *args: object, flags: str = FLAGS, **options: object) -> None:
        """`flags` are for `agent exec`, and come from `--agent-kwarg flags=...`."""
        super().__init__(*args, **options)
        self._exec_flags = shlex.split(flags)

    @staticmethod
    def name() -> str:
        return "confined-agent"

    def get_version_command(self) -> str:
        return f"{INSTALLED}/venv/bin/agent --version"

    async def install(self, environment: BaseEnvironment) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name in PACKAGES:
                shutil.copytree(CHECKOUT / name, Path(folder, name), ignore=shutil.ignore_patterns("*.pyc"))
            for name in FILES:
                shutil.copy(CHECKOUT / name, folder)
            await environment.upload_dir(folder, f"{INSTALLED}/source")
        if (await environment.exec(_HAS_PYTHON, user="root")).return_code == 0:
            await self.exec_as_root(environment, f"python3 -I -m venv {INSTALLED}/venv")
        else:
            await self.ensure_system_dependencies(environment, ("curl", "ca_certificates"))
            await self.exec_as_root(environment, f"set -e{_FETCH_PYTHON}")
        # apt cannot change to its own user inside our sandbox.
        await self.exec_as_root(environment, f"echo 'APT::Sandbox::User \"root\";' >{INSTALLED}/apt.conf")
        pip = f"{INSTALLED}/venv/bin/python -I -m pip install --quiet"
        await self.exec_as_root(
            environment, f"{pip} --constraint constraints.txt .", cwd=f"{INSTALLED}/source"
        )

    @with_prompt_template
    async def run(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        provider, _, model = (self.model_name or "").partition("/")
        if not model:
            raise ValueError("Name the model as PROVIDER/MODEL, such as anthropic/NAME or openai/NAME.")
        names = (f"{provider.upper()}_{suffix}" for suffix in ("API_KEY", "BASE_URL"))
        env = {name: value for name in names if (value := self._get_env(name))}
        env |= {"AGENT_HOME": f"{LOGS}/home", "APT_CONFIG": f"{INSTALLED}/apt.conf"}
        command = [
            f"{INSTALLED}/venv/bin/agent",
            "exec",
            "--json",
            f"--model={model}",
            *self._exec_flags,
            "-",
        ]
        script = f"printf %s {shlex.quote(instruction)} | {shlex.join(command)} | tee {LOGS}/events.jsonl"
        await self.exec_as_agent(environment, script, env=env)

    def populate_context_post_run(self, context: AgentContext) -> None:
        try:
            usage = json.loads((self.logs_dir / "events.jsonl").read_bytes().splitlines()[-1])["usage"]
        except (OSError, LookupError, ValueError):
            return  # it was killed before the turn's last event
        context.n_input_tokens, context.n_output_tokens = usage["input_tokens"], usage["output_tokens"]
        context.n_cache_tokens, context.cost_usd = usage["cached_input_tokens"], usage.get("cost") or None
