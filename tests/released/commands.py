"""The commands that made the stored runs. They run in the folder that holds the files.

Do not edit them: the tests repeat them as a user would after an upgrade.
"""

HOME = "/tmp/solo-released"  # where the files were when they were made
STOPPED_AT = 3
STEPS = 6

_COMMON = [
    "data.train_path=images/train",
    "data.val_path=images/val",
    "data.num_workers=0",
    "optimizer.global_batch_size=8",
    f"max_steps={STEPS}",
    "log_every_n_steps=1",
    "precision=64-true",
    "accelerator=cpu",
    "enable_progress_bar=false",
    "report.enabled=false",
]
_RESNET = [
    "backbone.name=resnet18",
    "backbone.kwargs={channels: [4, 4, 6, 6], layers: [1, 1, 1, 1]}",
]
_VIT = [
    "backbone.name=vit_tiny",
    "backbone.kwargs={patch_size: 4, embed_dim: 12, depth: 2, drop_path_rate: 0.3}",
]
_PROJECTOR = ["method_kwargs.proj_hidden_dim=8", "method_kwargs.proj_output_dim=8"]

FINISHED = [
    *("pretrain", "method=byol", "run_dir=finished", "method_kwargs.pred_hidden_dim=8"),
    *("knn_eval.enabled=true", "knn_eval.k=3"),
    *_COMMON,
    *_VIT,
    *_PROJECTOR,
]
# Each is stopped in the middle of an epoch, and has its folder in the one of its name.
UNFINISHED = {
    "teacher": [
        *("pretrain", "method=byol", "run_dir=teacher/run", "method_kwargs.pred_hidden_dim=8"),
        *("optimizer.name=lars", "optimizer.lr=20", "knn_eval.enabled=true", "knn_eval.k=3"),
        *_COMMON,
        *_RESNET,
        *_PROJECTOR,
    ],
    "queue": [
        *("pretrain", "--config=cifar10/mocov2plus", "data.dataset=custom", "checkpoint.dir=queue"),
        *("method_kwargs.queue_size=40", "scheduler.warmup_epochs=0.5"),
        *_COMMON,
        *_RESNET,
        *_PROJECTOR,
    ],
    "vit": [
        *("pretrain", "method=dino", "checkpoint.dir=vit", "method_kwargs.num_prototypes=16"),
        *("optimizer.name=adamw", "optimizer.lr=0.1", "optimizer.layer_decay=0.8"),
        *_COMMON,
        *_VIT,
        *_PROJECTOR,
    ],
    "linear": ["linear", "pretrained_feature_extractor=finished", "run_dir=linear/run", *_COMMON],
}

SWEEP = ["sweep", "sweep.yaml", "--out=sweep", *_COMMON, *_VIT, *_PROJECTOR]
PACK = ["pack", "images/train", "--out=pack", "--shard-size=20", "--workers=1"]
EMBED = ["embed", "finished", "images/val", "--workers=0", "--device=cpu"]
EXPORT = ["export", "finished", "--format=timm", "--out=export"]
