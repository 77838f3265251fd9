# A stock loss, scheduler, hook, transforms and TensorBoard (pip install tensorboard) in APSeg's light recipe.
_base_ = "../apseg/apseg_sam-b_voc-512x512.py"

model = dict(
    decode_head=dict(
        loss_decode=[dict(type="CrossEntropyLoss", avg_non_ignore=True), dict(type="LovaszLoss", reduction="none")]
    )
)
param_scheduler = dict(type="PolyLR", power=0.9)
custom_hooks = [dict(type="EMAHook", momentum=0.02)]
train_dataloader = dict(dataset=dict(pipeline=[dict(type="RandomFlip", prob=0.5), dict(type="PhotoMetricDistortion")]))
default_hooks = dict(visualization=dict(draw=True, interval=200))
visualizer = dict(vis_backends=[dict(type="LocalVisBackend"), dict(type="TensorboardVisBackend")])
