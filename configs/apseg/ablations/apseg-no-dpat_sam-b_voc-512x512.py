# Table 2, row 2, in the light recipe: MPG without DPAT.
_base_ = ["../apseg_sam-b_voc-512x512.py", "../../_base_/datasets/cdfss_all.py"]

model = dict(neck=None)
