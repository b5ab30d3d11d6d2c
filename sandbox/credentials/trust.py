"""Whom commands trust (the user's authorities and the proxy's), and whom the proxy trusts (the user's)."""

import os
import re
import ssl
import warnings
from collections.abc import Callable, Iterable, Mapping

from policies.helpers import could_write
from policies.paths import unique
from policies.permissions import Permissions
from sandbox.common import files

# Most of these replace a tool's authorities, so the file that they name holds the system's too.
BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",  # OpenSSL, Go, uv
    *("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CARGO_HTTP_CAINFO"),
    "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile",  # npm ignores Node's variable once an .npmrc names a file
    *("AWS_CA_BUNDLE", "DENO_CERT", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", "NIX_SSL_CERT_FILE"),
    *("BUNDLE_SSL_CA_CERT", "CONDA_SSL_VERIFY"),
)
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Arch, Alpine
    "/etc/pki/tls/certs/ca-bundle.crt",  # Fedora
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # macOS
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_MAX_BUNDLE = 8 << 20

Put = Callable[[str, bytes], str | None]  # stores a file where commands read it, and returns its path


def variables(authorities: Iterable[bytes], given: Mapping[str, str], put: Put) -> dict[str, str]:
    """What to lay over `given`. Only certificates are copied from the user's files, never a key."""
    pem = b"\n".join((*authorities, *(files.read(path, _MAX_BUNDLE) or b"" for path in _bundles(given))))
    certificates = list(dict.fromkeys(_CERTIFICATE.findall(pem)))
    result = {}
    if bundle := put("ca.pem", b"\n".join(certificates) + b"\n"):
        names = {name.lower() for name in BUNDLE_VARIABLES}  # npm reads its own in either case
        result = dict.fromkeys(
            (*BUNDLE_VARIABLES, *(name for name in given if name.lower() in names)), bundle
        )
        if wgetrc := put("wgetrc", f"ca_certificate = {bundle}\n".encode()):
            result["WGETRC"] = given.get("WGETRC", wgetrc)
    if store := put("ca.p12", _java_store(certificates)):
        option = f'-Djavax.net.ssl.trustStore="{store}"'
        result["JAVA_TOOL_OPTIONS"] = f"{given.get('JAVA_TOOL_OPTIONS', '')} {option}".lstrip()
    # From Go 1.27 on, this has macOS builds read SSL_CERT_FILE.
    result["GODEBUG"] = f"x509sslcertoverrideplatform=1,{given.get('GODEBUG', '')}".rstrip(",")
    return result


def origin_context(permissions: Permissions) -> ssl.SSLContext:
    """Verifies the real host. A file that commands can write has no say in who gets a secret."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for path in (*_bundles(os.environ), os.environ.get("SSL_CERT_DIR", "")):
        if path.startswith("/") and not could_write(path, permissions):
            try:
                context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path, None)))
            except OSError:
                pass  # missing or damaged, so it vouches for nobody
    return context


def _bundles(environ: Mapping[str, str]) -> tuple[str, ...]:
    candidates = (*_SYSTEM_BUNDLES, ssl.get_default_verify_paths().openssl_cafile)
    system = next((path for path in candidates if os.path.isfile(path)), "")
    return unique(filter(None, (system, *(environ.get(name) for name in BUNDLE_VARIABLES))))


def _java_store(certificates: list[bytes]) -> bytes:
    from cryptography import x509  # git's relay uses this module too, and needs none of it
    from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

    entries = []
    with warnings.catch_warnings(action="ignore"):  # some old roots have a serial number of zero
        for number, pem in enumerate(certificates):
            try:
                entries.append(pkcs12.PKCS12Certificate(x509.load_pem_x509_certificate(pem), b"%d" % number))
            except (ValueError, x509.InvalidVersion):
                continue  # one damaged certificate must not cost the rest
    return pkcs12.serialize_java_truststore(entries, NoEncryption())
