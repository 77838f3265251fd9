# Table 6, row 2: no learned positions, and plain skips.
_base_ = "../mldac_swin-b_pascal5i-384x384.py"

model = dict(neck=dict(learned_positions=()), decode_head=dict(skips=("1/4", "1/8")))
