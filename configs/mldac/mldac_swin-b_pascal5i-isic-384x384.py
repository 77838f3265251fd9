# The PASCAL model, tested on ISIC's three classes. The paper states no protocol for it; this is PATNet's.
_base_ = "./mldac_swin-b_pascal5i-384x384.py"

test_dataloader = dict(dataset=dict(_delete_=True, type="ISICEpisodes", size=384, shots=1, seeds=0, num_episodes=600))
