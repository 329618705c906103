"""Per-command settings. A field without a default is set by `conf/` or by the user."""

from dataclasses import dataclass
from typing import Literal

from psd_torch.runtime.checks import check_integer, require_setting
from psd_torch.settings.branch import (
    BandsSettings,
    BranchSettings,
    CoderSettings,
    PoolingSettings,
    SparseCoderSettings,
    WhiteningSettings,
)
from psd_torch.settings.classifier import HeadSettings
from psd_torch.settings.data import CacheSettings, DataSettings
from psd_torch.settings.detection import (
    STDIN_PATH,
    AnnotationFormat,
    EventSettings,
    check_threshold,
)
from psd_torch.settings.evaluation import ProtocolSettings, StudySettings
from psd_torch.settings.frontend import FrontendSettings
from psd_torch.settings.header import DEFAULT_MODEL_NAME
from psd_torch.settings.model import ModelSettings, check_time_expansion
from psd_torch.settings.training import TrainerSettings, TrainingSettings
from psd_torch.settings.window import WindowSettings

SETTINGS_FILE_NAME = "settings.json"
MAX_CLUSTER_COUNT = 1000


@dataclass(frozen=True, kw_only=True)
class CommandSettings:
    output_dir: str
    workers: int | None = None  # audio decoding processes; null uses one per core
    data: DataSettings = DataSettings()
    # The modules, with their submodules, that a model file may import its parts from.
    trusted_modules: tuple[str, ...] = ()
    command: str | None = None  # command line that reproduces the run; set automatically

    def __post_init__(self) -> None:
        check_integer(0, workers=self.workers or 0)


@dataclass(frozen=True, kw_only=True)
class RunSettings(CommandSettings):
    """Settings shared by the commands that train: train, evaluate and study."""

    model: str | None = None  # model whose feature extractor is reused, frozen
    experiment: str | None = None
    task: str | None = None  # module of psd_torch.tasks; null infers it from classifier and labels
    seed: int = 0
    fine_tune: bool = False  # whether a third stage trains the encoders with the labels
    # The key of report.json or summary.json that a run returns to Hydra's sweeper. null selects
    # the task's main metric.
    objective: str | None = None
    time_expansion: float | None = None  # slow-down factor of the audio; null uses the model's
    # The next five fields are shorthands for those of the branch `main`.
    frontend: FrontendSettings | None
    bands: BandsSettings = BandsSettings()
    whitening: WhiteningSettings | None = None
    coder: CoderSettings
    pooling: PoolingSettings = PoolingSettings()
    branches: dict[str, BranchSettings | None]  # null removes a branch
    window: WindowSettings = WindowSettings()
    classifier: HeadSettings
    training: TrainingSettings = TrainingSettings()
    trainer: TrainerSettings = TrainerSettings()
    cache: CacheSettings = CacheSettings()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer(0, 2**32 - 1, seed=self.seed)
        check_time_expansion(self.time_expansion)

    @property
    def model_settings(self) -> ModelSettings:
        branches = {name: branch for name, branch in self.branches.items() if branch is not None}
        return ModelSettings(
            self.experiment, branches, self.window, self.classifier, self.time_expansion or 1.0
        )

    @property
    def learns_features(self) -> bool:
        return self.model is None and any(
            branch.whitening or branch.source or isinstance(branch.coder, SparseCoderSettings)
            for branch in self.model_settings.branches.values()
        )


@dataclass(frozen=True, kw_only=True)
class TrainSettings(RunSettings):
    resume: bool | str | None = None  # directory of an interrupted run, or true for output_dir


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(RunSettings, EventSettings):
    protocol: ProtocolSettings

    def __post_init__(self) -> None:
        RunSettings.__post_init__(self)
        EventSettings.__post_init__(self)
        require_setting(
            self.model or self.protocol.kind != "test",
            "protocol=test",
            "evaluates a trained model, so model= is required",
        )


@dataclass(frozen=True, kw_only=True)
class StudyRunSettings(RunSettings):
    study: StudySettings


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(CommandSettings):
    """Settings shared by the commands that run a trained model."""

    model: str
    device: str = "auto"  # or cpu, cuda, cuda:1


@dataclass(frozen=True, kw_only=True)
class ExtractSettings(InferenceSettings):
    model: str = DEFAULT_MODEL_NAME
    input: str  # a file, a directory or a manifest
    codes: bool = False  # also write each step's sparse code
    embeddings: bool = False  # also write each file's embedding
    time_expansion: float | None = None  # slow-down factor of the audio; null uses the model's


@dataclass(frozen=True, kw_only=True)
class SearchSettings(InferenceSettings):
    model: str = DEFAULT_MODEL_NAME
    input: str  # the collection to search: a file, a directory or a manifest
    query: str  # the query audio, in the same forms as input
    top: int = 10  # matches to report for each query
    each_file: int | Literal["all"] = 1  # maximum number of matches per file
    together: bool = False  # whether the queries are examples of one sound
    annotations: Literal["audacity", "raven"] | None = None  # also write one file per recording
    index: str | None = None  # directory of the collection's embeddings; null uses the cache
    time_expansion: float | None = None  # slow-down factor of the audio; null uses the model's

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer(top=self.top, each_file=1 if self.each_file == "all" else self.each_file)


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(InferenceSettings):
    model: str = DEFAULT_MODEL_NAME
    input: str  # a file, a directory, a manifest, or a table or annotation file of segments
    cluster_count: int | None = None  # null selects it from the data
    # Whether to cluster each file's windows instead of the file. auto does so for long files.
    windows: bool | Literal["auto"] = "auto"
    time_expansion: float | None = None  # slow-down factor of the audio; null uses the model's

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cluster_count is not None:
            check_integer(1, MAX_CLUSTER_COUNT, cluster_count=self.cluster_count)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(CommandSettings):
    model: str = DEFAULT_MODEL_NAME


@dataclass(frozen=True, kw_only=True)
class PredictSettings(InferenceSettings):
    input: str
    timeline: bool = False  # also write a label for each window
    # Minimum score to label a clip. auto uses the model's; null labels every non-silent clip.
    threshold: float | Literal["auto"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold != "auto":
            check_threshold(self.threshold)


@dataclass(frozen=True, kw_only=True)
class DetectSettings(InferenceSettings, EventSettings):
    input: str  # a file, a directory, a manifest, or - for standard input
    annotations: AnnotationFormat | None = None  # also write one file per recording
    export_clips: bool = False  # also save each event as audio, in one directory per label
    sample_rate: int | None = None  # of headerless mono 16-bit samples on standard input

    def __post_init__(self) -> None:
        InferenceSettings.__post_init__(self)
        EventSettings.__post_init__(self)
        require_setting(
            not self.export_clips or self.input != STDIN_PATH,
            "export_clips",
            "is not valid with input=-, because that audio is not stored",
        )
        if self.sample_rate is not None:
            require_setting(self.input == STDIN_PATH, "sample_rate", "is only valid with input=-")
            check_integer(1000, sample_rate=self.sample_rate)


@dataclass(frozen=True, kw_only=True)
class InspectSettings(InferenceSettings):
    model: str = DEFAULT_MODEL_NAME
    input: str | None = None  # audio to trace through the model; the first four files are used
    chords: bool = False  # for music models: label and synthesise atoms as notes and chords
    atoms: tuple[str, ...] = ()  # such as [main:12]: play the excerpts that activate these most


SCHEMA_BY_COMMAND: dict[str, type[CommandSettings]] = {
    "train": TrainSettings,
    "evaluate": EvaluateSettings,
    "study": StudyRunSettings,
    "extract": ExtractSettings,
    "search": SearchSettings,
    "cluster": ClusterSettings,
    "export": ExportSettings,
    "predict": PredictSettings,
    "detect": DetectSettings,
    "inspect": InspectSettings,
}
