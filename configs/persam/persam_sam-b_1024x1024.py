_base_ = ["../_base_/datasets/episodes.py", "../_base_/default_runtime.py"]

model = dict(
    type="FewShotSegmentor",
    data_preprocessor=dict(type="EpisodePreprocessor", size=1024),
    # It uses only the embedding. The two blocks are APSeg's, so that both share their cached features.
    backbone=dict(type="SAMBackbone", arch="base", pretrained="facebook/sam-vit-base", out_indices=(5, 8)),
    neck=dict(type="TargetSimilarity"),
    decode_head=dict(type="PerSAMHead", pretrained="backbone"),
)
test_dataloader = dict(dataset=dict(size=1024))
