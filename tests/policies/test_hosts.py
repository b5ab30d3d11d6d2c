"""Pure functions: nothing here looks a name up or connects."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies import Network, PolicyError
from policies.hosts import allows, allows_address, normalize, parse_pattern

PUBLIC = "93.184.216.34"


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("Example.COM.", "example.com"),
        ("*.Example.com:0443", "*.example.com:443"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("[0:0::1]:80", "[::1]:80"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
    ],
)
def test_a_pattern_has_one_normal_form(text, normal):
    assert parse_pattern(text) == normal


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "*",
            "*.",
            "a.*.com",
            "*example.com",
            "a..com",
            "a.com..",
            "a.com\0.b.com",
            "a.com/x",
            "me@a.com",
        ),
        *(
            "a.com:0",
            "a.com:",
            "a b",
            "a.com\n",
            "2130706433",
            "0x7f.1",
            "010.0.0.1",
            "*.1.2.3.4",
            "fe80::1%eth0",
        ),
        *("localhost:80", "a" * 64 + ".com", "10.0.0.0/8"),
    ],
)
def test_what_is_not_a_pattern_is_refused(text):
    with pytest.raises(PolicyError):
        parse_pattern(text)


@given(st.text(alphabet="aA0x1.:*[]-%\0ß。\uff0f", max_size=12) | st.text(max_size=12))
def test_a_normal_form_is_stable_and_plain(text):
    for parse in (normalize, parse_pattern):
        try:
            normal = parse(text)
        except PolicyError:
            continue
        assert parse(normal) == normal
        assert set(normal) <= set("abcdefghijklmnopqrstuvwxyz0123456789-_.:*[]")


def test_only_the_named_hosts_and_ports_are_allowed():
    network = Network(hosts=("example.com:443", "*.example.org"))
    assert allows(network, "EXAMPLE.com.", 443) and allows(network, "a.b.example.org", 22)
    for host in ("a.example.com", "example.org", "badexample.org", "x.com\0.example.org", "*.example.org"):
        assert not allows(network, host, 443)
    assert not allows(network, "example.com", 80)
    assert not allows(Network(), "example.com", 443)


@pytest.mark.parametrize(
    "ip",
    [
        *(
            "127.0.0.2",
            "10.1.2.3",
            "169.254.169.254",
            "100.100.100.200",
            "168.63.129.16",
            "0.0.0.0",
            "224.0.0.1",
        ),
        *("::1", "fd00:ec2::254", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"),
    ],
)
def test_a_private_address_is_reachable_only_when_allowed_literally(ip):
    for network in (Network(hosts=("example.com",)), Network(public=True)):
        assert allows_address(network, "example.com", 80, PUBLIC)
        assert not allows_address(network, "example.com", 80, ip)
        assert not allows(network, ip, 80)
    assert allows_address(Network(hosts=(parse_pattern(ip),)), ip, 80, ip)
