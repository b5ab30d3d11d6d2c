"""What the model's commands will find. The sandbox is asked, since a container is another system."""

from agent.context.repository import git_state
from agent.text import inline
from sandbox import Sandbox

_TOOLS = (
    *("git", "rg", "make", "cc", "cmake", "python", "python3", "uv", "node", "npm", "pnpm", "yarn", "bun"),
    *("go", "cargo", "java", "mvn", "gradle", "dotnet", "ruby", "php", "swift"),
)
# Only the shell's builtins: it costs one process, and runs no program that the repository could supply.
_PROBE = f"""
system=
[ -r /etc/os-release ] && while IFS='=' read -r key value; do
    [ "$key" = PRETTY_NAME ] && system=$value
done < /etc/os-release
echo "${{system:-$OSTYPE}} $HOSTTYPE"
echo "${{BASH_VERSION:+bash }}${{BASH_VERSION%%(*}}"
for tool in {" ".join(_TOOLS)}; do command -v $tool > /dev/null && printf '%s ' $tool; done
"""
_PROBE_SECONDS = 5


def describe_machine(box: Sandbox, cwd: str) -> str:
    try:
        probe = box.spawn(_PROBE, cwd=cwd, env={"BASH_ENV": None}, drain=False)
        result = probe.collect(_PROBE_SECONDS)
        if result.returncode is None:
            probe.kill()
        output = result.stdout.decode(errors="replace")
    except OSError:
        output = ""  # the model can find these out for itself
    system, shell, tools, *_ = f"{output}\n\n".replace('"', "").split("\n")
    git = git_state(cwd, lambda path: box.read_file(path, limit=1024))
    facts = {
        "cwd": cwd,
        "system": system.strip()[:80],
        "shell": shell or "sh" * bool(output),
        "has": tools.strip(),
        "git_branch": "no repository" if git is None else git,
    }
    return "\n".join(f"<{name}>{inline(value)}</{name}>" for name, value in facts.items() if value)
