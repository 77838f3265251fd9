# Table 6, row 7: plain skips at 1/4 and 1/8.
_base_ = "../mldac_swin-b_pascal5i-384x384.py"

model = dict(decode_head=dict(skips=("1/4", "1/8")))
