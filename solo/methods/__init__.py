"""Self-supervised methods. Each is a LightningModule built from a config."""

from solo.batch import Batch, Geometry, Output, cross_view_pairs
from solo.config.registry import METHODS, Needs
from solo.methods.all4one import All4One
from solo.methods.barlow_twins import BarlowTwins
from solo.methods.base import BaseMethod, register
from solo.methods.byol import BYOL
from solo.methods.deepclusterv2 import DeepClusterV2
from solo.methods.dino import DINO
from solo.methods.dinov2 import DINOv2
from solo.methods.distill import Distill
from solo.methods.ibot import IBOT
from solo.methods.ijepa import IJEPA
from solo.methods.lejepa import LeJEPA
from solo.methods.linear import LinearModel
from solo.methods.mae import MAE
from solo.methods.mocov2plus import MoCoV2Plus
from solo.methods.mocov3 import MoCoV3
from solo.methods.momentum import BaseMomentumMethod
from solo.methods.nnbyol import NNBYOL
from solo.methods.nnclr import NNCLR
from solo.methods.nnsiam import NNSiam
from solo.methods.per_step import per_step
from solo.methods.ressl import ReSSL
from solo.methods.simclr import SimCLR
from solo.methods.simsiam import SimSiam
from solo.methods.supcon import SupCon
from solo.methods.swav import SwAV
from solo.methods.vibcreg import VIbCReg
from solo.methods.vicreg import VICReg
from solo.methods.wmse import WMSE

__all__ = [
    "BYOL",
    "DINO",
    "IBOT",
    "IJEPA",
    "MAE",
    "METHODS",
    "NNBYOL",
    "NNCLR",
    "WMSE",
    "All4One",
    "BarlowTwins",
    "BaseMethod",
    "BaseMomentumMethod",
    "Batch",
    "DINOv2",
    "DeepClusterV2",
    "Distill",
    "Geometry",
    "LeJEPA",
    "LinearModel",
    "MoCoV2Plus",
    "MoCoV3",
    "NNSiam",
    "Needs",
    "Output",
    "ReSSL",
    "SimCLR",
    "SimSiam",
    "SupCon",
    "SwAV",
    "VICReg",
    "VIbCReg",
    "cross_view_pairs",
    "per_step",
    "register",
]
