# Table 4: 128 channels. The main config has 64.
_base_ = ["../apseg_sam-b_voc-1024x1024.py", "../../_base_/datasets/cdfss_all.py"]

model = dict(decode_head=dict(channels=128))
