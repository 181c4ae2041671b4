"""A caller's own Python objects, on one process and on several."""

import pickle
import threading

import pytest

import solo
from solo.errors import ConfigError
from solo.train.objects import UserObjects


def test_objects_arrive_with_their_references_to_each_other():
    net = [1, 2]
    sent = UserObjects(backbone=net, callbacks=[net], transform=lambda image: image + 1)
    received = pickle.loads(pickle.dumps(sent))
    assert received.backbone == net
    assert received.callbacks[0] is received.backbone
    assert received.transform(1) == 2


def test_what_cannot_be_sent_is_named_before_any_process_starts(monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    overrides = ["method=simclr", "devices=2", "accelerator=cpu"]
    with pytest.raises(ConfigError, match=r"`val_dataset=` cannot be sent.*_thread\.lock"):
        solo.pretrain(None, overrides, dataset=[1], val_dataset=[threading.Lock()])


def test_what_cannot_be_rebuilt_is_explained():
    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(ConfigError, match=r"cannot be rebuilt.*no number"):
        pickle.loads(pickle.dumps(UserObjects(transform=Broken())))
