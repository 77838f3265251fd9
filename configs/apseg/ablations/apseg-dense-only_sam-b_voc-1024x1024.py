# Table 3: dense prompts only.
_base_ = "../apseg_sam-b_voc-1024x1024.py"

model = dict(decode_head=dict(num_tokens=0))
test_dataloader = dict(dataset=dict(type="ISICEpisodes"))
