# Table 3: sparse prompts only.
_base_ = "../apseg_sam-b_voc-1024x1024.py"

model = dict(decode_head=dict(bins=None))
test_dataloader = dict(dataset=dict(type="ISICEpisodes"))
