"""Carries git's smart HTTP (gitprotocol-http) to one approved address, and adds the user's login."""

import base64
import netrc
import os
import socket
import ssl
from collections.abc import Iterable
from urllib.parse import quote, unquote_to_bytes

import h11

from policies import PolicyError, hosts
from policies.remotes import Address
from sandbox.credentials import trust
from sandbox.network import http, upstream
from sandbox.network.connection import Link
from sandbox.network.dialer import CONNECT_TIMEOUT
from sandbox.network.http import Headers, Peer
from sandbox.remotes.user_git import UserGit


class Remote:
    def __init__(self, user: UserGit, address: Address, service: str, link: Link) -> None:
        self._user, self._address, self._service, self._link = user, address, service, link
        self._path = address.path
        found = user.git("git", "config", "-z", "--get-urlmatch", "http", address.text).stdout
        self._settings = dict(entry.partition("\n")[::2] for entry in os.fsdecode(found).split("\0"))
        self._tls = self._tls_context()
        name, _, value = self._settings.get("http.extraheader", "").partition(":")  # where CI keeps its token
        self._login: Headers = [(name.encode(), value.strip().encode())] if value else []
        self._logged_in = False

    def list_refs(self, headers: Headers) -> tuple[Peer, http.Answer]:
        """As git, it asks the helper only once the server wants a login."""
        ending = f"/info/refs?service={self._service}"
        server, response = self._send("GET", ending, headers)
        location = dict(response.headers).get(b"location", b"")
        if location.endswith(f"{self._path}.git{ending}".encode()):  # GitLab's name for the same repository
            self._path += ".git"
            server, response = self._send("GET", ending, headers)
        if response.status_code == 401:
            self._login = [pair for pair in self._login if pair[0].lower() != b"authorization"]
            self._login.append((b"Authorization", b"Basic " + base64.b64encode(self._credential())))
            server, response = self._send("GET", ending, headers)
        self._logged_in = response.status_code == 200
        return server, self._checked(response)

    def post(self, headers: Headers, body: Iterable[bytes]) -> tuple[Peer, http.Answer]:
        if not self._logged_in:
            self.list_refs([])
        server, response = self._send("POST", f"/{self._service}", headers, body)
        return server, self._checked(response)

    def _checked(self, response: http.Answer) -> http.Answer:
        """The page of an error is not passed on, since it may quote the request."""
        status, where = response.status_code, self._address.text
        if status in (401, 403):
            raise PolicyError(f"{where} refused the user's login (HTTP {status}).")
        if 300 <= status < 400:
            raise PolicyError(f"{where} has moved (HTTP {status}). Give the remote its new address.")
        if status != 200:
            raise PolicyError(f"{where} answered HTTP {status}.")
        if not dict(response.headers).get(b"content-type", b"").startswith(b"application/x-git-"):
            raise PolicyError(f"{where} does not speak git's smart HTTP.")
        return response

    def _send(
        self, method: str, ending: str, headers: Headers, body: Iterable[bytes] = ()
    ) -> tuple[Peer, http.Answer]:
        host = hosts.join(self._address.host, self._address.port).encode()
        headers = [(b"Host", host), (b"User-Agent", b"git/2 (sandboxed)"), *headers, *self._login]
        try:
            server = Peer(self._connect(), h11.CLIENT)
            server.send(h11.Request(method=method, target=self._path + ending, headers=headers))
            for data in body:
                server.send(h11.Data(data=data))
            server.send(h11.EndOfMessage())
            return server, server.response()
        except OSError as error:
            raise PolicyError(f"Cannot reach {self._address.text}: {error.strerror or error}.") from None
        except h11.ProtocolError:  # its text may quote a header
            raise PolicyError(f"The exchange with {self._address.text} was not valid HTTP.") from None

    def _connect(self) -> socket.socket:
        """The user approved this very address, so it may be a private one."""
        host, port = hosts.normalize(self._address.host), self._address.port or 443
        proxy = upstream.choose(os.environ, host, port, False)
        first = (proxy.host, proxy.port) if proxy else (host, port)
        stream = self._link.attach(socket.create_connection(first, CONNECT_TIMEOUT))
        if proxy:
            upstream.tunnel(stream, proxy, host, port)
        return http.secure(self._link, host, self._tls)

    def _tls_context(self) -> ssl.SSLContext:
        def file(name: str) -> str | None:
            path = os.environ.get(f"GIT_SSL_{name.upper()}") or self._settings.get(f"http.ssl{name}")
            self._user.vet(path or "")
            return os.path.join("/", os.path.expanduser(path)) if path else None

        try:
            if any(named := (file("cainfo"), file("capath"))):
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.load_verify_locations(*named)
            else:
                context = trust.origin_context(self._user.permissions)
            if certificate := file("cert"):
                context.load_cert_chain(certificate, file("key"), password=b"")
        except OSError as error:
            raise PolicyError(f"Cannot load the certificates that git's settings name: {error}.") from None
        return context

    def _credential(self) -> bytes:
        """`name:password`, from where git takes it: the address, ~/.netrc, then the helpers."""
        address, user = self._address, self._user
        if ":" in address.login:
            return unquote_to_bytes(address.login)
        try:
            if entry := netrc.netrc(f"{user.permissions.home}/.netrc").hosts.get(address.host):
                return f"{entry[0]}:{entry[2]}".encode()
        except (OSError, ValueError, netrc.NetrcParseError):  # most users have none; git skips a bad one too
            pass
        for key, value in user.settings:
            if key.startswith("credential.") and key.endswith(".helper"):
                user.vet(value if value.startswith(("!", "/")) else f"git-credential-{value}")
        for program in (user.get("core.askpass"), *map(user.environment.get, ("GIT_ASKPASS", "SSH_ASKPASS"))):
            user.vet(program or "")
        name = quote(unquote_to_bytes(address.login), "")  # git would end the host at a `?` or `#` in it
        url = address.text.replace("//", f"//{name}@", 1) if name else address.text
        done = user.git("The credential helper", "credential", "fill", data=f"url={url}\n\n".encode())
        fields = dict(line.partition(b"=")[::2] for line in done.stdout.splitlines())
        if b"password" in fields:
            return fields.get(b"username", b"") + b":" + fields[b"password"]
        if address.login:  # a token in the name's place
            return unquote_to_bytes(address.login) + b":"
        # What a helper prints may be secret, so it is not quoted.
        raise PolicyError(
            f"No credential helper gave a login for {address.text}. "
            "The user can run `git fetch` outside the sandbox to store one, or to see the helper's error."
        )
