# Table 5: one sparse embedding. The main config has 4.
_base_ = ["../apseg_sam-b_voc-1024x1024.py", "../../_base_/datasets/cdfss_all.py"]

model = dict(decode_head=dict(num_tokens=1))
