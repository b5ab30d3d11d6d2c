import contextlib
import ipaddress
import queue
import socket
import ssl
import subprocess

import pytest

from policies.permissions import Network, Permissions
from sandbox.network.gateway import Gateway
from sandbox.network.lazy_keyring import LazyKeyring
from sandbox.network.shared import Callbacks
from tests.support.needs import need
from tests.support.servers import Server, Site, echo


class Rig:
    """A gateway with its proxy on a port of the host, and a record of its callbacks."""

    def __init__(self, stack, network, ask, workspace):
        self.stack, self.denials, self.reached = stack, [], []
        self.failures = queue.SimpleQueue()
        callbacks = Callbacks(
            ask=ask and (lambda to: ask(to.host, to.port)),
            on_denial=lambda denial, tag: self.denials.append(denial),
            on_host=lambda *to: self.reached.append(to),
            on_failure=self.failures.put,
            keyring=LazyKeyring(lambda: Permissions.workspace_write(workspace), None, lambda _: None),
        )
        self.gateway = Gateway(network, callbacks)
        stack.callback(self.gateway.close)
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.gateway.serve(listener)

    def connect(self, data=b"", port=None):
        client = self.stack.enter_context(socket.create_connection(("127.0.0.1", port or self.port), 30))
        client.sendall(data)
        return client

    def exchange(self, data):
        client = self.connect(data)
        client.shutdown(socket.SHUT_WR)
        return self.rest(client)

    def get(self, url, headers=""):
        return self.exchange(f"GET {url} HTTP/1.1\r\nHost: x\r\n{headers}\r\n".encode())

    def knock(self, address):
        return self.connect(f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n\r\n".encode())

    def tunnel(self, address):
        client = self.knock(address)
        assert self.status(client) == 200
        return client

    @staticmethod
    def status(client):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            byte = client.recv(1)
            assert byte, head
            head += byte
        return int(head.split()[1])

    @staticmethod
    def rest(client):
        return b"".join(iter(lambda: client.recv(65536), b""))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def rig(stack, workspace):
    return lambda *hosts, ask=None, **fields: Rig(stack, Network(hosts=hosts, **fields), ask, workspace)


@pytest.fixture
def site(stack):
    return stack.enter_context(Site())


@pytest.fixture
def echoing(stack):
    return stack.enter_context(Server(echo))


@pytest.fixture(autouse=True)
def dns(monkeypatch):
    """The only resolver: `dns.names` maps a name to loopback addresses. Nothing else can be dialled."""
    real = socket.getaddrinfo

    def resolve(host, port, *args, **kwargs):
        try:
            addresses = [str(ipaddress.ip_address(host))]
        except ValueError:
            resolve.asked.append(host)
            addresses = resolve.names.get(host)
        if not addresses or not all(ipaddress.ip_address(address).is_loopback for address in addresses):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [entry for address in addresses for entry in real(address, port, *args, **kwargs)]

    resolve.names, resolve.asked = {}, []
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return resolve


@pytest.fixture
def secure_site(stack, outside):
    key, certificate = outside / "key.pem", outside / "certificate.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    names = "subjectAltName=IP:127.0.0.2,DNS:app.example.com"
    command = [need("openssl"), *options.split(), names, "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    site = stack.enter_context(Site(tls=context))
    site.certificate = str(certificate)
    return site
