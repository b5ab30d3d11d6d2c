"""Decides each of git's requests. Before a grant or a yes, no login is read and nothing is sent."""

import hmac
import json
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import chain

import h11

from policies import PolicyError, hosts, remotes
from policies.permissions import Grant, Network
from policies.remotes import Address
from sandbox.git import repository
from sandbox.network import http
from sandbox.network.connection import Link, finish, read_exactly
from sandbox.network.dialer import Access
from sandbox.network.http import Peer, Refusal
from sandbox.remotes import Owner, https, ref_updates, signing, ssh
from sandbox.remotes.ref_updates import FLUSH, Effect, Push, Update
from sandbox.remotes.user_git import UserGit
from sandbox.values import GitRequest

FETCH, PUSH = "git-upload-pack", "git-receive-pack"
_OK = b"HTTP/1.1 200 OK\r\n\r\n"  # what follows ends with the connection
# The only headers that pass, in either direction.
_HEADERS = (b"accept", b"accept-encoding", b"content-type", b"content-encoding", b"git-protocol")


def serve(owner: Owner, client: Peer, request: h11.Request, link: Link, access: Access) -> None:
    """Takes over the connection, so that one login serves all the requests of a fetch or a push."""
    connection = _Connection(link, access, owner)
    connection.handle(client, request)
    if client.finished():
        client.http.start_next_cycle()
        http.serve(client, connection.handle)


class _Connection:
    def __init__(self, link: Link, access: Access, owner: Owner) -> None:
        self._link, self._access, self._owner = link, access, owner
        self._user = UserGit(owner.permissions())
        self._servers: dict[tuple[Address, str], https.Remote] = {}
        self._fetched: set[GitRequest] = set()  # one fetch is several requests, and one line of the record

    def handle(self, client: Peer, request: h11.Request) -> None:
        if not hmac.compare_digest(
            dict(request.headers).get(b"sandbox-token", b""), self._owner.token.encode()
        ):
            raise Refusal(403, "Only this sandbox's git is served here.")
        handlers = {"/route": self._route, "/sign": self._sign}
        for service in (FETCH, PUSH):
            handlers[f"/info/refs?service={service}"] = partial(self._list_refs, service)
            handlers[f"/{service}"] = partial(self._post, service)
            handlers[f"/ssh/{service}"] = partial(self._ssh, service)
        if not (handler := handlers.get(http.parse_target(request.method, request.target).path)):
            raise Refusal(400, "The sandbox carries only git's fetch and push.")
        try:
            handler(client, request)
        except PolicyError as error:
            raise Refusal(502, str(error)) from None

    def _route(self, client: Peer, request: h11.Request) -> None:
        """Where no grant applies, a host that commands may reach anyway is worth their own try first."""
        route = b"not relayed"
        if address := remotes.parse_address(_named_remote(request)[0]):
            network = self._access.network
            host, port = hosts.normalize(address.host), address.port or 443
            held, route = hosts.credentials(network, host, port), b"relayed"
            if not remotes.covered(Grant("remote", address.text), network.git):
                if hosts.allows(network, host, port) or any(each.has_secret for each in held):
                    route = b"try both"
                elif held:  # a preset, which only reads
                    route = b"try fetching"
        finish(client.stream, _OK + route)

    def _sign(self, client: Peer, request: h11.Request) -> None:
        payload = _body(client, signing.MAX_OBJECT, "The sandbox signs no commit or tag of over 1 MiB.")
        key, what = self._user.signing_key(), signing.describe(payload)
        if not key:
            raise PolicyError("Git has no signing key. The user can set user.signingKey.")
        wanted = GitRequest("sign", key, (f"sign the {what}",), (Grant("sign", key),))
        others = "and any other commit or tag of this command"
        self._require(wanted._replace(details=(*wanted.details, others)), key)
        self._record(wanted)
        finish(client.stream, _OK + signing.sign(self._user, key, payload))

    def _list_refs(self, service: str, client: Peer, request: h11.Request) -> None:
        _body(client, 0, "A listing of refs takes no body.")
        server = self._server(self._readable(request, "https", service), service)
        _download(client, *server.list_refs(_passed_headers(request)))

    def _post(self, service: str, client: Peer, request: h11.Request) -> None:
        address, body, headers = (
            self._readable(request, "https", service),
            client.body(),
            _passed_headers(request),
        )
        if service == PUSH:
            buffer = bytearray()
            push = ref_updates.read_push(partial(_take, body, buffer))
            if (report := self._rejection(address, push)) is not None:
                for _ in body:  # git reads the answer only once it has sent all
                    pass
                client.send(h11.Response(status_code=200, headers=[("Content-Length", str(len(report)))]))
                client.send(h11.Data(report))
                client.send(h11.EndOfMessage())
                return
            body = chain([push.head + buffer], body)
            # With no encoding, the server reads the very bytes that were checked.
            headers = [pair for pair in headers if pair[0] != b"content-encoding"]
        length = dict(request.headers).get(b"content-length")
        headers.append((b"Content-Length", length) if length else (b"Transfer-Encoding", b"chunked"))
        _download(client, *self._server(address, service).post(headers, body))

    def _ssh(self, service: str, client: Peer, request: h11.Request) -> None:
        address, near = self._readable(request, "ssh", service), client.stream
        with ssh.connect(self._user, address, service, self._link) as far:
            near.sendall(_OK)
            if service == PUSH:
                for data in ref_updates.packets(partial(read_exactly, far)):
                    near.sendall(ref_updates.packet(data))
                near.sendall(FLUSH)
                try:
                    push = ref_updates.read_push(partial(read_exactly, near))
                    report = self._rejection(address, push)
                except PolicyError as error:
                    report = ref_updates.packet(f"ERR {error}".encode(errors="replace"))
                if report is not None:
                    far.sendall(FLUSH)
                    finish(near, report)
                    return
                far.sendall(push.head)
            self._link.relay()

    def _server(self, address: Address, service: str) -> https.Remote:
        if (address, service) not in self._servers:
            self._servers[address, service] = https.Remote(self._user, address, service, self._link)
        return self._servers[address, service]

    def _readable(self, request: h11.Request, scheme: str, service: str) -> Address:
        """The remote's address as the user's settings or a grant give it, once the command may read there."""
        url, expected = _named_remote(request)
        named = remotes.parse_address(url)
        granted = (
            remotes.parse_address(remotes.remote_of(g)) for g in self._access.network.git if g.kind != "sign"
        )
        known = chain((address for *_, address in self._user.remotes), filter(None, granted))
        address = next((address for address in known if named and address.text == named.text), None)
        if not address or address.scheme != scheme:
            raise PolicyError(
                "That address is not one of this repository's remotes. Grant it with --allow-remote."
            )
        reading = GitRequest("fetch", address.text, (), (Grant("remote", address.text),))
        if service == PUSH and expected and _missing(reading, self._access.network):
            self._require(*self._push_request(address, Push(expected)))  # one question for both
        else:
            self._require(reading, address.text)
        if reading not in self._fetched:
            self._record(reading)
            self._fetched.add(reading)
        return address

    def _rejection(self, address: Address, push: Push) -> bytes | None:
        """The answer that git gets in place of the server's, or None if the push may go ahead."""
        if not push.updates:
            return b""  # git has nothing to push, or tests the connection before a large pack
        request, key = self._push_request(address, push)
        try:
            self._require(request, key, use_up=request.each_time)
        except Refusal as refusal:
            return ref_updates.rejection(push, str(refusal))
        self._record(request)
        return None

    def _push_request(self, address: Address, push: Push) -> tuple[GitRequest, Hashable]:
        """The request, and all that a yes to it rests on."""
        objects = f"{repository.common_folder(self._user.git_folder or '/')}/objects"
        judged = list(zip(push.updates, ref_updates.effects(push.updates, objects), strict=True))
        lossy = frozenset(update for update, effect in judged if effect != "update")
        # Forges act on options, for instance by merging the branch.
        details = (*(_describe(*pair) for pair in judged), *(f"send the option {o!r}" for o in push.options))
        grants = tuple(Grant("push", f"{address.text} {update.ref}") for update in push.updates)
        request = GitRequest("push", address.text, details, grants, bool(lossy or push.options))
        return request, (frozenset(grants), lossy, push.options)

    def _require(self, request: GitRequest, key: Hashable, *, use_up: bool = False) -> None:
        """Raises Refusal. A yes holds for the same `key` until the command ends, or it is used up."""
        access, ask = self._access, self._owner.ask
        missing = _missing(request, access.network)
        if missing or request.each_time:
            asked = request._replace(command=access.command)
            topic = ("git", request.action, key)
            if not (ask and access.ask_user(topic, lambda: ask(asked), use_up=use_up).approved):
                raise self._denial(request, missing)
        if not (
            missing and _missing(request, access.network)
        ):  # it rests on grants, which the yes may have made
            access.hold(self._link, lambda network: not _missing(request, network))

    def _denial(self, request: GitRequest, missing: Sequence[Grant]) -> Refusal:
        if request.each_time:
            rule = "force, delete and push options need the user's yes each time"
            return self._access.deny("git", request.summary(), rule, None)
        rule = "not approved" + "; git -c commit.gpgSign=false commits unsigned" * (request.action == "sign")
        return self._access.deny("git", request.summary(), rule, missing[0])

    def _record(self, request: GitRequest) -> None:
        if self._owner.record:
            self._owner.record(request._replace(command=self._access.command))


def _missing(request: GitRequest, network: Network) -> list[Grant]:
    return [grant for grant in request.grants if not remotes.covered(grant, network.git)]


def _body(client: Peer, limit: int, problem: str) -> bytes:
    body = bytearray()
    for data in client.body():
        body += data
        if len(body) > limit:
            raise PolicyError(problem)
    return bytes(body)


def _named_remote(request: h11.Request) -> tuple[str, tuple[Update, ...]]:
    """The address that the client names, and the updates that it expects git to send."""
    try:
        about = json.loads(dict(request.headers)[b"git-remote"])
        expected = about["expected"][: ref_updates.MAX_LINES]
        return str(about["url"]), tuple(ref_updates.parse_update(str(line)) for line in expected)
    except (LookupError, TypeError, ValueError, RecursionError):
        raise Refusal(400, "The request names no remote.") from None


def _describe(update: Update, effect: Effect) -> str:
    branch = update.ref.removeprefix("refs/heads/")
    name = update.ref if branch == update.ref else f"branch {branch}"
    if effect == "delete":
        return f"DELETE {name}, now at {update.old[:12]}"
    forced = f"FORCE {name} from {update.old[:12]} to {update.new[:12]}"
    if effect == "force":
        return f"{forced}, which can discard commits"
    if effect == "force unknown":
        return f"{forced}, which DISCARDS commits that were never fetched here, perhaps someone else's"
    return f"push {name} (not forced)"


def _take(body: Iterator[bytes], buffer: bytearray, count: int) -> bytes:
    while len(buffer) < count:
        if (data := next(body, None)) is None:
            raise PolicyError("The push ends early.")
        buffer += data
    taken = bytes(buffer[:count])
    del buffer[:count]
    return taken


def _passed_headers(message: h11.Request | http.Answer) -> http.Headers:
    return [(name, value) for name, value in message.headers if name in _HEADERS]


def _download(client: Peer, server: Peer, response: http.Answer) -> None:
    http.download(server, client, h11.Response(status_code=200, headers=_passed_headers(response)))
