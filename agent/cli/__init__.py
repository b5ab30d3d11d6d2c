"""The `agent` command. It builds the objects and nothing more, and loads only what the command uses."""

import gc
import io
import os
import sys


def main() -> None:
    gc.set_threshold(100_000)  # importing makes many objects and no garbage
    arguments = sys.argv[1:]
    _restore_variables()
    if arguments[:1] in (["sandbox"], ["exec"]):
        from sandbox import prestart

        prestart()
    from agent import exits
    from agent.cli import quick
    from policies import PolicyError
    from sandbox import SandboxError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write what no encoding has
    try:
        if (code := quick.run(arguments)) is None:
            from agent.cli.app import dispatch

            code = dispatch(arguments)
        sys.stdout.flush()
    except (PolicyError, SandboxError) as error:
        complain(str(error))
        code = exits.USAGE if isinstance(error, PolicyError) else exits.NO_SANDBOX
    except BrokenPipeError:
        code = exits.SIGNALLED + 13
    except KeyboardInterrupt:
        code = exits.SIGNALLED + 2
    os._exit(code)  # all is closed by now, and tearing the interpreter down takes 20 ms


def complain(message: str) -> None:
    from agent.text import printable

    print(f"agent: {printable(message)}", file=sys.stderr, flush=True)


def _restore_variables() -> None:
    """Those that agent.sh kept from this interpreter. Commands get them as the user set them."""
    for name in [name for name in os.environ if name.startswith("AGENT_ASIDE_")]:
        os.environ[name.removeprefix("AGENT_ASIDE_")] = os.environ.pop(name)
