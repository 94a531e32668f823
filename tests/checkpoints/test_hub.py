"""The hub's client against a small server of our own, on the loopback address."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import adapters
import huggingface_hub
import numpy as np
import pytest
import tiny
from huggingface_hub import constants, file_download, hf_api
from safetensors.numpy import load_file, save

import jax_headgate as hg
from jax_headgate._checkpoints.hub import Repository

COMMIT, UNHELD_COMMIT = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as the repository `own/model`, or answers everything with `server.refusal`."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if self.server.hangs_up:
            self.close_connection = True
        elif self.server.refusal:
            self.reply(*self.server.refusal)
        elif UNHELD_COMMIT in path:
            self.reply(404, {})
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files.items()
            ]
            self.reply(200, {}, json.dumps(entries).encode())
        elif "/api/" in path:
            siblings = [{"rfilename": name} for name in files]
            commit = COMMIT if COMMIT in path else self.server.indexed_commit
            self.reply(200, {}, json.dumps({"id": "own/model", "sha": commit, "siblings": siblings}).encode())
        elif name in files:
            self.reply(200, {"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": COMMIT}, files[name])
        else:
            self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.refusal, server.hangs_up = {}, None, False
        server.indexed_commit = COMMIT
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Before 1.0, this module has a copy of its own.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (404, {"X-Error-Code": "RevisionNotFound"}, "has no revision 'step7'"),
        (404, {"X-Error-Code": "RepoNotFound"}, "not found on the hub at revision 'step7'"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "does not accept your token"),
        (429, {}, "rate limit"),
        (503, {}, r"hub is down \(status 503\)"),
    ],
)
def test_a_refusal_is_named(hub, status, headers, message):
    hub.refusal = status, headers
    with pytest.raises(OSError, match=message):
        hg.load_model("own/model", revision="step7")


def test_a_lost_connection_is_named(hub, monkeypatch):
    hub.files = {"config.json": b"{}"}
    repository = Repository("own/model", None, ["config.json"])
    hub.hangs_up = True
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its attempts.
    # Without the list of files that recent clients keep, it has to ask.
    monkeypatch.setattr("jax_headgate._checkpoints.hub.hasattr", lambda *_: False, raising=False)
    with pytest.raises(ConnectionError, match="no network connection to the hub"):
        repository.has("model.safetensors")


def test_a_mirror_whose_index_names_another_commit_still_gives_the_model(hub, checkpoint):
    hub.files = {path.name: path.read_bytes() for path in checkpoint("gpt2").iterdir()}
    hub.indexed_commit = UNHELD_COMMIT
    assert Repository("own/model", None, ["config.json"]).commit == COMMIT
    logits = hg.load_model("own/model")([tiny.rows("causal")[0]["prompt"]])[0]
    np.testing.assert_allclose(logits, tiny.stored("gpt2")["logits"], atol=5e-5)


def test_a_model_that_was_loaded_once_loads_at_once_without_a_connection(hub, checkpoint, monkeypatch):
    hub.files = {path.name: path.read_bytes() for path in checkpoint("gpt2").iterdir()}
    hg.load_model("own/model")
    hub.hangs_up = True
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("the client waited in order to try again"))
    logits = hg.load_model("own/model")([tiny.rows("causal")[0]["prompt"]])[0]
    np.testing.assert_allclose(logits, tiny.stored("gpt2")["logits"], atol=5e-5)


def test_one_file_is_preferred_to_shards_whatever_is_cached(hub, tmp_path):
    stored = tiny.stored("llama")
    shards = tiny.write(tmp_path / "shards", stored["config"], stored["shapes"], shards=2)
    hub.files = {path.name: path.read_bytes() for path in shards.iterdir()}
    single = {name: weight for path in shards.glob("*.safetensors") for name, weight in load_file(path).items()}
    hub.files["model.safetensors"] = save(single)
    for path in shards.glob("*.safetensors"):
        hub.files[path.name] = save({name: 2 * weight for name, weight in load_file(path).items()})

    huggingface_hub.snapshot_download("own/model", ignore_patterns="model.safetensors")
    logits = hg.load_model("own/model")([tiny.rows("causal")[0]["prompt"]])[0]
    np.testing.assert_allclose(logits, stored["logits"], atol=5e-5)


def test_with_only_pickles_the_message_says_how_to_convert_them(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    hub.files = {"config.json": json.dumps(tiny.stored("gpt2")["config"]).encode(), "pytorch_model.bin": b"pickle"}
    with pytest.raises(
        FileNotFoundError, match=rf"GPT2LMHeadModel.from_pretrained\('own/model', revision='{COMMIT}'\)"
    ):
        hg.load_model("own/model")


def test_an_adapter_and_its_base_are_found_by_name(hub, checkpoint, tmp_path):
    def serve(folder):
        hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def check(model):
        logits = hg.load_model(model)([tiny.rows("causal")[0]["prompt"]])[0, -1]
        np.testing.assert_allclose(logits, case["logits"], atol=1e-4)

    case = adapters.stored()["gpt2"]
    serve(adapters.write(tmp_path / "published", checkpoint("gpt2"), case))
    check("own/adapter")
    serve(checkpoint("gpt2"))
    local = adapters.write(tmp_path / "local", "own/model", case, revision="step7")
    check(local)
    assert (tmp_path / "cache/models--own--model/refs/step7").read_text() == COMMIT


def test_a_repository_with_another_kind_of_adapter_is_refused(hub, checkpoint):
    hub.files = {path.name: path.read_bytes() for path in checkpoint("gpt2").iterdir()}
    hub.files["adapter_config.json"] = b"{}"
    with pytest.raises(ValueError, match="has an adapter"):
        hg.load_model("own/model")
