"""A bare repository on loopback: behind HTTPS with a password, and behind a real sshd with a key."""

import base64
import contextlib
import getpass
import gzip
import os
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.needs import missing, need

PASSWORD = "forge-9fK2mQ7xL4vB8nR1"
SSHD = "/usr/sbin/sshd"


def run(*argv, cwd=None):
    return subprocess.run(list(map(str, argv)), cwd=cwd, check=True, capture_output=True, text=True).stdout


class Forge(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.repository = folder, folder / "shop.git"
        self.requests = []  # each HTTPS request's line and headers, or "ssh" for a connection
        run("git", "init", "-q", "--bare", "-b", "main", self.repository)
        run("git", "-C", self.repository, "config", "receive.advertisePushOptions", "true")

    def refs(self):
        listed = run("git", "-C", self.repository, "for-each-ref", "--format=%(refname:short) %(objectname)")
        return dict(line.split() for line in listed.splitlines())

    def over_https(self, home):
        """Returns the address, and sets up the user's git: the certificate, and a helper with the login."""
        key, certificate = self.folder / "key.pem", self.folder / "certificate.pem"
        run(
            *(need("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-nodes", "-subj", "/CN=forge", "-addext", "subjectAltName=IP:127.0.0.2,DNS:forge.invalid"),
            *("-keyout", key, "-out", certificate),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        server = self.enter_context(ThreadingHTTPServer(("127.0.0.2", 0), _SmartHttp))
        server.socket, server.forge = context.wrap_socket(server.socket, server_side=True), self
        server.handle_error = lambda *_: None  # clients close once they have what they need
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.callback(server.shutdown)
        self.host, self.certificate, self.public = f"127.0.0.2:{server.server_port}", certificate, False
        (home / ".git-credentials").write_text(f"https://me:{PASSWORD}@{self.host}\n")
        with open(home / ".gitconfig", "a") as settings:
            settings.write(f"[credential]\nhelper = store\n[http]\nsslCAInfo = {certificate}\n")
        return f"https://{self.host}/shop.git"

    def over_ssh(self, home):
        """Returns the address, and sets up the user's key. Each connection gets an sshd of its own."""
        if not os.path.exists(SSHD):
            missing("sshd is not installed")
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # root's sshd insists on it
        (keys := home / ".ssh").mkdir(mode=0o700, exist_ok=True)
        for key in (self.folder / "host_key", keys / "id_ed25519"):
            run(need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key)
        (self.folder / "authorized_keys").write_text((keys / "id_ed25519.pub").read_text())
        (self.folder / "sshd_config").write_text(
            f"HostKey {self.folder}/host_key\nAuthorizedKeysFile {self.folder}/authorized_keys\n"
            "StrictModes no\nPasswordAuthentication no\nAcceptEnv GIT_PROTOCOL\nLogLevel QUIET\n"
            "KexAlgorithms curve25519-sha256\n"
        )
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        (keys / "known_hosts").write_text("forge " + (self.folder / "host_key.pub").read_text())
        (keys / "config").write_text(
            f"Host forge\nHostName 127.0.0.1\nPort {listener.getsockname()[1]}\nHostKeyAlias forge\n"
            f"IdentityFile {keys}/id_ed25519\nIdentitiesOnly yes\nUserKnownHostsFile {keys}/known_hosts\n"
        )
        with open(home / ".gitconfig", "a") as settings:  # ssh takes no notice of HOME
            settings.write("[core]\nsshCommand = ssh -F ~/.ssh/config\n")
        return f"{getpass.getuser()}@forge:{self.repository}"

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    self.requests.append("ssh")
                    sshd = subprocess.Popen(
                        [SSHD, "-i", "-f", self.folder / "sshd_config"], stdin=client, stdout=client
                    )
                    self.callback(sshd.wait)
                    self.callback(sshd.kill)


class _SmartHttp(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        forge, body = self.server.forge, self._body()
        forge.requests.append(f"{self.requestline}\n{self.headers}")
        service = self.path.replace("=", "/").rpartition("/")[2]
        login = "basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        given = self.headers.get("Authorization", "")
        if self.path.startswith("/shop/"):
            return self._answer(301, b"", Location=self.path.replace("/shop/", "/shop.git/"))
        if given[:6].lower() + given[6:] != login and not (forge.public and service == "git-upload-pack"):
            return self._answer(401, f"Not {given}".encode(), WWW_Authenticate='Basic realm="forge"')
        listing = self.command == "GET"
        output = subprocess.run(
            ["git", service[4:], "--stateless-rpc", *["--advertise-refs"] * listing, forge.repository],
            input=gzip.decompress(body) if self.headers["Content-Encoding"] else body,
            env=os.environ | {"GIT_PROTOCOL": self.headers.get("Git-Protocol", "")},
            stdout=subprocess.PIPE,
        ).stdout
        if listing:
            output = b"%04x# service=%b\n0000%b" % (len(service) + 15, service.encode(), output)
        kind = f"application/x-{service}-{'advertisement' if listing else 'result'}"
        return self._answer(200, output, Content_Type=kind, X_Echo=given)

    do_POST = do_GET

    def _body(self):
        if not self.headers["Transfer-Encoding"]:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(chunks)

    def _answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
