"""Sparse features from unlabelled audio, and sound classification with them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from psd_torch.adapters.dictionary_learning import DictionaryLearning
    from psd_torch.adapters.in_memory import fit
    from psd_torch.adapters.scikit_learn import SparseFeatures
    from psd_torch.frontend.constant_q import ConstantQ
    from psd_torch.frontend.contrast import LocalContrastNorm
    from psd_torch.inference.loaded import load
    from psd_torch.model.file import save
    from psd_torch.model.model import Model
    from psd_torch.runtime.checks import InputError
    from psd_torch.sparse.admm import ADMM
    from psd_torch.sparse.dictionary import Dictionary
    from psd_torch.sparse.encode import sparse_encode
    from psd_torch.sparse.encoder import LISTAEncoder, ShrinkageEncoder
    from psd_torch.sparse.fista import FISTA
    from psd_torch.sparse.shift_invariant.descent import ConvolutionalDescent
    from psd_torch.sparse.shift_invariant.feature_sign import FeatureSign
    from psd_torch.sparse.shift_invariant.fista import ConvolutionalFISTA
    from psd_torch.training.modules import DictionaryModule, EncoderModule

__version__ = "0.3.0"
__all__ = [
    "ADMM",
    "FISTA",
    "ConstantQ",
    "ConvolutionalDescent",
    "ConvolutionalFISTA",
    "Dictionary",
    "DictionaryLearning",
    "DictionaryModule",
    "EncoderModule",
    "FeatureSign",
    "InputError",
    "LISTAEncoder",
    "LocalContrastNorm",
    "Model",
    "ShrinkageEncoder",
    "SparseFeatures",
    "fit",
    "load",
    "save",
    "sparse_encode",
]

# Names are imported on first use, so that `--help` does not wait for torch.
_MODULE_BY_NAME = {
    "ADMM": "sparse.admm",
    "FISTA": "sparse.fista",
    "ConstantQ": "frontend.constant_q",
    "Dictionary": "sparse.dictionary",
    "ConvolutionalDescent": "sparse.shift_invariant.descent",
    "ConvolutionalFISTA": "sparse.shift_invariant.fista",
    "DictionaryModule": "training.modules",
    "EncoderModule": "training.modules",
    "DictionaryLearning": "adapters.dictionary_learning",
    "FeatureSign": "sparse.shift_invariant.feature_sign",
    "InputError": "runtime.checks",
    "LISTAEncoder": "sparse.encoder",
    "LocalContrastNorm": "frontend.contrast",
    "Model": "model.model",
    "ShrinkageEncoder": "sparse.encoder",
    "SparseFeatures": "adapters.scikit_learn",
    "fit": "adapters.in_memory",
    "load": "inference.loaded",
    "save": "model.file",
    "sparse_encode": "sparse.encode",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'psd_torch' has no attribute {name!r}")
    return getattr(import_module(f"psd_torch.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
