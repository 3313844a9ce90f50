"""The whole config. A task subclasses it to bring its own `model` and `data` sections."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from regrow.base.rounding import ceil
from regrow.config.layout import ComputeSection, LayoutSection
from regrow.config.optimizer import OptimizerSection
from regrow.config.precision import PrecisionSection
from regrow.config.recording import CheckpointSection, EvalSection, LogSection
from regrow.config.schedule import ScheduleSection
from regrow.config.section import Names, Paths, Section
from regrow.config.sparsity import SparsitySection


class ModelSection(Section):
    """The model. Its keys depend on the task, which checks them."""

    model_config = ConfigDict(extra="allow")


class DataSection(Section):
    """The data. A task adds keys of its own, and checks them."""

    model_config = ConfigDict(extra="allow")

    path: Paths = ()
    """Where the data lies: one path or a list. A run knows its data by content, so it may move."""
    val_path: Paths = ()
    """Where the validation data lies, if apart from the rest."""
    shuffle: bool = True
    """Visit the training samples in a new order each epoch."""


class BatchSection(Section):
    """How many samples make a step, and how many are worked on at a time."""

    size: PositiveInt = 64
    """Samples in one update, over all replicas."""
    micro: PositiveInt | None = None
    """Samples in one forward pass: the unit that replicas and stages share. By default the whole batch."""
    drop_last: bool = False
    """Leave out the short batch at the end of each epoch."""

    @property
    def micro_size(self) -> int:
        return min(self.micro or self.size, self.size)


class TrainSection(Section):
    """The length of the run, which by default is one epoch, and the average of its weights."""

    epochs: PositiveFloat | None = None
    """Passes over the training data."""
    steps: NonNegativeInt | None = None
    """Updates. With 0 the model is only made sparse, scored and saved."""
    start_from: Path | None = None
    """A run or a checkpoint of this model. The run begins with its weights, at step 0 and with a new optimiser."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep a moving average of the weights with this decay, such as 0.999. It is what is scored and exported."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give epochs or steps, not both")
        return self

    def total_steps(self, steps_per_epoch: int) -> int:
        return ceil((self.epochs or 1) * steps_per_epoch) if self.steps is None else self.steps


class DistillSection(Section):
    """Learning from a teacher. The loss is the sum of three terms, with these weights."""

    teacher: str
    """A run or a checkpoint of the same task, or a pretrained model. It is frozen, and never stored."""
    temperature: PositiveFloat = 2.0
    """Softens the teacher's and the student's probabilities."""
    labels: NonNegativeFloat = 0.0
    """The weight of the task's own loss."""
    outputs: NonNegativeFloat = 1.0
    """The weight of the distance to the teacher's outputs."""
    blocks: NonNegativeFloat = 1.0
    """The weight of each block's distance to the teacher's hidden states."""
    augment: Annotated[float, Field(ge=0, le=1)] = 0.0
    """For the task `text`: the share of the training texts that are cropped, spliced and given other words."""
    dropout: bool = True
    """Keep the student's `nn.Dropout` layers on. One that sees ever new inputs learns sooner without them."""

    @model_validator(mode="after")
    def _has_a_term(self) -> Self:
        if not (self.outputs or self.blocks):
            raise ValueError("the teacher would teach nothing; give distill.outputs or distill.blocks a weight")
        if self.augment and self.labels:
            raise ValueError("a text that distill.augment has changed has no label; set it or distill.labels to 0")
        return self


class Config(Section):
    """Every setting of a run."""

    can_augment: ClassVar[bool] = False
    """Whether the task follows `distill.augment`."""

    task: str
    """A built-in task, or your own as `my_file.py:function`."""
    seed: Annotated[NonNegativeInt | Literal["random"], Field(union_mode="left_to_right")] = 0
    """Decides every random draw. `random` is drawn once and recorded."""
    model: ModelSection = ModelSection()
    data: DataSection = DataSection()
    batch: BatchSection = BatchSection()
    train: TrainSection = TrainSection()
    optimizer: OptimizerSection = OptimizerSection()
    schedule: ScheduleSection = ScheduleSection()
    precision: PrecisionSection = PrecisionSection()
    sparsity: SparsitySection | None = None
    distill: DistillSection | None = None

    compute: ComputeSection = ComputeSection()
    layout: LayoutSection = LayoutSection()

    out: Path | None = None
    """The run folder. By default `runs/<recipe>-<hash of the recipe>`."""
    log: LogSection = LogSection()
    eval: EvalSection = EvalSection()
    checkpoint: CheckpointSection = CheckpointSection()
    callbacks: Names = ()
    """Your own `regrow.Callback`s, each as `my_file.py:Name`."""

    @model_validator(mode="after")
    def _task_can_augment(self) -> Self:
        if self.distill and self.distill.augment and not self.can_augment:
            raise ValueError(f"distill.augment is for the task text, and this is {self.task}; leave it out")
        return self

    def plain(self) -> dict[str, Any]:
        """Every setting, as JSON and YAML can hold it."""
        return self.model_dump(mode="json", serialize_as_any=True)
