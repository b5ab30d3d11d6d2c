"""`agent login` and `agent logout`."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from agent.cli.options import Json

if TYPE_CHECKING:
    from queue import SimpleQueue

    from agent.model.signin import Attempt

SIGN_IN_TIMEOUT = 600  # seconds
# Where the browser is looked for. The user's PATH may lead into a workspace, which commands can write.
_SYSTEM_PATH = "/usr/bin:/bin:/usr/local/bin:/snap/bin:/run/current-system/sw/bin"
_PLAN_NOTICE = (
    "You're using your ChatGPT plan. Eligible usage in this app uses your ChatGPT plan. "
    "Manage usage in your ChatGPT settings."
)


def login(
    with_api_key: Annotated[
        bool, typer.Option("--with-api-key", help="Save a key, read from stdin.")
    ] = False,
    status: Annotated[bool, typer.Option("--status", help="Say what is saved. Exits 1 if nothing.")] = False,
    browser: Annotated[bool, typer.Option(help="Open the sign-in page in a browser.")] = True,
    new_account: Annotated[bool, typer.Option("--new-account", help="Use another ChatGPT account.")] = False,
    as_json: Json = False,
) -> None:
    """Sign in with ChatGPT, or save an OpenAI key."""
    import json

    from agent.model import ModelError, credentials
    from agent.text import printable
    from policies.paths import agent_home

    home = agent_home()
    try:
        if not status and with_api_key:
            _save_key(home)
        elif not status:
            _sign_in(home, browser, new_account)
    except ModelError as error:
        _say(f"Not signed in: {error}")
        raise typer.Exit(1) from None
    saved = credentials.load(home)
    said = {"key": "An OpenAI key is saved.", "chatgpt": f"Signed in with ChatGPT as {saved.email}."}
    report = {"method": saved.method or None, "email": saved.email or None}
    print(json.dumps(report) if as_json else printable(said.get(saved.method, "Not signed in.")))
    if os.environ.get("OPENAI_API_KEY"):
        _say("OPENAI_API_KEY is set, and is used first.")
    if not saved.method:
        raise typer.Exit(1)


def logout() -> None:
    """Forget the saved key or sign-in."""
    from agent.model import ModelError, signin
    from policies.paths import agent_home

    saved = signin.sign_out(agent_home())
    print("Signed out." if saved.method else "Not signed in.")
    if saved.refresh_token:
        try:
            signin.revoke(saved)
        except ModelError:
            _say("OpenAI could not be told. You can disconnect this app in your ChatGPT settings.")


def _say(text: str) -> None:
    from agent.text import printable

    print(printable(text), file=sys.stderr, flush=True)


def _save_key(home: str) -> None:
    from getpass import getpass

    from agent.model import credentials
    from policies import PolicyError

    typed = (
        getpass("OpenAI key: ")
        if sys.stdin.isatty()
        else sys.stdin.buffer.read(4096).decode("utf-8-sig", "replace")
    )
    key = typed.strip()
    if not key or " " in key or not credentials.fits_header(key):
        raise PolicyError(
            "That is not a key. Give one word: printenv OPENAI_API_KEY | agent login --with-api-key"
        )
    with credentials.locked(home):
        credentials.save(home, credentials.load(home).signed_out()._replace(method="key", api_key=key))


def _sign_in(home: str, browser: bool, new_account: bool) -> None:
    import threading
    from queue import Empty, SimpleQueue

    from agent.model import ModelError, credentials, signin
    from agent.model.callback import Listener

    first = new_account or not credentials.load(home).client_id
    addresses: SimpleQueue[str] = SimpleQueue()
    with Listener() as listener:
        attempt = signin.Attempt(home, listener.server_port, issuer=signin.ISSUER, new_account=new_account)
        listener.offer = lambda address: _offer(address, attempt, addresses)
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        _say(f"Continue with ChatGPT:\n\n  {attempt.url}\n")
        _say("To save an API key instead, run: agent login --with-api-key")
        if sys.stdin.isatty():
            _say("If the browser is on another machine, paste the address that it ends at.")
            threading.Thread(target=_read_pasted, args=(attempt, addresses), daemon=True).start()
        if browser:
            threading.Thread(target=browse, args=(attempt.url,), daemon=True).start()
        try:
            attempt.finish(addresses.get(timeout=SIGN_IN_TIMEOUT))
        except Empty:
            raise ModelError(f"the browser did not come back in {SIGN_IN_TIMEOUT // 60} minutes.") from None
        finally:
            listener.shutdown()
    if first:
        _say(_PLAN_NOTICE)


def browse(url: str) -> None:
    import webbrowser

    os.environ["PATH"] = _SYSTEM_PATH
    os.environ.pop("TERM", None)  # a text browser would take the terminal
    webbrowser.open(url)


def _offer(address: str, attempt: "Attempt", addresses: "SimpleQueue[str]") -> bool:
    if ours := attempt.owns(address):
        addresses.put(address)
    return ours


def _read_pasted(attempt: "Attempt", addresses: "SimpleQueue[str]") -> None:
    while line := os.read(0, 8192):  # not sys.stdin, whose lock would be held at exit
        if not _offer(line.decode(errors="replace").strip(), attempt, addresses):
            _say("That address does not belong to this sign-in.")
