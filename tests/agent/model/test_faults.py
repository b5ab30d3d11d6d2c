import itertools
import socket
import ssl
import subprocess
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from agent.items import message
from agent.model import Aborted, ContextOverflow, Flagged, ModelError, Rejected, transport
from agent.model import client as client_module
from agent.model.errors import Transient, Unauthorized, classify
from tests.support.needs import need
from tests.support.responses import (
    Json,
    Reply,
    ResponsesServer,
    Stream,
    call,
    cut,
    endless,
    events,
    frame,
    overflow,
    reasoning,
    say,
    stall,
    status,
)
from tests.support.wires import ROUTES, WiresServer

HELLO = [message("user", "hello")]


def failed(code, text="scripted"):
    return Stream(
        [frame({"type": "response.failed", "response": {"error": {"code": code, "message": text}}})]
    )


def forever(chunk):
    while True:
        time.sleep(0.005)
        yield chunk


def test_a_stream_cut_at_any_event_or_within_one_yields_only_the_retried_call(connect):
    lost, kept = [reasoning("hm"), say("so"), call("shell", command="lost")], [call("shell", command="kept")]
    whole = b"".join(map(frame, events(lost)))
    faults = [cut(lost, after) for after in range(len(events(lost)))]
    faults += [Stream([whole[:size]], then) for size in (9, 500, len(whole) - 9) for then in ("drop", "end")]
    with ResponsesServer([step for fault in faults for step in (fault, kept)]) as server:
        client, retries = connect(server), []
        for _ in faults:
            assert client.respond("", [], HELLO, on_retry=retries.append).items == kept
    assert len(retries) == len(faults)
    assert len(set(server.raw)) == 1


@pytest.mark.parametrize("fault", [stall(after=0), stall([say("x")]), Stream(forever(b": ping\n\n"))])
def test_a_stalled_stream_is_given_up_and_retried(connect, fault):
    answer = say("done")
    with ResponsesServer(itertools.chain([fault], itertools.repeat(answer))) as server:
        assert connect(server, stream_idle_timeout_ms=200).respond("", [], HELLO).items == [answer]


@pytest.mark.parametrize("share", [0, 0.5, 0.7])
@pytest.mark.parametrize("wire", ROUTES)
def test_a_reply_that_hangs_on_any_wire_yields_only_the_retried_call(connect, wire, share):
    lost, kept = (call("shell", command=word) for word in ("lost", "kept"))

    def hang(request):
        return server.cut(wire, Reply([say("so"), lost], 9), share)._replace(then="hold")

    with WiresServer(itertools.chain([hang], itertools.repeat(kept))) as server:
        items = connect(server, wire_api=wire, stream_idle_timeout_ms=200).respond("", [], HELLO).items
    assert [item["arguments"] for item in items] == [kept["arguments"]]


@pytest.mark.parametrize("fault", [endless(), Stream(itertools.repeat(b"data: " + b"x" * 65536))])
def test_an_endless_stream_is_refused_at_the_size_limit(connect, monkeypatch, fault):
    monkeypatch.setattr(transport, "MAX_REPLY", 2 << 20)
    with ResponsesServer([fault]) as server, pytest.raises(ModelError, match="within 2 MiB"):
        connect(server).respond("", [], HELLO)


def test_an_endless_trickle_is_refused_at_the_time_limit(connect, monkeypatch):
    monkeypatch.setattr(client_module, "MAX_DURATION", 0.05)
    trickle = Stream(forever(frame({"type": "keepalive"})))
    with ResponsesServer([trickle]) as server, pytest.raises(ModelError, match="did not end"):
        connect(server).respond("", [], HELLO)


def test_a_storm_is_ridden_out(connect):
    storm = [
        status(429),
        status(500),
        Json(b"<h1>Bad gateway</h1>", 502),
        failed("server_is_overloaded"),
        cut([]),
    ]
    with ResponsesServer([*storm, answer := say("done")]) as server:
        assert connect(server).respond("", [], HELLO).items == [answer]


@pytest.mark.parametrize(
    ("fault", "attempts"), [(status(429), 5), (status(503), 5), (failed("server_error"), 6)]
)
def test_retries_are_bounded(connect, fault, attempts):
    with ResponsesServer(itertools.repeat(fault)) as server, pytest.raises(ModelError, match="Gave up"):
        connect(server).respond("", [], HELLO)
    assert len(server.raw) == attempts


def test_an_endpoint_that_is_down_fails_and_is_named(connect):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        with pytest.raises(ModelError, match=f"(?s){url}.*refused.*5 attempts"):
            connect(SimpleNamespace(url=url)).respond("", [], HELLO)


@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        (status(401, "invalid_api_key"), "set `env_key`"),
        (status(429, "insufficient_quota"), "quota is spent"),
        (status(429, "organization_usage_limit_exceeded"), "have it raised"),
        (failed("insufficient_quota"), "quota is spent"),
        (status(429, "subscription_sharing_usage_limit_exceeded"), "plan's limit"),
        (failed("invalid_prompt", "flagged"), "flagged"),
        (status(404), "base URL"),
        (status(400, message="bad field"), "bad field"),
        (status(500, headers={"x-should-retry": "false"}), "HTTP 500"),
        (status(429, headers={"Retry-After": "3600"}), "3600 s"),
    ],
)
def test_what_no_retry_can_mend_is_tried_once(connect, fault, fix):
    with ResponsesServer(itertools.repeat(fault)) as server, pytest.raises(ModelError, match=fix):
        connect(server).respond("", [], HELLO)
    assert len(server.raw) == 1


@pytest.mark.parametrize(
    ("code", "said", "kind", "fix"),
    [
        (400, "Your credit balance is too low to access the Anthropic API.", ModelError, "quota is spent"),
        (400, "You have reached your specified workspace API usage limits.", ModelError, "have it raised"),
        (429, "You have reached your API usage limits: your organization has", ModelError, "have it raised"),
        (400, "Function tools with reasoning_effort are not supported for gpt-6-sol", ModelError, "wire_api"),
        (400, "Please pass a valid API key", Unauthorized, ""),
        (400, "Output blocked by content filtering policy", Flagged, ""),
        (403, 'a/b requires moderation on Azure. Your input was flagged for "violence".', Flagged, ""),
        (403, "Request blocked: prompt injection patterns detected", Flagged, ""),
        (404, "No endpoints found that support image input", Rejected, ""),
        (400, "Input is too long for requested model.", ContextOverflow, ""),
        (400, "messages.3: bad text 'Your credit balance is too low'", Rejected, ""),
        (429, "Rate limited", Transient, ""),
    ],
)
def test_a_failure_with_no_code_of_its_own_is_known_by_its_words(code, said, kind, fix):
    error = classify({"error": {"type": "invalid_request_error", "message": said}}, code)
    assert type(error) is kind and fix in str(error)


def test_openrouters_own_name_for_a_failure_is_read():
    body = {"error": {"code": 400, "message": "no", "metadata": {"error_type": "content_policy_violation"}}}
    assert isinstance(classify(body), Flagged)


def test_a_refused_key_is_named_by_where_it_came_from(connect, monkeypatch):
    monkeypatch.setenv("WORK_KEY", "a-wrong-key")
    with (
        ResponsesServer([status(401)]) as server,
        pytest.raises(ModelError, match="Check the key in WORK_KEY"),
    ):
        connect(server, env_key="WORK_KEY").respond("", [], HELLO)


def test_retry_after_is_waited_out(connect):
    with ResponsesServer([status(429, headers={"Retry-After": "0.2"}), say("done")]) as server:
        connect(server).respond("", [], HELLO)
    assert server.times[1].arrived - server.times[0].sent >= 0.2


def test_each_way_of_naming_a_wait_is_read():
    assert classify({}, 429, {"retry-after-ms": "250", "retry-after": "9"}).delay == 0.25
    assert 50 < classify({}, 503, {"retry-after": formatdate(time.time() + 60, usegmt=True)}).delay <= 60
    assert classify({"code": "rate_limit_exceeded", "message": "Please try again in 1.5s."}).delay == 1.5
    waits = ("55.5s", "1m30s", "7h0m2s", "250ms", "2 seconds", "9 milliseconds")
    gemini = [[{"error": {"message": f"{'* Quota exceeded. ' * 50}Please retry in {w}."}}] for w in waits]
    assert [classify(body, 429).delay for body in gemini] == [55.5, 90, 25202, 0.25, 2, None]
    assert [classify({}, 429, {"retry-after": text}).delay for text in ("-1", "nan", "soon")] == [None] * 3


@pytest.mark.parametrize(
    ("fault", "window"),
    [
        (overflow(), None),
        (failed("context_length_exceeded"), None),
        (Json({"error": {"code": 400, "type": "exceed_context_size_error", "n_ctx": 4096}}, 400), 4096),
        (status(400, message="This model's maximum context length is 8192 tokens."), None),
        (status(400, message="The engine prompt length 9000 exceeds the max_model_len 8192."), None),
        (Json({"error": "However, the model is loaded with context length of only 4096 tokens"}, 400), None),
        (status(400, message="prompt is too long: 210000 tokens > 200000 maximum"), None),
    ],
)
def test_an_overflow_is_told_apart(connect, fault, window):
    with ResponsesServer([fault]) as server, pytest.raises(ContextOverflow) as raised:
        connect(server).respond("", [], HELLO)
    assert raised.value.window == window


def test_secrets_never_reach_an_error_or_a_retry_notice(connect, monkeypatch):
    secrets = ["sk-test-key-0123", "header-secret-1", "query-secret-22"]
    monkeypatch.setenv("TEST_KEY", secrets[0])
    echo = "x" * 590 + " ".join(secrets) * 40
    table = {"env_key": "TEST_KEY", "http_headers": {"X-Auth": secrets[1]}, "query_params": {"k": secrets[2]}}
    with ResponsesServer(
        [status(500, message=echo), failed("odd", echo), status(401, message=echo)]
    ) as server:
        client, said = connect(server, **table), []
        with pytest.raises(ModelError, match=r"\[secret\]") as raised:
            client.respond("", [], HELLO, on_retry=said.append)
    text = repr([said, raised.value, client.provider])
    assert len(said) == 2
    assert not [secret for secret in secrets if secret[:8] in text]


def test_a_redirect_is_not_followed(connect):
    with ResponsesServer([say("no")]) as other:
        moved = status(307, headers={"Location": f"{other.url}/responses"})
        with (
            ResponsesServer([moved]) as server,
            pytest.raises(ModelError, match="Redirects are not followed"),
        ):
            connect(server).respond("", [], HELLO)
    assert not other.connections


@pytest.mark.parametrize(
    "fault", [stall(after=0), stall([say("x")]), status(429, headers={"Retry-After": "119"})]
)
def test_abort_ends_a_wait_and_holds_until_reset(connect, fault):
    def abort_soon(request):
        threading.Timer(0.05, client.abort).start()
        return fault

    with ResponsesServer([abort_soon, answer := say("done")]) as server:
        client = connect(server)
        for _ in range(2):
            with pytest.raises(Aborted):
                client.respond("", [], HELLO)
        client.reset()
        assert client.respond("", [], HELLO).items == [answer]


def test_abort_hangs_up_so_that_the_server_stops_generating(connect):
    with ResponsesServer([stall([say("x")])]) as server:
        client = connect(server)
        with pytest.raises(Aborted):
            client.respond("", [], HELLO, on_delta=lambda *delta: client.abort())
        while server.connections[0].fileno() != -1:
            time.sleep(0.005)


def test_tls_is_verified_and_can_be_aborted(connect, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    options = [
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run([need("openssl"), *options, "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ResponsesServer([stall([say("x")]), answer := say("ok")], tls=context) as server:
        with pytest.raises(ModelError, match="SSL_CERT_FILE"):
            connect(server).respond("", [], HELLO)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        client = connect(server)
        with pytest.raises(Aborted):
            client.respond("", [], HELLO, on_delta=lambda *delta: client.abort())
        while server.connections[0].fileno() != -1:
            time.sleep(0.005)
        client.reset()
        assert client.respond("", [], HELLO).items == [answer]


def test_one_connection_serves_many_requests(connect):
    with ResponsesServer(itertools.repeat(say("ok"))) as server:
        client = connect(server)
        for _ in range(30):
            client.respond("", [], HELLO)
    assert len(server.connections) == 1


def test_a_server_that_never_ends_its_streams_is_not_waited_for_and_leaks_nothing(connect):
    answer = say("ok")
    held = Stream([frame(event) for event in events([answer])], "hold")
    with ResponsesServer(itertools.repeat(held)) as server:
        client = connect(server)
        for _ in range(20):
            assert client.respond("", [], HELLO).items == [answer]
        while sum(connection.fileno() != -1 for connection in server.connections) > 1:
            time.sleep(0.005)


def test_a_refused_reasoning_summary_is_dropped(connect):
    with ResponsesServer([status(400, "unsupported_value", param="reasoning.summary"), say("ok")]) as server:
        connect(server).respond("", [], HELLO)
    assert [request["reasoning"] for request in server.requests] == [
        {"effort": "medium", "summary": "auto"},
        {"effort": "medium"},
    ]
