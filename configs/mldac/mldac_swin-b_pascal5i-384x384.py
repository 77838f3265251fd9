# The paper's recipe. One model serves all four folds: set test_dataloader.dataset.fold.
_base_ = [
    "../_base_/models/mldac_swin-b.py",
    "../_base_/datasets/pascal5i_384x384.py",
    "../_base_/schedules/adam_36k.py",
    "../_base_/default_runtime.py",
]
