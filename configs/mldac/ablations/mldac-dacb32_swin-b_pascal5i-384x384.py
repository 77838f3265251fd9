# Table 5: attention at 1/32 alone.
_base_ = "../mldac_swin-b_pascal5i-384x384.py"

model = dict(neck=dict(stages=(3,)), decode_head=dict(match_channels=(2,)))
