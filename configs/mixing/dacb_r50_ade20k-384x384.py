# Episodes from a stock dataset: trained on nine classes of ADE20K, and tested on three others.
_base_ = "./dacb_r50_pascal5i-384x384.py"

ade = dict(type="ADE20KDataset", data_root="{{$MMFSS_DATA:data}}/ade/ADEChallengeData2016")
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type="SegDatasetEpisodes",
        size=384,
        dataset=dict(**ade, data_prefix=dict(img_path="images/training", seg_map_path="annotations/training")),
        classes=["wall", "building", "sky", "tree", "ceiling", "road", "windowpane", "grass", "cabinet"],
    )
)
test_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type="SegDatasetEpisodes",
        size=384,
        dataset=dict(**ade, data_prefix=dict(img_path="images/validation", seg_map_path="annotations/validation")),
        classes=["floor", "sidewalk", "person"],
        seeds=0,
    )
)
