_base_ = "./dinomatch_dinov2-b_448x448.py"

model = dict(
    data_preprocessor=dict(size=364),
    backbone=dict(arch="vit_small_patch14_dinov2", pretrained="facebook/dinov2-small"),
    neck=dict(in_channels=384, statistics="dinov2-small", max_tokens=1024),
    views=dict(thickness=2.5),
)
test_dataloader = dict(dataset=dict(size=364))
