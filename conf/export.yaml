defaults:
  - export_defaults
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      psd-export: write a model as one ONNX file, which runs without torch.

        psd-export model=run output_dir=deployed

      model.onnx takes `waveform` (batch, samples), and returns `features`, `embedding` and, with a
      classifier, `scores`; a detector also returns `frame_scores`. It is checked against the package
      before it is written.
      It needs, in a checkout: pip install ".[export]"
