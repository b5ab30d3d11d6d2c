"""Sign in with ChatGPT: OpenAI's flow for open-source clients (OAuth, PKCE, a loopback redirect)."""

import time
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from agent.model import credentials
from agent.model.credentials import Saved
from agent.model.errors import ModelError, Transient, redact
from agent.model.payload import at, objects, string
from agent.model.provider import OPENAI_URL, origin
from agent.model.transport import Transport

ISSUER = "https://auth.openai.com"
PLAN_SCOPE = "chatgpt.tokens.use.direct"
SCOPES = f"openid profile email offline_access resource.invoke {PLAN_SCOPE}"
NEW_CLIENT = "dynamic_agent_client"  # asks for a client id, and is not one
CALLBACK = "/auth/callback"
TIMEOUT = 30.0  # seconds
MARGIN = 300  # a token is renewed this long before it expires
MODELS_URL = f"{OPENAI_URL}/models"
_TOKEN_ROUTE = "/api/accounts/oauth/token"


class Attempt:
    """One sign-in. What was saved before stays as it is until this one has been verified."""

    def __init__(self, home: str, port: int, *, issuer: str, new_account: bool = False) -> None:
        from secrets import token_urlsafe
        from uuid import uuid4

        with credentials.locked(home):
            saved = credentials.load(home)
            if not saved.host_id:
                credentials.save(home, saved := saved._replace(host_id=uuid4().urn))
        self._home, self._issuer, self._host_id = home, issuer, saved.host_id
        self._client_id = "" if new_account else saved.client_id
        self._redirect = f"http://127.0.0.1:{port}{CALLBACK}"
        self._state, self._nonce, self._verifier = (token_urlsafe(32) for _ in range(3))

    @property
    def url(self) -> str:
        from base64 import urlsafe_b64encode
        from hashlib import sha256

        query = {
            "client_id": self._client_id or NEW_CLIENT,
            **({} if self._client_id else {"agent_name_hint": "agent"}),
            "ext_agent_host_id": self._host_id,
            "response_type": "code",
            "redirect_uri": self._redirect,
            "scope": SCOPES,
            "resource": OPENAI_URL,
            "state": self._state,
            "nonce": self._nonce,
            "code_challenge": urlsafe_b64encode(sha256(self._verifier.encode()).digest())
            .rstrip(b"=")
            .decode(),
            "code_challenge_method": "S256",
        }
        return f"{self._issuer}/api/accounts/authorize?{urlencode(query)}"

    def owns(self, address: str) -> bool:
        """Any page or program can call the listener. Only the browser that we sent knows the state."""
        from hmac import compare_digest

        path, _, query = address.partition("?")
        state = dict(parse_qsl(query)).get("state", "")
        return path.endswith(CALLBACK) and compare_digest(state.encode(), self._state.encode())

    def finish(self, address: str) -> Saved:
        if not self.owns(address):
            raise ModelError("That address does not belong to this sign-in.")
        fields = dict(parse_qsl(urlsplit(address).query))
        if "error" in fields:
            raise ModelError(
                f"The sign-in was refused: {fields.get('error_description', fields['error']):.300}"
            )
        client_id = fields.get("client_id", self._client_id)
        if "code" not in fields or client_id in ("", NEW_CLIENT) or self._client_id not in ("", client_id):
            raise ModelError("The sign-in came back without its code or its client. Try --new-account.")
        form = {"code": fields["code"], "code_verifier": self._verifier, "redirect_uri": self._redirect}
        saved = Saved("chatgpt", issuer=self._issuer, client_id=client_id, host_id=self._host_id)
        saved, reply = _exchange(saved, "authorization_code", form)
        claims = self._verify(str(reply.get("id_token")), client_id)
        if PLAN_SCOPE not in str(reply.get("scope", SCOPES)).split():
            raise ModelError("The sign-in does not allow use of your ChatGPT plan. Allow it, or use a key.")
        saved = saved._replace(email=str(claims.get("email") or claims["sub"]))
        with credentials.locked(self._home):
            credentials.save(self._home, saved)
        return saved

    def _verify(self, id_token: str, client_id: str) -> dict[str, Any]:
        import jwt

        keys = _ask(_endpoint(self._issuer, "jwks_uri"))
        try:
            claims = jwt.decode(
                id_token,
                jwt.PyJWKSet.from_dict(keys)[jwt.get_unverified_header(id_token)["kid"]],
                algorithms=["RS256", "ES256"],
                audience=client_id,
                issuer=self._issuer,
                leeway=60,
                options={"require": ["exp", "sub", "nonce"]},
            )
        except (jwt.PyJWTError, KeyError) as error:
            raise ModelError(f"The sign-in's identity does not verify: {error}") from None
        if claims["nonce"] != self._nonce:
            raise ModelError("The sign-in's identity belongs to another attempt.")
        return claims


def access_token(home: str, *, refused: str = "") -> str:
    """A refresh token works once, so of many processes one renews it, and the rest read the result."""

    def stale(saved: Saved) -> bool:
        if saved.method != "chatgpt":
            raise ModelError("you are signed out: run `agent login`")
        return saved.access_token == refused or saved.expires < time.time() + MARGIN

    if not stale(saved := credentials.load(home)):
        return saved.access_token
    with credentials.locked(home):
        if stale(saved := credentials.load(home)):
            saved, _ = _exchange(saved, "refresh_token", {"refresh_token": saved.refresh_token})
            credentials.save(home, saved)
    return saved.access_token


def default_model(home: str) -> str:
    """Plans lose models that the API keeps, so the account's own list decides. Asked once for each token."""
    token = access_token(home)
    if model := credentials.load(home).model:
        return model
    if not (models := plan_models(home)):
        raise ModelError("the plan lists no model")
    with credentials.locked(home):
        if (saved := credentials.load(home)).access_token == token:
            credentials.save(home, saved._replace(model=models[0]))
    return models[0]


def plan_models(home: str) -> list[str]:
    rows = objects(_ask(MODELS_URL, token=access_token(home)), "models")
    return [slug for row in rows if row.get("visibility") == "list" and (slug := string(row, "slug"))]


def sign_out(home: str) -> Saved:
    """Forgets keys and tokens, and returns what was saved."""
    with credentials.locked(home):
        saved = credentials.load(home)
        credentials.save(home, saved.signed_out())
    return saved


def revoke(saved: Saved) -> None:
    form = {"token": saved.refresh_token, "token_type_hint": "refresh_token", "client_id": saved.client_id}
    _ask(_endpoint(saved.issuer, "revocation_endpoint"), form)


def _exchange(saved: Saved, grant: str, form: dict[str, str]) -> tuple[Saved, dict[str, Any]]:
    form = {"grant_type": grant, "client_id": saved.client_id, "resource": OPENAI_URL, **form}
    reply = _ask(saved.issuer + _TOKEN_ROUTE, form)
    token, life = reply.get("access_token"), reply.get("expires_in")
    if not isinstance(token, str) or not token or not credentials.fits_header(token):
        raise ModelError("The sign-in service sent no usable token. Run `agent login` again.")
    expires = int(time.time()) + (life if isinstance(life, int) else 3600)
    refresh_token = str(reply.get("refresh_token") or saved.refresh_token)
    return saved._replace(access_token=token, refresh_token=refresh_token, expires=expires, model=""), reply


def _endpoint(issuer: str, name: str) -> str:
    url = str(at(_ask(f"{issuer}/.well-known/openid-configuration"), name))
    if origin(url) != origin(issuer):
        raise ModelError(f"The sign-in service names no {name} of its own.")
    return url


def _ask(url: str, form: dict[str, str] | None = None, token: str = "") -> dict[str, Any]:
    headers = [("user-agent", "agent"), ("content-type", "application/x-www-form-urlencoded")]
    headers += [("authorization", f"Bearer {token}")] if token else []
    transport = Transport(url)
    try:
        reply = transport.send(url, headers, urlencode(form).encode() if form else None).json(TIMEOUT)
    except ModelError as error:
        secrets = ((form or {}).get(key, "") for key in ("code", "code_verifier", "refresh_token", "token"))
        message = f"the sign-in service failed: {redact(str(error).splitlines()[0], [*secrets, token])}"
        if isinstance(error, Transient):
            raise Transient(message, error.delay) from None
        raise ModelError(f"{message}\nRun `agent login` again.") from None
    finally:
        transport.close()
    return reply if isinstance(reply, dict) else {}
