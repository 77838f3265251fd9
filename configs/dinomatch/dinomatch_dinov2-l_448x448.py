_base_ = "./dinomatch_dinov2-b_448x448.py"

model = dict(
    backbone=dict(arch="vit_large_patch14_dinov2", pretrained="facebook/dinov2-large", out_indices=(3, 11, 23)),
    neck=dict(in_channels=1024, statistics="dinov2-large"),
)
