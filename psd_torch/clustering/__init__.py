"""Grouping unlabelled audio: embeddings, communities of their neighbour graph, and a page."""
