"""The extractor's CPU kernels, compiled for a generic CPU with another CPU's tile shape."""

import os
import subprocess
import sys

import pytest

from tests.commands import ROOT


@pytest.mark.slow
def test_kernels_match_reference_with_avx512_tile_shape(tmp_path):
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_OPT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    environment = os.environ | settings | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-P", __file__, "+avx512f", "x86_64"]
    assert subprocess.run(command, env=environment, timeout=300).returncode == 0


if __name__ == "__main__":
    from psd_torch.kernels import vectors

    vectors.ROWS, vectors.LANES = vectors.get_tile_shape(*sys.argv[1:])

    from psd_torch.frontend.frontend import Frontend
    from psd_torch.kernels import encoder_numba
    from tests.kernels import encoder_checks, test_frontend_numba

    extractor = encoder_checks.create_extractor(map(encoder_checks.create_random_branch, range(20)))
    encoder_checks.assert_matches_reference(
        encoder_numba.run, extractor, encoder_checks.create_spectrograms(extractor)
    )
    for settings in test_frontend_numba.SETTINGS[2::5]:
        test_frontend_numba.assert_matches_reference(Frontend(settings), 67)
