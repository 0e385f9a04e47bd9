"""`curator.toml`: its schema, its presets, and the commented text that `init` writes."""

import textwrap
import tomllib
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from curator.errors import CuratorError

FILE_NAME = "curator.toml"
DEFAULT_PRESET = "probe"


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def _reject_password(url: str) -> str:
    if urlsplit(url).password or "password=" in url.lower():
        raise ValueError("keep passwords out of this file; set them in the environment")
    return url


class ModelConfig(_Section):
    """What `train` and `retrain` make."""

    learner: str = Field(
        "probe",
        description="probe (a light head on frozen features), network (gradient training of a whole CM), "
        "distillation (a small network), or a plug-in's name.",
    )
    network: str = Field(
        "lcnn", description="Trained from scratch by `train`: lcnn, res-tssdnet-1d, res-tssdnet-2d or pc-darts."
    )
    head: Literal["softmax", "am-softmax"] = Field("softmax", description="softmax or am-softmax (LCNN).")
    branch: bool = Field(False, description="Train a confidence branch jointly with the LCNN.")


class ProbeConfig(_Section):
    """The probe's frozen features, which are joined with the inner activations of your own CM."""

    encoder: str = Field(
        "openai/whisper-base",
        description="A Whisper, wav2vec 2.0, XLS-R, HuBERT or WavLM model: a Hugging Face NAME[@REVISION]"
        " or a directory. Empty: none.",
    )
    layers: int = Field(2, ge=1, le=48, description="Transformer layers to run. Each one's output is a feature.")
    excitation: bool = Field(
        True, description="Also use statistics of the voice's excitation and phase, which need no download."
    )
    extractors: list[str] = Field(
        [], description="Additional feature extractors, by their names in the `curator.extractors` entry-point group."
    )
    augment: bool = Field(
        True, description="Make scores invariant to channels, by passing some pool clips through random ones."
    )


class TrainingConfig(_Section):
    """Gradient training."""

    epochs: int = Field(100, ge=1, description="Maximum epochs for `train`.")
    patience: int = Field(50, ge=1, description="`train` stops after this many epochs without a better dev loss.")
    batch_size: int = Field(64, ge=2, description="Clips in a `train` step.")
    learning_rate: float = Field(3e-4, gt=0, description="Adam's initial learning rate in `train`.")
    decay: float = Field(0.5, gt=0, le=1, description="The rate is multiplied by this every `decay_epochs`.")
    decay_epochs: int = Field(10, ge=1, description="See `decay`.")
    weight_decay: float = Field(0.0, ge=0, description="Adam's L2 penalty.")
    balance: bool = Field(False, description="Weight the classes equally in `train`. `retrain` always does.")
    energy_margin: float = Field(
        0.0,
        ge=0,
        description="Weight of the loss that separates known from unknown sets by energy (the poster's is 0.1).",
    )
    retrain_steps: int = Field(500, ge=1, description="Maximum steps of 32 clips in one `retrain` of a network.")
    retrain_batch_size: int = Field(
        32, ge=4, description="Clips in one pass of `retrain`. Fewer need less memory, and add up to the same step."
    )
    compress_steps: int = Field(3000, ge=1, description="Steps of `model compress`.")
    retrain_learning_rate: float = Field(1e-3, gt=0, description="Adam's peak rate in `retrain`.")
    base_tolerance: float = Field(
        0.02,
        ge=0,
        le=1,
        description="EER that a candidate may lose on held-out base data, which its parent may have seen.",
    )
    self_training: bool = Field(True, description="`retrain` also learns from a probe's labels for the pool.")


class SelectionConfig(_Section):
    """How `select` and `watch` choose trials."""

    strategy: str = Field(
        "frontier", description="frontier, random, lowest-score, lowest-confidence, remove-confident, badge or herding."
    )
    estimator: str = Field("max-prob", description="max-prob, energy, mahalanobis, novelty, branch or supervised.")
    audit: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = Field(
        "auto",
        description="Fraction of the budget drawn as a random sample, to validate models. auto: 0.1 with no dev set.",
    )
    votes: int = Field(1, ge=1, le=20, description="Votes required for each trial.")
    known: int = Field(0, ge=0, description="Gold items added to a round, to measure each annotator.")
    wave: int = Field(25, ge=1, description="Trials in one wave of `watch`.")


class LabelsConfig(_Section):
    """How votes become training labels."""

    certainty: float = Field(0.6, gt=0.5, lt=1, description="A label less probable than this stays out of training.")


class AbstentionConfig(_Section):
    """When `score --decide` declines to answer."""

    estimator: str = Field("novelty", description="The confidence estimator.")
    keep: float = Field(0.95, gt=0, le=1, description="The fraction of known dev trials that the threshold keeps.")


class ExplainConfig(_Section):
    """SHAP heatmaps."""

    method: Literal["path", "gradient", "masking"] = Field(
        "path", description="path (fastest), gradient (shap.GradientExplainer) or masking (shap.PermutationExplainer)."
    )
    steps: int = Field(4, ge=2, le=256, description="Steps along the path from the background to the clip.")


class StudioConfig(_Section):
    """Label Studio."""

    url: str = Field(
        "", description="Your own server, with its token in LABEL_STUDIO_API_KEY. Empty: the one from `studio up`."
    )
    port: int = Field(8080, ge=1, le=65535, description="The local server's port; a free one is used if it is busy.")
    public_url: str = Field("", description="Where annotators reach the server, if a reverse proxy fronts it.")
    annotators: list[str] = Field(
        [], description="Email addresses of those who get a queue. Empty: every member but the lead."
    )

    @field_validator("url", "public_url")
    @classmethod
    def _validate_http_url(cls, url: str) -> str:
        if url and not (url.startswith(("http://", "https://")) and urlsplit(url).hostname):
            raise ValueError("must be an address that starts with http:// or https://")
        return _reject_password(url).rstrip("/")


class ComputeConfig(_Section):
    """Where the work runs."""

    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$", description="auto, cpu, cuda, cuda:N or mps.")
    engine: str = Field(
        "local", description="local, ray to decode, score and explain on a cluster, or a plug-in's name."
    )
    workers: int = Field(0, ge=0, description="Local workers. 0: one for each core, and up to 8 that decode.")
    ray_address: str = Field("auto", description="The Ray cluster to join.")


class StoreConfig(_Section):
    """The database."""

    url: str = Field(
        "", description="Such as postgresql+psycopg://user@host/db, with the password in PGPASSWORD. Empty: curator.db."
    )

    _check_url = field_validator("url")(_reject_password)


class Config(_Section):
    model: ModelConfig = Field(default_factory=ModelConfig)
    probe: ProbeConfig = Field(default_factory=ProbeConfig)
    training: TrainingConfig = Field(default_factory=TrainingConfig)
    selection: SelectionConfig = Field(default_factory=SelectionConfig)
    labels: LabelsConfig = Field(default_factory=LabelsConfig)
    abstention: AbstentionConfig = Field(default_factory=AbstentionConfig)
    explain: ExplainConfig = Field(default_factory=ExplainConfig)
    studio: StudioConfig = Field(default_factory=StudioConfig)
    compute: ComputeConfig = Field(default_factory=ComputeConfig)
    store: StoreConfig = Field(default_factory=StoreConfig)

    def with_overrides(self, source: str = "the settings", /, **sections: dict[str, Any]) -> "Config":
        """Return a copy with the settings in `sections` replaced. A value of None keeps the current setting."""
        values = self.model_dump()
        for name, section in sections.items():
            values[name] = values.get(name, {}) | {key: value for key, value in section.items() if value is not None}
        return _validate_config(values, source)

    def describe_learner(self) -> str:
        """Describe the model that `retrain` trains, and its cost."""
        if self.model.learner == "network":
            teacher = (
                f" It also learns from the pool, as labelled by a probe on {self.probe.encoder}, which is downloaded"
                " and run once for each clip, in training only."
            )
            tuning = "`retrain` will fine-tune a copy of your network, in minutes. It costs the same to run as before."
            return tuning + (teacher if self.probe.encoder and self.training.self_training else "")
        if self.model.learner != "probe":
            return f"`retrain` will train with the '{self.model.learner}' learner."
        if not self.probe.encoder:
            return (
                "`retrain` will fit a light head on your CM's inner activations, in seconds. "
                "It costs little more to run."
            )
        return (
            f"`retrain` will fit a light head on your CM's inner activations and on {self.probe.encoder}, "
            "which it downloads once. Your CM is not altered. The encoder costs more to run than a small CM, "
            "so a round runs it on a shortlist, and `curator model compress` makes a small model to deploy."
        )

    def to_toml(self) -> str:
        """Return the config as TOML, with each description as a comment."""
        import tomlkit  # only `init` needs it, and importing torch would load a lazy module

        document = tomlkit.document()
        for name, section in self:
            table = tomlkit.table()
            table.comment(section.__doc__ or "")
            for key, field in type(section).model_fields.items():
                for line in textwrap.wrap(field.description, 108):
                    table.add(tomlkit.comment(line))
                table.add(key, getattr(section, key))
            document.add(name, table)
        return document.as_string()


def _validate_config(values: dict[str, Any], source: object) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        # The offending value is left out: it may be a token under the wrong key.
        problems = [
            f"{'.'.join(map(str, problem['loc'][:2]))}: "
            + (
                "no such setting"
                if problem["type"] == "extra_forbidden"
                else problem["msg"].removeprefix("Value error, ")
            )
            for problem in error.errors()
        ]
        raise CuratorError(f"Invalid value in {source}. {'; '.join(problems)}.") from None


def load_config(path: Path) -> Config:
    try:
        return _validate_config(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise CuratorError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def list_packaged_configs(subdirectory: str = "") -> dict[str, Path]:
    """Return the TOML files shipped in `configs/`, by name."""
    root = Path(str(resources.files("curator.configs"))) / subdirectory
    return {path.stem: path for path in sorted(root.glob("*.toml"))}


def read_preset(name: str) -> Config:
    if name not in list_packaged_configs():
        raise CuratorError(f"There is no preset '{name}'. Choose from: {', '.join(list_packaged_configs())}.")
    return load_config(list_packaged_configs()[name])
