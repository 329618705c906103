import base64
import html
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from psd_torch.inspection import model_page
from psd_torch.inspection.atoms import collect_atoms, compute_atom_influence
from psd_torch.inspection.figures import build_clip_figures, build_model_figures
from psd_torch.plots.canvas import render_figure
from psd_torch.plots.matrices import plot_confusion_matrix
from tests.commands import (
    BASE_OVERRIDES,
    QUICK_LOGGED_OVERRIDES,
    run_cli,
    run_cli_checked,
    run_cli_evaluate,
)
from tests.models import compute_clip_codes, make_untrained_model
from tests.sounds import compute_relative_error, make_music, write_audio_file

NAMES = ["<img src=x onerror=document.write(7*191)>", "$\\frac$ & co", "=1+1", "音楽"]


def extract_svg_texts(svg):
    return {node.text for node in ElementTree.fromstring(svg).iter() if node.tag.endswith("text")}


@pytest.fixture
def report(corpus):
    for name, directory in zip(NAMES, sorted(corpus.iterdir()), strict=True):
        shutil.copytree(directory, Path("my audio", name))
    Path("my audio", NAMES[1], "<b>.wav").touch()
    return run_cli_evaluate("data.root=my audio", "protocol.folds=2", *QUICK_LOGGED_OVERRIDES)


@pytest.mark.slow
def test_report_is_self_contained_escapes_names_and_is_reproducible(report):
    page = Path("evaluation/report.html").read_text()
    assert f"<h1>Accuracy {report['accuracy']:.1%} ±" in page
    assert "<img src=x" not in page and "<b>" not in page and "&lt;b&gt;.wav" in page
    urls = re.findall(r'(?:src|href)="([^#][^"]*)"', page)
    assert all(url.startswith("data:") for url in urls)
    assert sum(url.startswith("data:image/svg") for url in urls) == 2
    assert (
        re.findall('href="#(.*?)">(.*?)<', page) == re.findall('<h2 id="(.*?)">(.*?)<', page) != []
    )
    assert "100% right" in extract_svg_texts(base64.b64decode(urls[0].partition(",")[2]))
    assert set(NAMES[1:]) <= extract_svg_texts(base64.b64decode(urls[0].partition(",")[2]))

    _, *arguments = shlex.split(html.unescape(re.search("<pre>(.*)</pre>", page)[1]))
    assert (
        run_cli_evaluate(*arguments, "trainer.logger=false", output_directory="again")["folds"]
        == report["folds"]
    )

    tags = EventAccumulator("evaluation/tensorboard").Reload().Tags()
    assert {"figures/confusion", "figures/main_atoms"} <= set(tags["images"]) and tags["audio"]
    (metadata_file,) = Path("evaluation/tensorboard").glob("*/clips/metadata.tsv")
    assert len(metadata_file.read_text().splitlines()) == 1 + 32


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.slow
def test_report_loads_in_browser(report, tmp_path):
    page = tmp_path / "evaluation" / "report.html"
    count_script = "document.title = [...document.images].every(image => image.naturalWidth)"
    page.write_text(f"{page.read_text()}<script>onload = () => {count_script}</script>")
    disabled_features = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in disabled_features)]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        page.as_uri(),
    ]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>true</title>" in document and f"<td>{html.escape(NAMES[0])}</td>" in document


@pytest.mark.parametrize("count", [2, 50])
def test_confusion_matrix_labels_every_class(count):
    names = [f"class {k}" for k in range(count)]
    assert set(names) <= extract_svg_texts(
        render_figure(plot_confusion_matrix(np.eye(count, dtype=int), names), "svg")
    )


@pytest.mark.parametrize("layout", ["figure.autolayout", "figure.constrained_layout.use"])
def test_render_figure_draws_once_per_format_and_fits_labels(layout):
    figure, draws = plot_confusion_matrix(np.eye(2, dtype=int), ["long name " * 3, "b"]), []
    figure.canvas.mpl_connect("draw_event", draws.append)
    with matplotlib.rc_context({layout: True}):  # as in a user's matplotlibrc
        render_figure(figure, "pdf")
        render_figure(figure, "png")
    assert len(draws) == 2
    assert figure.bbox.contains(*figure.axes[0].get_tightbbox().min)


@pytest.mark.parametrize(
    "experiment",
    [
        "octave_overlap coder.atoms=8",
        "mfcc classifier=gda",
        "octave bands.shared=true whitening={keep:8,normalise:0.1} pooling.zones=2 coder.atoms=8",
        "sisc training.dictionary.batch_size=4 classifier=multiexp",
        "sisc_waveform training.dictionary.batch_size=4",
        "multiscale +branch=rhythm branches.pitch=null branches.onset=null branches.gesture=null",
    ],
)
@pytest.mark.slow
def test_inspect_supports_every_model_kind(corpus, experiment, tmp_path, monkeypatch):
    settings = *f"experiment={experiment}".split(), *BASE_OVERRIDES, "trainer.max_steps=2"
    settings += ("training.frames.steps=0",)
    monkeypatch.setattr(model_page, "IMAGE_FORMATS", ("pdf",))
    run_cli_checked("train", f"data.root={corpus}", "output_dir=run", *settings)
    clip = write_audio_file(tmp_path / "short.wav", make_music(0.3))
    run_cli_checked("inspect", "model=run", f"input={clip}", "output_dir=look")
    figures = {path.stem for path in Path("look/figures").glob("*.pdf")}
    page = Path("look/inspect.html").read_text()
    assert {"input_1_main", "input_1_prediction", "input_1_attribution"} <= figures
    assert ("activate an atom most" in page) != experiment.startswith("mfcc")
    assert 2 <= page.count("<figure>") < len(figures)
    assert "<button" not in page and "Notes and chords" not in page
    assert "already holds" in run_cli("inspect", "model=run", "output_dir=look").error


@pytest.mark.slow
def test_inspect_with_chords_adds_chord_names_and_audio(trained, model):
    with mock.patch("psd_torch.inspection.model_page.count_workers", side_effect=AssertionError):
        run_cli_checked(
            "inspect", f"model={trained}", "chords=true", "workers=0", "output_dir=look"
        )
    page, chord_names = (
        Path("look/inspect.html").read_text(),
        collect_atoms(model)[0].select_examples(),
    )
    assert page.count("<button") == len(chord_names) and all(
        f"<td>{chord_name}</td>" in page for chord_name in chord_names
    )


def test_every_heat_map_has_colorbar(model, tmp_path):
    clip = write_audio_file(tmp_path / "short.wav", make_music(0.3))
    figures = build_model_figures(model)[1] + build_clip_figures(model, clip, "input")
    heat_map_axes = [
        captioned.figure.axes
        for captioned in figures
        if any(axis.images for axis in captioned.figure.axes)
    ]
    assert len(heat_map_axes) >= 5
    assert all(any(axis.get_label() == "<colorbar>" for axis in axes) for axes in heat_map_axes)


def test_inspect_fails_on_unreadable_input(trained):
    Path("empty.wav").touch()
    assert "is empty" in run_cli("inspect", f"model={trained}", "input=empty.wav").error


def test_atom_usage_matches_fraction_of_nonzero_codes(model):
    (atoms,), waveform = collect_atoms(model), torch.from_numpy(make_music(6))
    codes = compute_clip_codes(model, waveform)
    assert atoms.usage.mean() == pytest.approx(np.mean(codes.numpy() != 0), abs=0.05)


def test_max_weight_atom_raises_class_score(model):
    classifier = model.head
    for label, weights in enumerate(compute_atom_influence(model)["main"]):
        perturbed = classifier.mean.repeat(3, 1)
        for row, atom in ((0, weights.argmax()), (2, weights.argmin())):
            perturbed[row, atom] += classifier.deviation[atom]
        raised, baseline, lowered = classifier(perturbed)[1][:, label]
        assert raised > baseline > lowered


@torch.no_grad()
@pytest.mark.parametrize("shared", ["false", "true"])
def test_exact_codes_reconstruct_spectrogram(shared):
    patches = (
        f"bands.step=12 bands.frames=3 bands.shared={shared} whitening={{keep:72,normalise:0.1}}"
    )
    model = make_untrained_model(f"{patches} coder.atoms=256 coder.sparsity=0.01 coder.codes=exact")
    (branch,), spectrogram = model.extractor.branch_list, torch.randn(1, 96, 200) + 1
    branch.whitening.fit(branch.group_by_dictionary(branch.bands(spectrogram)))
    assert (
        compute_relative_error(branch.reconstruct(branch(spectrogram), spectrogram), spectrogram)
        < 0.03
    )
