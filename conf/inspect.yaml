defaults:
  - inspect_defaults
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      psd-inspect: see and hear what a model has learned, in inspect.html and figures/.

        psd-inspect model=run/model.safetensors output_dir=look    its atoms
        psd-inspect model=run input=bark.wav                       why a file gets its label
        psd-inspect model=run input=clips                          what activates its atoms
        psd-inspect model=run chords=true                          music: atoms' names and sounds
