"""Layer-wise learning rate decay for networks that do not describe their layers, as timm's do."""

from solo.backbones.families.base import Adapter


def layers_by_block(adapter: Adapter) -> dict[str, int]:
    """As `Adapter.layers`, with one layer for each block.

    What comes before the first block is layer 0, and any other parameter joins the block before it.
    """
    blocks = adapter.blocks()
    if not blocks:
        return Adapter.layers(adapter)
    depths = {id(param): n for n, block in enumerate(blocks, 1) for param in block.parameters()}
    layers = {}
    depth = 0
    for name, param in adapter.net.named_parameters():
        depth = depths.get(id(param), depth)
        layers[name] = depth
    return layers
