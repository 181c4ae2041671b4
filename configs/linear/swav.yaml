# SwAV's protocol for a ResNet-50. It equals that of Barlow Twins.
defaults: [barlow_twins]
