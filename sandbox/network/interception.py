"""The proxy's side of a connection to a credential's host: one decision, and one record, for each request."""

import os
import select
import ssl
from collections.abc import Sequence
from urllib.parse import unquote

import h11

from policies import credentials, hosts, request_rules
from policies.errors import PolicyError
from policies.permissions import Credential, Grant, Network
from sandbox.credentials import headers as secrets
from sandbox.credentials.keyring import Entry, Keyring
from sandbox.network import http
from sandbox.network.connection import Link
from sandbox.network.dialer import Access
from sandbox.network.http import Headers, Peer, Refusal
from sandbox.values import CredentialUse

# With these a server would act on another method or path than the one that was judged.
_OVERRIDES = {
    *(b"x-http-method-override", b"x-http-method", b"x-method-override"),
    *(b"x-original-url", b"x-rewrite-url"),
}
# With these a reply could hold the secret compressed, or a part at a time, where it would not be scrubbed.
_HIDE_A_SECRET = (b"accept-encoding", b"range", b"if-range", b"request-range")


class Interception:
    """The host is the one that the command connected to. Neither SNI nor `Host` can name another."""

    def __init__(self, link: Link, access: Access, keyring: Keyring, host: str, port: int) -> None:
        self._link, self._access, self._keyring = link, access, keyring
        self._host, self._port, self._address = host, port, hosts.join(host, port)
        self._origin: Peer | None = None

    def serve(self) -> None:
        context = self._keyring.identity(self._host).context
        try:
            # A duplicate, so that the link can still cut the connection.
            stream = context.wrap_socket(self._link.near.dup(), server_side=True)
        except ssl.SSLEOFError:
            return  # it connected and left, as a check for an open port does
        except ssl.SSLError as error:
            rule = (
                f"the client must speak TLS and trust $SSL_CERT_FILE, but the handshake gave {error.reason}"
            )
            self._deny(rule)
            return
        with stream:
            http.serve(Peer(stream, h11.SERVER), self._serve_request)

    def _serve_request(self, client: Peer, request: h11.Request) -> None:
        named = dict(request.headers).get(b"host", b"").decode("latin-1").lower()
        if named not in (self._address, self._address.removesuffix(":443")):
            raise Refusal(421, f"This connection leads to {self._address}, and Host names another.")
        if not request.target.startswith(b"/"):
            raise Refusal(400, "Inside a tunnel, a request names only its path.")
        self.forward(client, request, request.target.decode())

    def forward(self, client: Peer, request: h11.Request, target: str) -> None:
        if http.wants_websocket(request):  # its frames could be neither judged nor scrubbed
            raise Refusal(426, f"The sandbox carries no WebSocket to {self._address}. Use plain requests.")
        headers = http.onward(request, self._address.removesuffix(":443"))
        held = self._credentials(self._access.network)
        if guarded := any(credential.has_secret for credential in held):
            headers = [(name, value) for name, value in headers if name.lower() not in _HIDE_A_SECRET]
            headers.append((b"Accept-Encoding", b"identity"))
        entries = self._authorize(request, target, headers, held)
        origin = self._connect()
        for index, entry in entries.items():
            name, value = headers[index]
            headers[index] = name, self._swap(entry, value, request.method.decode(), target)
        http.upload(client, origin, h11.Request(method=request.method, target=target, headers=headers))
        response = http.response_of(origin, self._address)
        if guarded:
            self._return_scrubbed(origin, client, response)
        else:
            http.download(origin, client, response)

    def _credentials(self, network: Network) -> list[Credential]:
        return hosts.credentials(network, self._host, self._port)

    def _authorize(
        self, request: h11.Request, target: str, headers: Headers, held: Sequence[Credential]
    ) -> dict[int, Entry]:
        """The secret for each header that carries a placeholder, by the header's index."""
        entries = [entry for each in held for entry in self._keyring.entries(each, self._address)]
        chosen = {}
        for index, (name, value) in enumerate(headers):
            if carried := [entry for entry in entries if _carries(entry, name, value, target)]:
                allowed = [e for e in carried if _allows(e.credential, request.method, target, headers)]
                if not allowed:
                    raise self._refuse(request, target, carried[0].credential)
                chosen[index] = allowed[0]
        # With no secret in it, a request needs only what any other would: an allowed host, or one rule.
        if not chosen and not hosts.allows(self._access.network, self._host, self._port):
            if not held:
                raise self._deny("its grant was removed")
            if not any(_allows(credential, request.method, target, headers) for credential in held):
                raise self._refuse(request, target, held[0])
        return chosen

    def _refuse(self, request: h11.Request, target: str, credential: Credential) -> Refusal:
        what = f"{request.method.decode():.20} {target.partition('?')[0]:.200}"
        if credential.has_secret:
            return self._deny(f"the credential {credential.name} does not allow {what}")
        rule = f"the preset {credential.name} only reads, and does not allow {what}"
        return self._deny(rule, Grant("host", self._address))

    def _deny(self, rule: str, grant: Grant | None = None) -> Refusal:
        return self._access.deny("host", self._address, rule, grant)

    def _swap(self, entry: Entry, value: bytes, method: str, target: str) -> bytes:
        try:
            secret = entry.secret()
        except PolicyError as error:
            raise self._deny(f"the credential {entry.credential.name} has no secret: {error}") from None
        swapped = secrets.swap(value, entry.placeholder, os.fsencode(secret))
        if swapped is None or not os.fsdecode(swapped).isprintable():  # h11's own error would quote it
            raise self._deny(f"the secret of the credential {entry.credential.name} does not fit in a header")
        use = CredentialUse(entry.credential.name, self._host, self._port, method, target.partition("?")[0])
        self._keyring.record(use, secret, secrets.forms(os.fsencode(secret)))
        return swapped

    def _connect(self) -> Peer:
        """The connection of the last request if the server has kept it open, else a new one."""
        origin = self._origin
        if origin and origin.finished() and not origin.http.trailing_data[0]:
            poller = select.poll()
            poller.register(origin.stream, select.POLLIN)
            if not poller.poll(0):
                origin.http.start_next_cycle()
                return origin
        link = self._link
        self._access.open_host(link, self._host, self._port, admitted=lambda n: bool(self._credentials(n)))
        self._origin = Peer(http.secure(link, self._host, self._keyring.origin_context()), h11.CLIENT)
        return self._origin

    def _return_scrubbed(self, origin: Peer, client: Peer, response: http.Answer) -> None:
        scrubber = secrets.Scrubber(sent := self._keyring.sent_to(self._host))
        encodings = {value.lower() for name, value in response.headers if name == b"content-encoding"}
        if sent and encodings - {b"identity", b""}:
            raise self._deny("its reply is compressed although that was declined, and could hide the secret")
        headers = [
            (scrubber.whole(name), scrubber.whole(value))
            for name, value in response.headers.raw_items()
            if name.lower() not in (b"set-cookie", b"accept-ranges")  # a session is a second secret
        ]
        reason = scrubber.whole(response.reason)
        head = h11.Response(status_code=response.status_code, reason=reason, headers=headers)
        http.download(origin, client, head, scrubber.stream(origin.body()))


def _carries(entry: Entry, name: bytes, value: bytes, target: str) -> bool:
    names = (entry.credential.header,) if entry.credential.header else credentials.HEADERS
    return (
        name.decode().lower() in names
        and request_rules.is_within(target.partition("?")[0], entry.path)
        and secrets.swap(value, entry.placeholder, b"") is not None
    )


def _allows(credential: Credential, method: bytes, target: str, headers: Headers) -> bool:
    """`headers` are those that go out. Some servers read `_` in a name as `-`, and any of two alike."""
    if not credential.allow:
        return True
    path, _, query = target.partition("?")
    sent: dict[bytes, list[bytes]] = {}
    for name, value in headers:
        sent.setdefault(name.lower().replace(b"_", b"-"), []).append(value)
    has_body = b"transfer-encoding" in sent or sent.get(b"content-length", [b"0"]) != [b"0"]
    if sent.keys() & _OVERRIDES or (has_body and method in (b"GET", b"HEAD")):
        return False
    if "_method" in (unquote(field.partition("=")[0]) for field in query.replace(";", "&").split("&")):
        return False
    # Rules for reading allow this one POST. It must be git's, and not a form for an API's file of that name.
    if method == b"POST" and unquote(path).rstrip("/").endswith("/git-upload-pack"):
        types = [(name.lower(), value) for name, value in headers if name.lower().endswith(b"type")]
        if query or types != [(b"content-type", b"application/x-git-upload-pack-request")]:
            return False
    return request_rules.allows(credential.allow, method.decode(), path)
