# Table 6, row 4: the skip at 1/8 alone.
_base_ = "../mldac_swin-b_pascal5i-384x384.py"

model = dict(decode_head=dict(skips=("1/8",)))
