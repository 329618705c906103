"""Compare `DictionaryLearning` with a TopK autoencoder, scikit-learn and SPAMS on activations.

    python -m benchmarks.activations extract frames.npy esc50.csv ravdess.csv
    python -m benchmarks.activations autoencoder frames.npy
    python -m benchmarks.activations lasso frames.npy

The frames are those of Whisper-tiny's second layer. All learners get them centred and scaled, and
are scored on the frames of every twentieth clip. Times are CPU seconds on one thread.
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.measure import limit_threads
from benchmarks.runs import read_table
from psd_torch import DictionaryLearning, sparse_encode
from psd_torch.audio.decoding import read_audio
from psd_torch.sparse.lasso import compute_lasso_objective

NETWORK, LAYER_COUNT, SAMPLE_RATE = "openai/whisper-tiny", 2, 16000
ATOMS, NON_ZEROS, BATCH_SIZE, SPARSITY = 3072, 32, 1024, 1.0
TEST_FRAMES = 4096
LEARNING_RATES = (1e-3, 3e-3, 1e-2, 3e-2)


@torch.no_grad()
def extract_frames(manifests: Sequence[Path], path: Path) -> None:
    """Save the frames (n, 384) of all clips, with the test frames first."""
    from transformers import WhisperFeatureExtractor, WhisperModel

    frontend = WhisperFeatureExtractor.from_pretrained(NETWORK)
    encoder, clips = WhisperModel.from_pretrained(NETWORK).encoder.eval(), []
    for row in itertools.chain.from_iterable(map(read_table, manifests)):
        samples = read_audio(Path(row["path"]), SAMPLE_RATE)
        mel = frontend(samples, sampling_rate=SAMPLE_RATE, padding=False, return_tensors="pt")
        hidden = functional.gelu(encoder.conv1(mel.input_features))
        hidden = functional.gelu(encoder.conv2(hidden)).mT
        hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
        for layer in encoder.layers[:LAYER_COUNT]:
            hidden = layer(hidden, None)
        clips.append(hidden[0].numpy())
    rng = np.random.default_rng(0)
    test = rng.permutation(np.concatenate(clips[::20]))[:TEST_FRAMES]
    del clips[::20]
    training = rng.permutation(np.concatenate(clips))
    mean = training.mean(0, dtype=np.float64).astype(np.float32)
    frames = np.concatenate([test, training]) - mean
    np.save(path, frames / frames[TEST_FRAMES:].std(dtype=np.float64).astype(np.float32))


class TopKAutoencoder(nn.Module):
    """Gao et al. (2024), with tied initialization, and sparse products after the selection."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.decoder = nn.Parameter(functional.normalize(torch.randn(ATOMS, dim), dim=1))
        self.encoder = nn.Parameter(self.decoder.detach().clone())
        self.bias, self.offset = nn.Parameter(torch.zeros(ATOMS, 1)), nn.Parameter(torch.zeros(dim))

    @torch.no_grad()
    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        drive = functional.linear(frames - self.offset, self.encoder, self.bias[:, 0])
        return drive.topk(NON_ZEROS, sorted=False)

    def forward(self, frames: Tensor) -> Tensor:
        _, indices = self.encode(frames)
        values = functional.embedding(indices, self.encoder) @ (frames - self.offset)[..., None]
        values = (values + functional.embedding(indices, self.bias))[..., 0].relu()
        return self.offset + functional.embedding_bag(
            indices, self.decoder, mode="sum", per_sample_weights=values
        )


def train_autoencoder(frames: Tensor, learning_rate: float, seconds: float) -> TopKAutoencoder:
    """Train for `seconds`, with a short warm-up and then a linear decay of the learning rate."""
    torch.manual_seed(0)
    model, start = TopKAutoencoder(frames.shape[1]), time.process_time()
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    while (progress := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = learning_rate * min(0.1 + 20 * progress, 1 - progress)
        batch = frames[torch.randint(len(frames), (BATCH_SIZE,))]
        optimizer.zero_grad()
        functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        model.decoder.data = functional.normalize(model.decoder.data, dim=1)
    return model.requires_grad_(False)


def time_call[Result](function: Callable[..., Result], *arguments) -> tuple[Result, float]:
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def compare_autoencoder(training: np.ndarray, test: np.ndarray, seconds: float) -> None:
    """Print the unexplained fraction of the variance, and the times to learn and to code."""

    def compute_error(reconstruction: np.ndarray) -> float:
        return float(np.square(test - reconstruction).sum() / np.square(test - test.mean(0)).sum())

    frames, test_frames, errors = torch.from_numpy(training), torch.from_numpy(test), {}
    for rate in LEARNING_RATES:
        model = train_autoencoder(frames, rate, seconds / 6)
        errors[rate] = compute_error(model(test_frames).numpy())
        print(f"TopK at learning rate {rate}: {errors[rate]:.4f} after {seconds / 6:.0f} s")
    model = train_autoencoder(frames, min(errors, key=errors.__getitem__), seconds)
    goal, (_, coding) = (
        compute_error(model(test_frames).numpy()),
        time_call(model.encode, test_frames),
    )
    print(f"TopK: {goal:.4f} after {seconds:.0f} s; {1e6 * coding / len(test):.0f} µs a frame")
    for steps in (0, 10, 20, 40, 80, 160):
        learner = DictionaryLearning(
            ATOMS, n_nonzero_coefs=NON_ZEROS, max_steps=steps, device="cpu", random_state=0
        )
        _, elapsed = time_call(learner.fit, training)
        codes, coding = time_call(learner.transform, test)
        error = compute_error(learner.inverse_transform(codes))
        print(f"ours: {error:.4f} after {elapsed:.1f} s; {1e6 * coding / len(test):.0f} µs a frame")
        if error <= goal and steps:
            break


def compare_lasso(training: np.ndarray, test: np.ndarray, seconds: float) -> None:
    """Print the lasso objective that each peer reaches in about `seconds`, and our time to it."""
    import spams
    from sklearn.decomposition import MiniBatchDictionaryLearning

    def report(name: str, atoms: np.ndarray, elapsed: float) -> float:
        x, b = torch.from_numpy(test), torch.tensor(atoms, dtype=torch.float32)
        objective = compute_lasso_objective(x, b, sparse_encode(x, b, SPARSITY), SPARSITY).mean()
        print(f"{name}: {objective:.2f} after {elapsed:.1f} s")
        return float(objective)

    peer = MiniBatchDictionaryLearning(
        ATOMS,
        alpha=SPARSITY,
        fit_algorithm="cd",
        transform_max_iter=30,
        dict_init=training[-ATOMS:],
    )
    batches, elapsed = iter(np.array_split(training, len(training) // 512)), 0.0
    while elapsed < seconds:
        with warnings.catch_warnings(action="ignore"):
            elapsed += time_call(peer.partial_fit, next(batches))[1]
    objectives = [report("scikit-learn", peer.components_, elapsed)]

    def run_spams(steps: int) -> np.ndarray:
        options = {"K": ATOMS, "lambda1": SPARSITY, "batchsize": 512, "numThreads": 1}
        rows = training[: max(steps * 512, ATOMS)]  # it copies and shuffles its whole input
        return spams.trainDL(rows.T, iter=steps, verbose=False, **options).T

    steps = max(round(4 * seconds / time_call(run_spams, 4)[1]), 1)
    objectives.append(report("SPAMS", *time_call(run_spams, steps)))
    for steps in (6, 12, 25, 50, 100, 200, 400):
        learner = DictionaryLearning(ATOMS, alpha=SPARSITY, max_steps=steps, device="cpu")
        _, elapsed = time_call(learner.set_params(random_state=0).fit, training)
        if report("ours", learner.components_, elapsed) <= min(objectives):
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["extract", "autoencoder", "lasso"])
    parser.add_argument("frames", type=Path)
    parser.add_argument("manifests", type=Path, nargs="*")
    parser.add_argument("--seconds", type=float, default=180, help="a peer's training time")
    arguments = parser.parse_args()
    with limit_threads(1):
        if arguments.action == "extract":
            extract_frames(arguments.manifests, arguments.frames)
            return
        test, training = np.split(np.load(arguments.frames), [TEST_FRAMES])
        DictionaryLearning(max_steps=1, device="cpu").fit(test)  # loads the kernels and Lightning
        compare = compare_autoencoder if arguments.action == "autoencoder" else compare_lasso
        compare(training, test, arguments.seconds)


if __name__ == "__main__":
    main()
