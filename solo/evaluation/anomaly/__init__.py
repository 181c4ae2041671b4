"""`solo evaluate --task anomaly`: finding defects with only good images, and no training."""
