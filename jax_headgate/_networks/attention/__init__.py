"""Attention: its projections and positions, its scores, and three ways to compute its softmax."""
