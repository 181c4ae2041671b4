"""Self-supervised methods. Each is a LightningModule built from a config."""

from functools import partial
from typing import TYPE_CHECKING

from solo.batch import Batch, Geometry, Output, cross_view_pairs
from solo.config.declaration import Needs
from solo.lazy import submodule
from solo.methods.adapt import Adapt
from solo.methods.aim import AIM
from solo.methods.all4one import All4One
from solo.methods.barlow_twins import BarlowTwins
from solo.methods.base import METHODS, BaseMethod, BaseMomentumMethod, register
from solo.methods.byol import BYOL
from solo.methods.capi import CAPI
from solo.methods.dcl import DCL
from solo.methods.deepclusterv2 import DeepClusterV2
from solo.methods.densecl import DenseCL
from solo.methods.detcon import DetCon
from solo.methods.dino import DINO
from solo.methods.dinov2 import DINOv2
from solo.methods.dinov3 import DINOv3
from solo.methods.directclr import DirectCLR
from solo.methods.distill import Distill
from solo.methods.fastsiam import FastSiam
from solo.methods.frossl import FroSSL
from solo.methods.ibot import IBOT
from solo.methods.ijepa import IJEPA
from solo.methods.lejepa import LeJEPA
from solo.methods.linear import LinearModel
from solo.methods.mae import MAE
from solo.methods.mmcr import MMCR
from solo.methods.mocov2plus import MoCoV2Plus
from solo.methods.mocov3 import MoCoV3
from solo.methods.msn import MSN, PMSN
from solo.methods.nnbyol import NNBYOL
from solo.methods.nnclr import NNCLR
from solo.methods.nnsiam import NNSiam
from solo.methods.per_step import per_step
from solo.methods.pixio import Pixio
from solo.methods.ressl import ReSSL
from solo.methods.simclr import SimCLR
from solo.methods.simmim import SimMIM
from solo.methods.simsiam import SimSiam
from solo.methods.smog import SMoG
from solo.methods.supcon import SupCon
from solo.methods.swav import SwAV
from solo.methods.tico import TiCo
from solo.methods.vibcreg import VIbCReg
from solo.methods.vicreg import VICReg
from solo.methods.vicregl import VICRegL
from solo.methods.visreg import VISReg
from solo.methods.wmse import WMSE

__all__ = [
    "AIM",
    "BYOL",
    "CAPI",
    "DCL",
    "DINO",
    "IBOT",
    "IJEPA",
    "MAE",
    "METHODS",
    "MMCR",
    "MSN",
    "NNBYOL",
    "NNCLR",
    "PMSN",
    "WMSE",
    "Adapt",
    "All4One",
    "BarlowTwins",
    "BaseMethod",
    "BaseMomentumMethod",
    "Batch",
    "DINOv2",
    "DINOv3",
    "DeepClusterV2",
    "DenseCL",
    "DetCon",
    "DirectCLR",
    "Distill",
    "FastSiam",
    "FroSSL",
    "Geometry",
    "LeJEPA",
    "LinearModel",
    "MoCoV2Plus",
    "MoCoV3",
    "NNSiam",
    "Needs",
    "Output",
    "Pixio",
    "ReSSL",
    "SMoG",
    "SimCLR",
    "SimMIM",
    "SimSiam",
    "SupCon",
    "SwAV",
    "TiCo",
    "VICReg",
    "VICRegL",
    "VISReg",
    "VIbCReg",
    "cross_view_pairs",
    "per_step",
    "register",
]

if not TYPE_CHECKING:  # where it would hide a misspelt import
    __getattr__ = partial(submodule, __name__)
