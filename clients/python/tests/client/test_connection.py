import inspect
import socket

import pytest
from support import TOKEN, Farm, half, run

import rollfarm
from rollfarm import Client, FarmError, FarmUnavailable


@pytest.fixture
def closed_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_retry_after_is_honoured(proxy):
    proxy.faults = [(429, {"Retry-After": "1"}), (503, {}), (502, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"})]
    list(proxy.client.jobs())
    times = [at for at, _, _ in proxy.requests]
    assert len(times) == 4 and times[1] - times[0] >= 1


def test_patience_ends(proxy):
    proxy.faults = [(503, {"Retry-After": "60"})]
    with Client(proxy.address, patience=5) as client, pytest.raises(FarmUnavailable) as caught:
        list(client.jobs())
    assert caught.value.status == 503 and len(proxy.requests) == 1


def test_a_command_is_repeated_only_if_it_cannot_have_run(proxy):
    with proxy.client.sandbox() as box:
        proxy.faults = [(429, {}), half]
        with pytest.raises(FarmUnavailable):
            box.exec("echo ran >> log")
        assert box.read("log") == b"ran\n"


def test_servers_are_tried_in_turn(farm, closed_address):
    with Client(f"{closed_address}, {farm.url}/") as client:
        assert list(client.jobs(name="no-such-name")) == []
    with Client(closed_address, patience=0.2) as client, pytest.raises(FarmUnavailable, match="ROLLFARM_URL"):
        list(client.jobs())


def test_a_wrong_token_is_final_and_never_shown(proxy):
    with Client(proxy.address, token="not-the-right-token") as client, pytest.raises(FarmError) as caught:
        list(client.jobs())
    assert caught.value.status == 401 and len(proxy.requests) == 1
    assert "not-the-right" not in f"{caught.value} {client!r}"


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://ann:secret@127.0.0.1", "http://", ",", "127.0.0.1:port"])
def test_bad_urls_are_refused(url):
    with pytest.raises(ValueError, match="URL"):
        Client(url)


def test_tls_needs_the_certificate(tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=farm"
    run("openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key)
    with Farm(tmp_path, "--tls-cert", cert, "--tls-key", key) as farm:
        with Client(farm.url, token=TOKEN) as client, pytest.raises(FarmError, match="ROLLFARM_CA"):
            list(client.jobs())
        monkeypatch.setenv("ROLLFARM_CA", str(cert))
        with Client(farm.url, token=TOKEN) as client:
            assert list(client.jobs()) == []


@pytest.mark.parametrize("name", ["Client", "Sandbox", "Process"])
def test_the_blocking_classes_match_their_twins(name):
    def public(kind):
        members = {key: value for key, value in vars(kind).items() if key[0] != "_" and key not in ("id", "raw")}
        return {key: inspect.signature(getattr(value, "fget", value)) for key, value in members.items()}

    assert public(getattr(rollfarm, name)) == public(getattr(rollfarm, "Async" + name))
