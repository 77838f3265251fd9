# Table 2, row 2: MPG without DPAT.
_base_ = ["../apseg_sam-b_voc-1024x1024.py", "../../_base_/datasets/cdfss_all.py"]

model = dict(neck=None)
