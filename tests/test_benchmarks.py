import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.signal import welch

from benchmarks import accuracy, measure, monitoring, released, search
from benchmarks.__main__ import STAGES, main
from benchmarks.measure import Row
from benchmarks.workbench import Workbench
from tests.commands import ROOT
from tests.signals import make_notes, make_white_noise
from tests.sounds import write_audio_file

pytestmark = pytest.mark.slow

# Per stage, maps the prefix of each required row to its maximum difference between implementations.
EXPECTED_ROWS = {
    "lasso": {"`sparse_encode`": None},
    "dictionary": {"dictionary": None},
    "extraction": {"`ConstantQ`": 0.01, "`psd-extract`": None, "`model.features`": 1e-4},
    "embed": {"`embed`, 1 s": None},
    "branches": {"`embed`, five branches": None},
    "list": {"`embed`, 2 clips": None},
    "live": {"`stream`": None, "`event_stream`": None},
    "disk": {"`psd-extract embeddings=true`": None},
    "svm": {"SVM": 0.1},
    "sisc": {"convolutional coding": None},
    "waits": {"`psd-train --help`": None},
    "gpu": {"FISTA": None, "encoding and pooling": 1e-3},
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def bench(request, tmp_path_factory):
    return Workbench(None, tmp_path_factory.mktemp("bench"), torch.device(request.param), True)


@pytest.fixture(autouse=True)
def single_run_per_case(monkeypatch):
    """Run each case once, and skip the peers with long compilation times."""
    monkeypatch.setattr(measure, "EXCLUDED_PEERS", ("librosa", "alphacsc", "sporco"))
    monkeypatch.setattr(measure, "ROUND_COUNT", 1)
    monkeypatch.setattr(measure, "BUDGET_SCALE", 0)


def assert_valid_rows(rows, expected):
    for row in rows:
        timings = [row.seconds, *row.peers.values()]
        assert all(0 < seconds < math.inf for seconds in timings), row
        assert not re.search(r"\b(nan|inf)\b", str(row)), row
    for prefix, max_difference in expected.items():
        row = next(row for row in rows if row.case.startswith(prefix))
        assert max_difference is None or row.difference < max_difference, row


@pytest.mark.parametrize("stage", EXPECTED_ROWS)
def test_stage_yields_finite_timings_and_matching_results(bench, stage):
    rows = list(STAGES[stage](bench))
    assert_valid_rows(rows, EXPECTED_ROWS[stage])
    if stage == "lasso":
        assert all(float(row.note.removeprefix("excess ")) < 1e-3 for row in rows)


def test_in_memory_comparison_of_same_checkout_matches(bench):
    rows = list(released.benchmark_in_memory(bench, bench.model_file, ROOT, ROOT))
    assert_valid_rows(rows, {"`model.features`, one clip": 1e-6, "`Stream.push`": None})


def test_row_speedup_is_relative_to_fastest_peer():
    row = Row("case", 0.5, {"slow": 9.0, "fast": 2.0}, "note", 2e-7)
    cells = "case | 500 ms | slow 9 s, fast 2 s | 4.0× | note; results differ by 2e-07"
    assert str(row) == f"| {cells} |"


def test_main_prints_table_and_rejects_unavailable_stage(capsys):
    main(["embed", "--quick", "--device=cpu"])
    assert re.search(
        r"\| `embed`, 1 s at 44.1 kHz, threads: 1 \| [\d.]+ m?s \|", capsys.readouterr().out
    )
    with pytest.raises(SystemExit):
        main(["released"])


def write_tones(count, seconds, folds):
    """Write low and high tones, and `clips.csv` with their labels and folds."""
    rows = ["path,label,fold"]
    for seed in range(count):
        for frequency_hz in (110, 1760):
            path = write_audio_file(
                Path(f"{frequency_hz}_{seed}.wav"), make_notes(frequency_hz, seconds, seed)
            )
            rows.append(f"{path},{frequency_hz},{seed % folds}")
    Path("clips.csv").write_text("\n".join(rows))


def test_search_benchmark_retrieves_tones_of_same_class(capsys):
    write_tones(10, seconds=1, folds=10)
    search.main(["--hours=0.1", "--labelled=clips.csv"])
    timing, _, precision = capsys.readouterr().out.splitlines()
    assert (
        timing.startswith("A query of 0.5 s in 0.1 hours: ")
        and precision == "Precision at 5: 100.0%"
    )


@pytest.mark.slow
def test_accuracy_benchmark_fits_same_head_on_peer_embeddings(capsys, tmp_path, monkeypatch):
    class Spectrum:
        rate, dim = 16000, 64

        def __init__(self, weights):
            pass

        def __call__(self, waveform, rate):
            return np.log(welch(waveform, nperseg=126)[1] + 1e-12).astype(np.float32)

    monkeypatch.setitem(accuracy.NETWORKS, "spectrum", Spectrum)
    write_tones(4, seconds=0.5, folds=2)
    write_audio_file(tmp_path / "noise/hiss.wav", make_white_noise(1, -20))
    options = "--models general spectrum --weights=. --altered=noise --seeds=1"
    accuracy.main(["clips.csv", *options.split()])
    table = {
        tuple(cells[1:3]): cells[3]
        for cells in map(str.split, capsys.readouterr().out.splitlines())
    }
    assert table["spectrum", "clean"] == table["general", "clean"] == "100.0"
    assert {table["general", name] for name in ("room", "noise", "swapped")} == {"100.0"}


def test_monitoring_benchmark_separates_high_tones_from_low_tones(capsys):
    write_tones(16, seconds=1, folds=2)
    monitoring.main(["novelty", "clips.csv", "--normal=110"])
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["mean", "1.000"]
