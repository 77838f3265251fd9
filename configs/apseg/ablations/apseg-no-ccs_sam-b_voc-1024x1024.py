# Supplement, Table 1: the support's prototypes alone.
_base_ = ["../apseg_sam-b_voc-1024x1024.py", "../../_base_/datasets/cdfss_all.py"]

model = dict(neck=dict(query_prototypes="none"))
