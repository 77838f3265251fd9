Collections:
  - Name: Mixing with mmseg
    README: configs/mixing/README.md
Models:
  - Name: apseg-stock-parts_sam-b_voc-512x512
    In Collection: Mixing with mmseg
    Config: configs/mixing/apseg-stock-parts_sam-b_voc-512x512.py
  - Name: apseg-tuned_sam-b_voc-512x512
    In Collection: Mixing with mmseg
    Config: configs/mixing/apseg-tuned_sam-b_voc-512x512.py
  - Name: dacb_r50_ade20k-384x384
    In Collection: Mixing with mmseg
    Config: configs/mixing/dacb_r50_ade20k-384x384.py
  - Name: dacb_r50_pascal5i-384x384
    In Collection: Mixing with mmseg
    Config: configs/mixing/dacb_r50_pascal5i-384x384.py
  - Name: dpat_vit-s_voc-448x448
    In Collection: Mixing with mmseg
    Config: configs/mixing/dpat_vit-s_voc-448x448.py
  - Name: fcn_dinov2-s_voc-512x512
    In Collection: Mixing with mmseg
    Config: configs/mixing/fcn_dinov2-s_voc-512x512.py
  - Name: fcn_sam-b_voc-512x512
    In Collection: Mixing with mmseg
    Config: configs/mixing/fcn_sam-b_voc-512x512.py
  - Name: mldac-trained-backbone_swin-t_voc-384x384
    In Collection: Mixing with mmseg
    Config: configs/mixing/mldac-trained-backbone_swin-t_voc-384x384.py
  - Name: upernet_swin-t_voc-512x512
    In Collection: Mixing with mmseg
    Config: configs/mixing/upernet_swin-t_voc-512x512.py
