Import:
  - configs/apseg/metafile.yaml
  - configs/mldac/metafile.yaml
  - configs/dinomatch/metafile.yaml
  - configs/persam/metafile.yaml
  - configs/mixing/metafile.yaml
