import pytest

from agent import config
from agent.model import Client, resolve
from agent.model import client as client_module


@pytest.fixture
def settings(workspace):
    return lambda **flags: config.load(flags, cwd=str(workspace), command="exec")


@pytest.fixture
def connect(settings, monkeypatch):
    """A client for a scripted server. Keywords go into the provider's table."""
    monkeypatch.setattr(client_module, "FIRST_BACKOFF", 0.001)
    clients = []

    def connect(server, model="gpt-5.5", flags=None, **table):
        free = {"input": 0, "output": 0}  # or each test would load the catalogue
        providers = {"test": {"base_url": server.url, "dialect": "openai", "price": free, **table}}
        chosen = settings(model=model, model_provider="test", model_providers=providers, **(flags or {}))
        clients.append(Client(resolve(chosen), chosen, cache_key="thread-1"))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()
