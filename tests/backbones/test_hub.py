"""Models from the Hugging Face Hub, with a stand-in for its client, and weights in shards."""

import json
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import errors

import solo
from solo.backbones import hub

INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
OUTAGE = errors.LocalEntryNotFoundError("The connection was reset.")


def http_error(kind):
    return kind("401 Client Error.\n\nThe reason is on a later line.", response=mock.MagicMock())


@pytest.fixture
def sharded():
    """The folder `remote`, and the network that it holds."""
    net = timm.create_model("test_vit", num_classes=0).eval()
    Path("remote").mkdir()
    timm.models._hub.save_config_for_hf(net, "remote/config.json")
    state = net.state_dict()
    places = {name: SHARDS[number % 2] for number, name in enumerate(state)}
    for shard in SHARDS:
        part = {name: tensor for name, tensor in state.items() if places[name] == shard}
        safetensors.torch.save_file(part, f"remote/{shard}")
    Path("remote", INDEX).write_text(json.dumps({"weight_map": places}))
    return net


@pytest.fixture
def faults(monkeypatch):
    """File name -> the error that asking the Hub for it raises. Others come from `remote`."""
    raised = {}

    def download(repo, file, revision):
        if file in raised:
            raise raised[file]
        if not Path("remote", file).exists():
            raise errors.EntryNotFoundError(file)
        Path("cache").mkdir(exist_ok=True)
        Path("cache", file).write_bytes(Path("remote", file).read_bytes())
        return str(Path("cache", file).absolute())

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    hub.download.cache_clear()
    yield raised
    hub.download.cache_clear()


@pytest.mark.parametrize("model", ["remote", f"remote/{INDEX}", f"remote/{SHARDS[1]}", "a/b"])
def test_shards_load_as_one_model(sharded, faults, model):
    torch.testing.assert_close(solo.load_backbone(model).state_dict(), sharded.state_dict())


def test_shards_without_a_config_are_a_state_dict(sharded):
    Path("remote/config.json").unlink()
    loaded = solo.load_backbone("remote", backbone="test_vit")
    torch.testing.assert_close(loaded.state_dict(), sharded.state_dict())


def test_a_shard_that_is_missing_or_elsewhere_is_named(sharded):
    Path("remote", SHARDS[1]).unlink()
    with pytest.raises(solo.DataError, match=f"{SHARDS[1]} is missing"):
        solo.load_backbone("remote")
    Path("remote", INDEX).write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(solo.DataError, match="not the name of a file beside it"):
        solo.load_backbone("remote")


@pytest.mark.parametrize(
    ("file", "error", "said"),
    [
        ("config.json", http_error(errors.GatedRepoError), "gated model.*HF_TOKEN"),
        (INDEX, http_error(errors.GatedRepoError), "gated model.*huggingface.co/a/b,"),
        ("config.json", http_error(errors.RepositoryNotFoundError), "has no model of that name"),
        ("config.json", http_error(errors.RevisionNotFoundError), "has no revision v1"),
        ("config.json", http_error(errors.HfHubHTTPError), "try again.*on a later line"),
        ("config.json", errors.EntryNotFoundError("config.json"), "lacks a file.*config.json"),
        *((file, OUTAGE, "network.*was reset") for file in ("config.json", INDEX, SHARDS[1])),
        (INDEX, errors.EntryNotFoundError(INDEX), "has no model.safetensors or"),
    ],
)
def test_a_fault_of_the_hub_reads_as_what_it_is(sharded, faults, file, error, said):
    faults[file] = error
    with pytest.raises(solo.DataError, match=said):
        solo.load_backbone("a/b@v1")


def test_an_outage_does_not_hide_weights_that_are_cached(sharded, faults):
    faults["model.safetensors"] = OUTAGE
    torch.testing.assert_close(solo.load_backbone("a/b").state_dict(), sharded.state_dict())


def test_an_outage_does_not_pass_for_a_model_without_an_image_processor(sharded, faults):
    Path("remote/config.json").write_text('{"model_type": "vit"}')
    faults["preprocessor_config.json"] = OUTAGE
    with pytest.raises(solo.DataError, match="network connection"):
        solo.load_backbone("a/b")
