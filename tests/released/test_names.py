"""The names, signatures, flags and config keys of release 0.1.0 still exist."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import solo
from solo.cli import main
from tests.released import effects
from tests.released.signatures import breaks, describe
from tests.support import build, finish, start

LISTING = json.loads(Path(__file__).with_name("listing.json").read_text())
# The last release's manual shows none of these modules. It has the commands as `solo.NAME`.
NOT_IN_THE_MANUAL = ("solo.tools:", "solo.train:", "solo.data.builtin:")
EFFECTS = effects.entries()
# For `make test`
USUAL_KEYS = [
    *("backbone.frozen_share", "momentum.final_tau", "data.mean", "augmentations.0.rotate90.prob"),
    *("optimizer.final_weight_decay", "scheduler.min_lr", "checkpoint.keep_prev"),
    *("gradient_clip_val", "label_smoothing"),
]


def exists(place):
    try:
        pkgutil.resolve_name(place)
    except (ImportError, AttributeError):
        return False
    return True


def test_public_names_take_the_calls_that_they_took():
    problems = {}
    for place, signature in LISTING["public"].items():
        if place.startswith(NOT_IN_THE_MANUAL):
            continue
        if place == "solo.config:Config":  # its keys are given by name, so new ones go anywhere
            signature = [
                text.replace("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY") for text in signature
            ]
        if place == "solo.nn:SyncBatchNorm":  # its arguments are torch's, and 2.11 has no `bias`
            torchs = inspect.signature(torch.nn.BatchNorm1d).parameters
            signature = [text for text in signature if text.split()[0] in torchs]
        if not exists(place):
            problems[place] = ["it is gone"]
        elif signature is not None and (found := breaks(signature, pkgutil.resolve_name(place))):
            problems[place] = found
    assert problems == {}


@pytest.mark.parametrize(
    ("changed", "fits"),
    [
        (lambda a, b=1, *, c=None: 0, True),
        (lambda a, b=1, d=2, *, c=None, e=3: 0, True),
        (lambda a=0, b=1, c=None: 0, True),
        (lambda x, b=1, *, c=None: 0, False),
        (lambda a, d=2, b=1, *, c=None: 0, False),
        (lambda a, *, b=1, c=None: 0, False),
        (lambda a, b=2, *, c=None: 0, False),
        (lambda a, b, *, c=None: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=None, d: 0, False),
    ],
)
def test_the_comparison_of_signatures(changed, fits):
    assert (breaks(describe(lambda a, b=1, *, c=None: 0), changed) == []) == fits


def test_a_method_has_the_attributes_of_the_manual():
    model = build("byol")
    model.prepare(total_steps=4, steps_per_epoch=2)
    assert (model.step, model.length.total_steps, model.features_dim) == (0, 4, 12)
    assert model.options.proj_output_dim == model.cfg.method_kwargs.proj_output_dim == 16
    assert model.momentum_backbone is not model.backbone
    assert model.momentum_projector is not model.projector


def test_importing_solo_loads_no_more_than_its_errors():
    program = (
        "import sys, solo; print(*[m for m in sys.modules if m.startswith(('solo', 'torch'))])"
    )
    out, _ = finish(start(program=("-c", program)))
    assert set(out.split()) == {"solo", "solo.errors", "solo.lazy", "solo.terminal"}


@pytest.mark.parametrize("command", LISTING["flags"])
def test_a_command_has_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    offered = re.findall(r"[\w-]+", capsys.readouterr().out)
    assert set(LISTING["flags"][command]) <= set(offered)


def test_config_keys_can_be_read_and_set():
    defaults = solo.load_config({"method": "byol"})
    for key in LISTING["keys"]:
        value = defaults
        for part in key.split("."):
            value = value[0] if part == "0" else getattr(value, part)
        if not isinstance(value, dict):
            solo.load_config({"method": "byol"}, [f"{key}={json.dumps(value)}"])


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return effects.make_inputs(tmp_path_factory.mktemp("inputs"))


def test_every_config_key_is_tried_for_its_effect():
    elsewhere = [key for keys in effects.ELSEWHERE.values() for key in keys]
    assert {*EFFECTS, *elsewhere, *effects.WITHOUT_EFFECT} == set(LISTING["keys"])


@pytest.mark.slow
def test_a_run_without_a_change_has_the_same_outcome(inputs):
    assert effects.outcome(inputs, "seed=5") == effects.outcome(inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "key", [pytest.param(k, marks=() if k in USUAL_KEYS else pytest.mark.matrix) for k in EFFECTS]
)
def test_a_config_key_has_its_effect(key, inputs):
    part, override, context = EFFECTS[key]
    without = effects.outcome(inputs, *context)
    changed = effects.outcome(inputs, *context, override)
    assert without["error"] is None
    assert part == "error" or changed["error"] is None
    assert changed[part] != without[part]


def test_config_keys_take_their_choices():
    for override in LISTING["choices"]:
        assert solo.load_config({"method": "byol"}, [override]).method == "byol"


def test_methods_and_optimizers_take_their_options():
    for method, options in LISTING["methods"].items():
        if method == "distill":
            options = {**options, "teacher": "a/teacher"}
        cfg = solo.load_config({"method": method, "method_kwargs": options})
        assert {key: getattr(cfg.method_kwargs, key) for key in options} == options
    for name, options in LISTING["optimizers"].items():
        cfg = solo.load_config({"optimizer": {"name": name, "kwargs": options}})
        assert options.keys() <= cfg.optimizer.kwargs.keys()


def test_recipes_are_shipped():
    folder = Path(solo.__file__).parents[1] / "configs"
    assert [name for name in LISTING["recipes"] if not (folder / f"{name}.yaml").exists()] == []
