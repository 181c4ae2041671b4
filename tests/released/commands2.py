"""The commands that made files2/. They run in the folder that holds the files.

Do not edit them: the tests repeat them as a user would after an upgrade.
"""

HOME = "/tmp/solo-released-2"  # where the files were when they were made

_COMMON = [
    "data.num_workers=0",
    "optimizer.global_batch_size=8",
    "max_steps=6",
    "log_every_n_steps=1",
    "precision=64-true",
    "accelerator=cpu",
    "enable_progress_bar=false",
    "report.enabled=false",
]
_TABLE = ["data.train_path=table.csv", "data.group_column=patient"]
_KNN = ["knn_eval.enabled=true", "knn_eval.k=3"]
_RESNET = [
    "backbone.name=resnet18",
    "backbone.kwargs={channels: [4, 4, 6, 6], layers: [1, 1, 1, 1]}",
]
_VIT = ["backbone.name=vit_tiny", "backbone.kwargs={patch_size: 4, embed_dim: 12, depth: 1}"]
_PROJECTOR = ["method_kwargs.proj_hidden_dim=8", "method_kwargs.proj_output_dim=8"]
_LINEAR = ["linear", "backbone.weights=finished", "data.train_path=table.csv", *_COMMON]
ON_A_CPU = ["--workers=0", "--device=cpu"]

FINISHED = [
    *("pretrain", "method=dino", "run_dir=finished", "method_kwargs.num_prototypes=16"),
    *("optimizer.name=adamw", "optimizer.lr=0.02", "momentum.base_tau=0.7"),
    *_TABLE,
    *_KNN,
    *_COMMON,
    *_VIT,
    *_PROJECTOR,
]
# Each is stopped at step 3, in the middle of an epoch, and has its folder in the one of its name.
UNFINISHED = {
    "muon": [
        *("pretrain", "--config=fast/dino", "checkpoint.dir=muon"),
        *("method_kwargs.num_prototypes=16", "view_schedule=[{until: 0.7, size: 0.5}]"),
        *_TABLE,
        *_KNN,
        *_COMMON,
        *_RESNET,
        *_PROJECTOR,
    ],
    "adapted": [
        *("pretrain", "method=simclr", "backbone.weights=weights", "run_dir=adapted/run"),
        *("data.train_path=scans", "augmentations.0.crop_size=16"),
        *_COMMON,
        *_PROJECTOR,
    ],
    "supcon": [
        *("pretrain", "method=supcon", "run_dir=supcon/run"),
        *("data.split=all", "data.val_fraction=0.25"),
        *("scheduler.name=none", "scheduler.warmup_epochs=1"),
        *_TABLE,
        *_KNN,
        *_COMMON,
        *_VIT,
        *_PROJECTOR,
    ],
    "linear": [*_LINEAR, "run_dir=linear/run"],
}

_EVALUATE = ["evaluate", "finished", "--shots=all", *ON_A_CPU]
_CLASSES = [*_EVALUATE, "--train=images/train", "--val=images/val"]
PREDICTORS = {
    "classes/best": [*_CLASSES, "--out=classes"],
    "classes_whole/best": [*_CLASSES, "--fit=whole", "--teacher", "--out=classes_whole"],
    "classifier": [*_LINEAR, "run_dir=classifier"],
    "masks/best": [*_EVALUATE, "--train=scenes/train", "--val=scenes/val", "--out=masks"],
}
EXPORTS = {
    "export": ["export", "finished", "--format=timm", "--out=export"],
    "classes_export": ["export", "classes_whole/best", "--format=timm", "--out=classes_export"],
}
PACK = ["pack", "table.csv", "--group-column=patient", "--out=pack", "--workers=1"]
# File -> what follows `solo embed`
EMBEDDINGS = {
    "embeddings.parquet": ["finished", "images/val", "--patches"],
    "embeddings.npz": ["finished", "images/val"],
    "whole.npz": ["finished", "images/val", "--fit=whole", "--teacher"],
    "scans.npz": ["weights", "scans", "--size=16"],
}
# MODEL -> the images of which `expected/features.safetensors` has its features
MODELS = {
    "finished": "images/val",
    "finished/backbone": "images/val",
    "finished/last.ckpt": "images/val",
    "export": "images/val",
    "classes/best": "images/val",
    "muon": "images/val",
    "adapted/run": "scans",
}
