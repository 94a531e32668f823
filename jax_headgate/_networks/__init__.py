"""Pretrained networks as pytrees: the layers that all share, and a short file for each family."""
