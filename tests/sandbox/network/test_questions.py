import queue
import threading

import pytest

from policies.permissions import Network
from sandbox.network import questions


@pytest.fixture
def user():
    def ask(host, port):
        ask.asked.put((host, port))
        return ask.answers.get()

    ask.asked, ask.answers = queue.Queue(), queue.Queue()
    yield ask
    ask.answers.put(False)


@pytest.mark.parametrize(("answer", "status"), [(True, 200), (False, 403), ("yes", 403)])
def test_many_connections_wait_on_one_question(rig, echoing, user, answer, status):
    proxy = rig(ask=user)
    clients = [proxy.knock(echoing.address) for _ in range(20)]
    assert user.asked.get(timeout=30) == (echoing.host, echoing.port)
    assert echoing.connections == 0
    user.answers.put(answer)
    assert {proxy.status(client) for client in clients} == {status}
    assert user.asked.empty()


def test_an_answer_stands_until_it_is_forgotten(rig, echoing, user):
    proxy = rig(ask=user)
    user.answers.put(True), user.answers.put(False)
    first, _ = proxy.tunnel(echoing.address), proxy.tunnel(echoing.address)
    proxy.gateway.end(1, leftovers=False)
    proxy.gateway.update(Network())
    assert proxy.status(proxy.knock(echoing.address)) == 403
    first.sendall(b"on")
    assert first.recv(2) == b"on"


def test_an_answer_that_became_a_grant_ends_with_the_grant(rig, echoing):
    answers = [False, True]

    def always(host, port):
        if answers[-1]:
            proxy.gateway.update(Network(hosts=(echoing.address,)))
        return answers.pop()

    proxy = rig(ask=always)
    client = proxy.tunnel(echoing.address)
    proxy.gateway.update(Network())
    assert client.recv(1) == b""
    assert proxy.status(proxy.knock(echoing.address)) == 403


def test_an_open_question_holds_up_no_other_host_and_resolves_nothing(rig, site, user, dns):
    proxy = rig(site.address, ask=user)
    proxy.knock("app.example.com:443")
    user.asked.get(timeout=30)
    assert proxy.get(site.url).endswith(b"hello")
    assert dns.asked == []


def test_a_yes_to_a_name_does_not_open_a_private_address(rig, site, dns):
    dns.names["app.example.com"] = [site.host]
    assert b"private address" in rig(ask=lambda *_: True).get(f"http://app.example.com:{site.port}")
    assert site.connections == 0


def test_a_question_that_fails_denies(rig, site):
    assert b" 403 " in rig(ask=lambda *_: 1 / 0).get(site.url)


def test_a_question_that_times_out_denies(rig, site, user, monkeypatch):
    monkeypatch.setattr(questions, "ANSWER_TIMEOUT", 0.05)
    assert b"no answer" in rig(ask=user).get(site.url)
    assert site.connections == 0


def test_questions_past_the_limit_deny_at_once(rig, site, user, monkeypatch):
    monkeypatch.setattr(questions, "MAX_OPEN", 1)
    proxy = rig(ask=user)
    proxy.knock("app.example.com:443")
    user.asked.get(timeout=30)
    assert b"too many questions" in proxy.get(site.url)


def test_closing_releases_those_who_wait(user):
    held, decisions = questions.Questions(), []
    waiter = threading.Thread(target=lambda: decisions.append(held.ask(1, "key", lambda: user("host", 1))))
    waiter.start()
    user.asked.get(timeout=30)
    held.close()
    waiter.join(30)
    assert "no answer" in decisions[0].reason


def test_a_command_that_asks_without_end_keeps_only_its_latest_answers(monkeypatch):
    monkeypatch.setattr(questions, "MAX_ANSWERS", 2)
    held, asked = questions.Questions(), []
    for key in "abbca":
        held.ask(1, key, lambda key=key: asked.append(key))
    assert asked == list("abca")
