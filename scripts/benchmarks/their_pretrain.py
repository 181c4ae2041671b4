"""solo-learn's own main_pretrain.py, taught our `small_cnn`. This runs in the peers' Python.

Arguments: that script, a config file, and where to write the trained backbone's weights.
"""

import functools
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors.torch
from lightning.pytorch import Trainer


def main() -> None:
    script, config, out = map(Path, sys.argv[1:])
    cnns = runpy.run_path(str(Path(__file__).parents[2] / "solo/backbones/cnns.py"))
    base = import_module("solo.methods.base").BaseMethod
    base._BACKBONES["small_cnn"] = lambda method, **kwargs: cnns["SmallCNN"]()
    start, fit = Trainer.__init__, Trainer.fit

    @functools.wraps(start)
    def start_on_cpu(trainer: Trainer, **options: Any) -> None:
        options["devices"] = 1  # solo-learn wants a list, and a CPU a number
        start(trainer, **options)

    def fit_and_save(trainer: Trainer, model: Any, *args: Any, **kwargs: Any) -> None:
        fit(trainer, model, *args, **kwargs)
        weights = {name: t.cpu().contiguous() for name, t in model.backbone.state_dict().items()}
        safetensors.torch.save_file(weights, out)

    Trainer.__init__, Trainer.fit = start_on_cpu, fit_and_save  # type: ignore[assignment,method-assign]
    sys.argv = [str(script), "--config-path", str(config.parent), "--config-name", config.name]
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
