# Table 5: attention at 1/16 and 1/32.
_base_ = "../mldac_swin-b_pascal5i-384x384.py"

model = dict(neck=dict(stages=(2, 3)), decode_head=dict(match_channels=(18, 2)))
