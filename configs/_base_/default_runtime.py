custom_imports = dict(imports=["mmfss.registry"])
default_scope = "mmseg"

# Without a GPU, the tools use gloo instead.
env_cfg = dict(cudnn_benchmark=False, mp_cfg=dict(opencv_num_threads=0), dist_cfg=dict(backend="nccl"))
model_wrapper_cfg = dict(type="AnyDeviceDDP")
randomness = dict(seed=0)

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=20, log_metric_by_epoch=False),
    checkpoint=dict(type="SafeCheckpointHook", interval=100, max_keep_ckpts=3),
    visualization=dict(type="EpisodeVisualizationHook"),
    report=dict(type="EpisodeReportHook"),
)
visualizer = dict(type="SegLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")], name="visualizer")
log_processor = dict(by_epoch=False, window_size=20)
log_level = "INFO"
load_from = None
resume = False
