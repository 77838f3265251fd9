# Trains the refiner that all sizes of dinomatch share. First run tools/refiner_cues.py, as README.md shows.
_base_ = "../_base_/default_runtime.py"

model = dict(type="RefinerTrainer")
train_dataloader = dict(
    batch_size=12,
    num_workers=0,
    sampler=dict(type="EpisodeSampler"),
    collate_fn=dict(type="default_collate"),
    dataset=dict(type="CueDataset", root="refiner_cues"),
)
train_cfg = dict(type="EpisodicTrainLoop", max_iters=8000)
optim_wrapper = dict(
    type="BF16OptimWrapper",
    optimizer=dict(type="AdamW", lr=3e-3, betas=(0.9, 0.98), weight_decay=0.03, fused=True),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.05, by_epoch=False, end=100),
    dict(type="PolyLR", power=1.0, by_epoch=False, begin=100),
]
default_hooks = dict(logger=dict(interval=100), checkpoint=dict(interval=500))
log_processor = dict(window_size=100)
