"""The segmentor, its frozen encoder and its tuner."""
