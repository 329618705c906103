defaults:
  - local

url: https://huggingface.co/datasets/marsyas/gtzan/resolve/main/data/genres.tar.gz
