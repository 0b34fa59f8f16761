"""Every config key, with its meaning, its default and the rules between keys."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from app.config.fields import Location, Size, setting
from app.config.fitted import Fitted
from app.config.schedule import Schedule
from app.errors import InputError, suggest
from app.uris import is_uri

MAX_TABLES, MAX_BAG, MAX_VECTOR = 4096, 1_000_000, 65_536
_TABLE_OVERRIDES = ("optimizer", "lr", "weight_decay", "dtype")

RowOptimizer = Literal["rowwise_adagrad", "sgd", "adagrad", "adam", "partial_rowwise_adam"]
Transform = Literal["log1p", "standardise", "standardize"]
RowType = Literal["float32", "float16", "bfloat16"]
LARGEST_WEIGHT = {"float32": (2**24 - 1) * 2.0**104, "float16": 65504.0, "bfloat16": 255 * 2.0**120}


@dataclass(frozen=True)
class RunConfig:
    dir: Location | None = setting("Checkpoints and results. Default: `runs/NAME`, after the config file.", None)
    seed: int = setting("Decides the shuffle, the first weights and dropout.", 0, least=0, below=2**63)
    warm_start: Location | None = setting("Begin with the tables, model and optimizer state of this run.", None)


@dataclass(frozen=True)
class DataConfig:
    train: list[Location] = setting("Files, folders or globs.")
    label: str | list[str] = setting("The column to predict: 0/1, -1/1, true/false or yes/no. A list learns several.")
    label_threshold: float | dict[str, float] | None = setting(
        "A label is positive from this value up. A mapping sets it for some of several labels.", None
    )
    eval: list[Location] = setting("Data to score when training ends.", [])
    holdout: float = setting("Without `eval`: the share of `train` to hold out, by `run.seed`.", 0.0, least=0, below=1)
    dense: list[str] = setting("Columns of numbers or vectors, passed to the model. A null is 0.", [])
    transforms: dict[str, Transform | list[Transform]] = setting(
        "Per dense column: `log1p`, which keeps the sign, `standardise`, or `[log1p, standardise]`.", {}
    )
    sample_weight: str | None = setting("The column that weighs each sample's loss.", None)
    group: str | None = setting("An id column, such as the user's. It adds grouped AUC to the metrics.", None)
    list_separator: str | None = setting("Splits lists that are stored as text, such as `a|b`.", None)
    columns: list[str] = setting("The names of all columns, for text that has no header.", [])
    delimiter: str | None = setting("The character between a text file's cells. Default: found from its header.", None)
    decimal: Literal[".", ","] | None = setting(
        "A text file's decimal mark. Default: either between semicolons, else the point.", None
    )
    max_bad_rows: int = setting(
        "Bad rows to skip, in `train` and `eval` together. Above 0, all rows are checked first.", 0, least=0, most=10**6
    )
    shuffle: bool = setting("False reads files in name order and rows in file order.", True)
    window: int = setting(
        "Samples that are decoded, and shuffled, together. It bounds the reader's memory.", 131_072, least=1
    )
    shuffle_streams: int = setting("Row groups that a shuffled window draws on at once.", 16, least=1, most=1024)
    row_group_rows: int = setting("Rows in a row group, for files that are not Parquet.", 2**20, least=1)

    def __post_init__(self) -> None:
        if not self.train:
            raise InputError("data.train is empty. Give it a file, a folder or a glob.")
        if not self.labels:
            raise InputError("data.label is empty. Name the column to predict.")
        _refuse_repeats("data.label", self.labels)
        _refuse_repeats("data.dense", self.dense)
        _refuse_strangers("data.transforms", self.transforms, "data.dense", self.dense)
        if isinstance(self.label_threshold, dict):
            _refuse_strangers("data.label_threshold", self.label_threshold, "data.label", self.labels)
        for name in self.transforms:
            if (steps := self.transforms_of(name)) != sorted(set(steps)):
                raise InputError(f"data.transforms.{name} is {steps}. Give each once, and log1p first.")
        if self.holdout and self.eval:
            raise InputError("data.holdout and data.eval are both set. Keep one.")
        if self.delimiter and (len(self.delimiter.encode()) > 1 or self.delimiter in '"\r\n'):
            raise InputError(f'data.delimiter is {self.delimiter!r}. Give one ASCII character, such as ";" or "\\t".')

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label

    def threshold_of(self, label: str) -> float | None:
        return self.label_threshold.get(label) if isinstance(self.label_threshold, dict) else self.label_threshold

    def transforms_of(self, column: str) -> list[str]:
        given = self.transforms.get(column, [])
        return [name.replace("standardize", "standardise") for name in ([given] if isinstance(given, str) else given)]


@dataclass(frozen=True)
class TableConfig:
    dim: int = setting("The width of a row.", least=1, most=4096)
    features: list[str] = setting("Id columns: integers or strings, one or a list, nulls allowed.")
    weights: dict[str, str] = setting("For a feature, the column that holds a weight for each id.", {})
    pooling: Literal["sum", "mean"] = setting("Mean divides by the bag's length or total weight.", "sum")
    sharding: Literal["auto", "table_wise", "row_wise", "table_row_wise", "replicated"] = setting(
        "Whole on one shard, split by id over all shards or over one host's, or copied to every worker.", "auto"
    )
    rows: int | None = setting(
        "Ids run from 0 to `rows - 1`. Without it, any id gets its own row.", None, least=1, below=2**63
    )
    hash: bool = setting("Hash any id into `rows` buckets.", False)
    buckets: int | list[float] | None = setting(
        "The features are numbers, and their buckets are the ids: so many quantiles, or a list of boundaries.", None
    )
    last: int | None = setting("Keep only the last so many ids of a list.", None, least=1)
    init_from: Location | None = setting("Pretrained rows: a file with columns `id` and `embedding`.", None)
    frozen: bool = setting("Keep the rows of `init_from` as they are. Other ids give zeros.", False)
    admit_after: int = setting("Times an id is seen before it gets a row.", 1, least=1, most=1000)
    admit_counters: int = setting(
        "Ids without a row that are counted at once, at 4 bytes each.", 2**22, least=8192, most=2**31
    )
    expire_after_steps: int | None = setting("Drop a row that so many steps have not used.", None, least=1, most=10**8)
    optimizer: RowOptimizer | None = setting("In place of `embedding.optimizer`.", None)
    lr: float | None = setting("In place of `embedding.lr`.", None, least=0)
    weight_decay: float | None = setting("In place of `embedding.weight_decay`.", None, least=0)
    dtype: RowType | None = setting("In place of `embedding.dtype`.", None)

    def check(self, key: str) -> None:
        if not self.features:
            raise InputError(f"{key}.features is empty. List the id columns that feed this table.")
        _refuse_repeats(f"{key}.features", self.features)
        _refuse_strangers(f"{key}.weights", self.weights, f"{key}.features", self.features)
        if self.frozen and self.init_from is None:
            raise InputError(f"{key}.frozen needs {key}.init_from: the rows to keep.")
        if self.frozen and (self.optimizer, self.lr, self.weight_decay) != (None, None, None):
            raise InputError(f"{key} is frozen, so nothing updates it. Remove its optimizer, lr and weight_decay.")
        if self.frozen and (self.admit_after > 1 or self.expire_after_steps):
            raise InputError(
                f"{key} is frozen, so its rows stay as they are. Remove admit_after and expire_after_steps."
            )
        if self.admit_after > 1 and self.sharding == "replicated":
            raise InputError(f"{key}.admit_after needs one shard to count each id. Choose another {key}.sharding.")
        if self.hash and self.rows is None:
            raise InputError(f"{key}.hash needs {key}.rows: how many buckets to hash into.")
        if self.buckets is not None and self.rows is not None:
            raise InputError(f"{key}.buckets decides the table's rows. Remove {key}.rows and {key}.hash.")
        if isinstance(self.buckets, int) and not 2 <= self.buckets <= MAX_VECTOR:
            raise InputError(f"{key}.buckets is {self.buckets}. It must be from 2 to {MAX_VECTOR:,}, or a list.")
        if isinstance(self.buckets, list) and (not self.buckets or self.buckets != sorted(set(self.buckets))):
            raise InputError(f"{key}.buckets is {self.buckets!r:.80}. Give boundaries in rising order.")


@dataclass(frozen=True)
class EmbeddingConfig:
    optimizer: RowOptimizer = setting("How rows are updated.", "rowwise_adagrad")
    lr: float = setting("The rows' learning rate.", 0.05, least=0)
    weight_decay: float = setting("Each step shrinks the rows that it uses by `lr` times this.", 0.0, least=0)
    eps: float = setting("Added to the denominator of Adagrad and Adam.", 1e-8, least=1e-30)
    beta1: float = setting("Adam's decay of the mean gradient.", 0.9, least=0, below=1)
    beta2: float = setting("Adam's decay of the mean squared gradient.", 0.999, least=0, below=1)
    init_scale: float = setting("Rows start uniform within plus or minus this.", 0.05, least=0)
    dtype: RowType = setting("How weights are stored. Arithmetic and optimizer state are float32.", "float32")
    offload_optimizer_state: bool = setting(
        "True stores the state in the row. False keeps all of it in memory, on top of the cache.", True
    )
    schedule: Schedule = field(default_factory=Schedule)


@dataclass(frozen=True)
class StorageConfig:
    dir: Location | None = setting(
        "A path for scratch on each node's SSD. Default: `run.dir`, or `/var/tmp` if that is a URI.", None
    )
    cache_size: Size | None = setting(
        "Rows in memory, per shard. Default: a third of the device's free memory, shared among its workers.",
        None,
        least=1,
    )
    host_cache_size: Size | None = setting(
        "A second cache in host memory, per shard. Default: none on the CPU; beside a GPU, a third of the host's free "
        "memory, shared among its workers.",
        None,
        least=0,
    )
    bulk_init_chunk_size: Size = setting(
        "0 makes a row on first use. A size writes tables with `rows` out first, this much at a time.", 0, least=0
    )
    lookahead: int = setting("Steps whose rows are prefetched while one trains.", 4, least=0, most=1000)
    check_fit: bool = setting("Refuse a run that a sample of its data shows to be too large for its machines.", True)

    def __post_init__(self) -> None:
        if self.dir is not None and is_uri(self.dir):
            raise InputError("storage.dir is a URI. Give a path on each node's own SSD.")


@dataclass(frozen=True)
class ModelConfig:
    name: str = setting("`dlrm`, `dcn_v2`, `deepfm`, or `my_module:MyModel` from the working directory.", "dlrm")
    options: dict[str, Any] = setting("Keyword arguments for the model.", {})


@dataclass(frozen=True)
class TrainConfig:
    batch_size: int = setting("Samples per step, over all workers.", 2048, least=1)
    accumulation_steps: int = setting(
        "Micro-batches per worker per step, at the most workers.", 1, least=1, most=65_536
    )
    epochs: int = setting("Passes over the data.", 1, least=1)
    max_steps: int | None = setting("Stop after this many steps, if the epochs last longer.", None, least=1)
    optimizer: Literal["adam", "adamw", "adagrad", "sgd"] = setting(
        "The dense model's optimizer, with PyTorch's defaults.", "adam"
    )
    lr: float = setting("The dense model's learning rate.", 0.001, least=0)
    weight_decay: float | None = setting("Passed to that optimizer. Default: 0.01 for `adamw`, else 0.", None, least=0)
    clip_norm: float | None = setting("One limit on the norm of dense and row gradients.", None, above=0)
    autocast: bool = setting("Run the dense model under bfloat16 autocast.", False)
    compile: bool = setting("Run the dense model through `torch.compile`.", False)
    wire_dtype: RowType = setting(
        "How pooled vectors travel between ranks. With 16 bits, their gradients travel as bfloat16.", "float32"
    )
    schedule: Schedule = field(default_factory=Schedule)

    def steps(self, samples: int) -> int:
        """How many the run takes, with this many samples in an epoch."""
        steps = -(-samples // self.batch_size) * self.epochs
        return min(steps, self.max_steps or steps)


@dataclass(frozen=True)
class EvalConfig:
    every_steps: int | None = setting("Evaluate after every so many steps, and not only at the end.", None, least=1)
    patience: int | None = setting(
        "Stop after so many evaluations in a row without a new best. The run ends at its best checkpoint.",
        None,
        least=1,
    )
    metric: Literal["auc", "grouped_auc", "logloss"] = setting("What decides the best.", "auc")
    min_gain: float = setting("A new best must be better by more than this.", 0.0, least=0)

    def check(self, data: DataConfig) -> None:
        if self.every_steps and not (data.eval or data.holdout):
            raise InputError("eval.every_steps needs data to evaluate on. Set data.eval or data.holdout.")
        if self.patience and not self.every_steps:
            raise InputError("eval.patience needs eval.every_steps: how often to evaluate.")
        if not self.patience and (self.metric != "auc" or self.min_gain):
            raise InputError("eval.metric and eval.min_gain are for early stopping. Set eval.patience, or remove them.")
        if self.metric == "grouped_auc" and not data.group:
            raise InputError("eval.metric is grouped_auc, which needs data.group: the column to group by.")


@dataclass(frozen=True)
class ClusterConfig:
    workers: list[int] = setting("Ray Train workers: a number, or `[min, max]` to be elastic.", [1], least=1, most=1024)
    shard_actors: int = setting("0: each worker hosts a shard. N: N actors of their own do.", 0, least=0, most=1024)
    shard_resources: dict[str, float] = setting("Ray resources that each shard actor takes, such as `{ssd: 1}`.", {})
    shard_labels: dict[str, str] = setting("Ray labels that a shard actor's node must have.", {})
    max_restarts: int = setting("Restarts in a row, with no new checkpoint, before the run fails.", 20, least=0)
    device: Literal["auto", "cpu", "cuda"] = setting(
        "`auto` takes `cuda` when the cluster has a GPU for each of the fewest workers.", "auto"
    )
    cpus_per_worker: float | Literal["auto"] = setting(
        "A whole number, or a fraction below 1. `auto` shares out the cluster's CPUs.", "auto", least=0.01
    )
    timeout_seconds: float = setting(
        "How long to wait for another worker, for `run.dir`'s server, or for machines.", 1800, above=0, most=10**6
    )
    stall_seconds: float = setting("Name the rank that holds training up, once it has for so long.", 120, least=1)

    def __post_init__(self) -> None:
        if len(self.workers) not in (1, 2) or self.min_workers > self.max_workers:
            raise InputError(f"cluster.workers is {self.workers}. It must be a number, or [min, max].")
        if (self.shard_resources or self.shard_labels) and not self.shard_actors:
            raise InputError("cluster.shard_resources and cluster.shard_labels need cluster.shard_actors above 0.")
        for name, amount in self.shard_resources.items():
            if amount < 0.001 or (amount > 1 and amount % 1):
                raise InputError(f"cluster.shard_resources.{name} is {amount}. Give a whole number, or a fraction.")
        cpus = self.cpus_per_worker
        if cpus != "auto" and cpus > 1 and cpus % 1:
            raise InputError(f"cluster.cpus_per_worker is {cpus}. Above 1, Ray needs a whole number.")

    @property
    def min_workers(self) -> int:
        return self.workers[0]

    @property
    def max_workers(self) -> int:
        return self.workers[-1]


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int | None = setting("Save at every multiple of this step.", None, least=1)
    every_seconds: float | None = setting("Save this long after the last save. The last step always is.", 300, above=0)
    keep: int = setting("Checkpoints to keep.", 2, least=1)


@dataclass(frozen=True)
class MlflowConfig:
    tracking_uri: str | None = setting(
        "Default: `MLFLOW_TRACKING_URI`, else `mlflow.db` in the working directory "
        "(in `run.dir` when the working directory is a Ray job's copy).",
        None,
    )
    experiment: str = setting("Created if it does not exist.", "embank")
    every_seconds: float = setting("How often rates and per-table metrics are logged.", 5, least=0)


@dataclass(frozen=True)
class TraceConfig:
    steps: int = setting(
        "Steps that each rank records with torch's profiler, to `run.dir/traces`.", 0, least=0, most=100
    )
    after_steps: int = setting("Steps to train first, each time the workers start.", 10, least=0)


@dataclass(frozen=True)
class Feature:
    """One id column feeding one table."""

    key: str
    """Its name in the model's input."""
    column: str
    weights: str | None
    table_name: str
    table_number: int
    table: TableConfig


@dataclass(frozen=True, kw_only=True)
class Config:
    run: RunConfig = field(default_factory=RunConfig)
    data: DataConfig
    tables: dict[str, TableConfig]
    embedding: EmbeddingConfig = field(default_factory=EmbeddingConfig)
    storage: StorageConfig = field(default_factory=StorageConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)
    trace: TraceConfig = field(default_factory=TraceConfig)
    fitted: Fitted = field(default_factory=Fitted, metadata={"derived": True})

    def __post_init__(self) -> None:
        if not 1 <= len(self.tables) <= MAX_TABLES:
            raise InputError(f"tables has {len(self.tables)} entries. Give between 1 and {MAX_TABLES}.")
        for name, table in self.tables.items():
            table.check(f"tables.{name}")
            if self.embedding.init_scale > LARGEST_WEIGHT[dtype := table.dtype or self.embedding.dtype]:
                raise InputError(f"embedding.init_scale is too large for {dtype}. Lower it.")
        _refuse_repeats("the model's input", [feature.key for feature in self.features])
        for label in set(self.data.labels) & {*self.data.dense, *(feature.column for feature in self.features)}:
            raise InputError(f"The label {label!r} is also an input. Remove it from the inputs.")
        self.embedding.schedule.check("embedding.schedule")
        self.train.schedule.check("train.schedule")
        self.eval.check(self.data)
        if self.run.warm_start and self.run.warm_start == self.run.dir:
            raise InputError("run.warm_start is the run's own run.dir. Give the new run another folder.")

    def embedding_of(self, table: TableConfig) -> EmbeddingConfig:
        """The embedding settings, with the table's own in their place."""
        own = {key: getattr(table, key) for key in _TABLE_OVERRIDES if getattr(table, key) is not None}
        return replace(self.embedding, **own)

    @cached_property
    def features(self) -> list[Feature]:
        uses = Counter(column for table in self.tables.values() for column in table.features)
        return [
            Feature(
                key=column if uses[column] == 1 else f"{column}@{name}",
                column=column,
                weights=table.weights.get(column),
                table_name=name,
                table_number=number,
                table=table,
            )
            for number, (name, table) in enumerate(self.tables.items())
            for column in table.features
        ]

    @property
    def dense_dim(self) -> int:
        return sum(self.fitted.widths.get(name, 1) for name in self.data.dense)

    @property
    def micro_batches(self) -> int:
        return self.cluster.max_workers * self.train.accumulation_steps

    @property
    def run_dir(self) -> str:
        assert self.run.dir is not None, "build_config fills it in"
        return self.run.dir

    @property
    def scratch_dir(self) -> str:
        return self.storage.dir or ("/var/tmp" if is_uri(self.run_dir) else self.run_dir)


def _refuse_repeats(key: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{key} has {name!r} {count} times. Keep one.")


def _refuse_strangers(key: str, names: dict[str, Any], known_key: str, known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{key} names {name!r}, which is not in {known_key}.{suggest(name, known)}")
