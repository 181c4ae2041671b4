"""timm's distilled DeiT. Its features average two tokens, so it takes no masked input."""

from timm.models.deit import VisionTransformerDistilled
from torch import Tensor, nn

from solo.backbones.families.timm_network import TimmNetwork
from solo.backbones.families.timm_vit import AnySize
from solo.backbones.spec import BackboneSpec


class AnySizeDistilled(AnySize, VisionTransformerDistilled):
    def _pos_embed(self, x: Tensor) -> Tensor:
        if not self.dynamic_img_size:
            return super()._pos_embed(x)
        return self.with_positions(x, [self.cls_token, self.dist_token])


class TimmDistilled(TimmNetwork):
    @classmethod
    def accepts(cls, net: nn.Module) -> bool:
        return isinstance(net, VisionTransformerDistilled)

    @classmethod
    def builds(cls, name: str) -> bool:
        return False  # it takes the arguments of the other DeiTs, so TimmViT builds it

    def prepare(self, spec: BackboneSpec) -> None:
        super().prepare(spec)
        if type(self.net) is VisionTransformerDistilled:
            AnySizeDistilled.convert(self.net, spec)
