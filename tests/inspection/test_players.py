from pathlib import Path

import numpy as np
import pytest
import torch

import psd_torch
from psd_torch.inspection.activations import collect_atom_examples, parse_atom_names
from psd_torch.inspection.atoms import collect_atoms
from psd_torch.inspection.figures import build_clip_figures
from psd_torch.runtime.checks import InputError
from tests.commands import BASE_OVERRIDES, run_cli_evaluate
from tests.models import make_untrained_model
from tests.recordings import write_recording

STORED_MODEL = Path(__file__).parents[1] / "stored" / "version_3_ridge.safetensors"


def test_score_plot_and_attribution_span_the_whole_clip():
    path = write_recording(Path("clip.wav"), [(0, 5, "hum")], 5)
    model = psd_torch.load(STORED_MODEL)
    timeline, attribution, *_ = build_clip_figures(model, path, "input")
    assert timeline.figure.axes[0].get_xlim() == pytest.approx((0, 5))
    player = attribution.player
    assert (player.start, player.end) == pytest.approx((0, 5))
    assert len(player.images) == 2 and next(iter(player.images)) == model.predict(path)[0]


def test_attribution_of_long_file_shows_the_part_with_sound():
    path = write_recording(Path("clip.wav"), [(22, 25, "hum")], 30)
    player = build_clip_figures(psd_torch.load(STORED_MODEL), path, "input")[1].player
    assert player.start <= 22 and player.end >= 25


def test_strongest_excerpt_of_an_atom_is_the_planted_sound():
    model = make_untrained_model(
        "frontend=mel frontend.n_bins=32 frontend.compression=sqrt frontend.contrast=null "
        "bands.width=8 bands.shared=true coder.atoms=4"
    ).requires_grad_(False)
    paths = [
        write_recording(Path(name), events, 6)
        for name, events in (("noise.wav", []), ("tone.wav", [(4, 4.2, "whistle")]))
    ]
    ((name, _, players),) = collect_atom_examples(model, collect_atoms(model), paths, [("main", 2)])
    ((title, image),) = players[0].images.items()
    assert name == "main:2" and title.startswith("tone.wav")
    rows, columns = np.nonzero(image[::-1, :, 0] > image[::-1, :, 2])  # the red mark
    assert 4 <= players[0].start + columns.mean() / image.shape[1] <= 4.25
    marked_hz = players[0].frequencies_hz[rows]
    assert marked_hz.min() < 3100 < 1.1 * marked_hz.max()


@pytest.mark.parametrize("name", ["main:16", "main:-1", "other:0", "3"])
def test_unknown_atom_is_refused(name):
    with pytest.raises(InputError, match=r"atoms must name .*main:0 to main:15"):
        parse_atom_names([name], collect_atoms(make_untrained_model("coder.atoms=4")))


def test_only_planted_chords_are_above_chance():
    model = make_untrained_model("experiment=octave")
    assert not any(row["above_chance"] for row in collect_atoms(model)[0].chord_counts)
    with torch.no_grad():
        atoms = model.extractor.branch_list[0].coder.dictionary.atoms
        atoms[0, :30] = torch.zeros(24).index_fill(0, torch.tensor([2, 10, 16]), 3**-0.5)
    counts = collect_atoms(model)[0].chord_counts
    assert [row["name"] for row in counts if row["above_chance"]] == ["major triad"]
    assert sum(row["random"] for row in counts) == pytest.approx(512)


@pytest.mark.slow
def test_paper_report_shows_its_figures_and_explains_mistakes():
    for index in range(10):
        kind = ("hum", "rattle")[index % 2]
        label = f"<{kind if index > 1 else ('rattle', 'hum')[index]}>"
        write_recording(Path("audio", label, f"{index}.wav"), [(0, 1, kind)], 1, index, False)
    report = run_cli_evaluate(
        "data.root=audio",
        *BASE_OVERRIDES,
        *["experiment=frame", "coder.atoms=4", "protocol=paper", "trainer.max_steps=2"],
    )
    page = Path("evaluation/report.html").read_text()
    assert "Compare Figure 2" in page and "Compare Figure 3" in page
    assert sum(row["learned"] for row in report["chord_counts"]["main"]) == 4
    mistakes = {row["path"] for row in report["predictions"] if row["label"] != row["predicted"]}
    assert 0 < page.count('<div class="spectrogram-player"') == min(len(mistakes), 6)
    assert "Spectrogram: &lt;hum&gt;" in page and "<hum>" not in page


def test_report_does_not_blame_the_labels_for_unsure_mistakes():
    for index in range(24):
        write_recording(
            Path(f"audio/{'abcdef'[index % 6]}/{index}.wav"), [(0, 1, "rattle")], 1, index, False
        )
    overrides = "experiment=mfcc", "protocol.folds=2", "classifier.C=0.001"
    report = run_cli_evaluate("data.root=audio", *overrides, *BASE_OVERRIDES)
    page = Path("evaluation/report.html").read_text()
    assert max(row["score"] for row in report["predictions"]) < 0.5
    assert "unsure of them all" in page and "the label that is wrong" not in page
