# Table 6, row 1: no learned positions.
_base_ = "../mldac_swin-b_pascal5i-384x384.py"

model = dict(neck=dict(learned_positions=()))
