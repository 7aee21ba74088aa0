# The public names. __init__.py reads this list, and so do editors.

from .api import (
    classify as classify,
    embed as embed,
    evaluate as evaluate,
    export as export,
    finetune as finetune,
    generate as generate,
    keywords as keywords,
    load_model as load_model,
    predict as predict,
    pretrain as pretrain,
    report as report,
)
from .callbacks.averaging import WeightAveraging as WeightAveraging
from .callbacks.base import Callback as Callback
from .callbacks.early_stopping import EarlyStopping as EarlyStopping
from .callbacks.gradient_stats import GradientStats as GradientStats
from .callbacks.history import History as History
from .compat.base_model import BaseModel as BaseModel, add_trainer as add_trainer
from .compat.datasets import IterDataset as IterDataset, ListDataset as ListDataset
from .compat.distributed import (
    AccelerateTrainer as AccelerateTrainer,
    BaseModelDDP as BaseModelDDP,
    BaseModelDP as BaseModelDP,
    DeepSpeedTrainer as DeepSpeedTrainer,
    TrainerDDP as TrainerDDP,
    TrainerDP as TrainerDP,
)
from .compat.keras_callbacks import (
    BaseLogger as BaseLogger,
    LambdaCallback as LambdaCallback,
    ReduceLROnPlateau as ReduceLROnPlateau,
    Summary as Summary,
    TerminateOnNaN as TerminateOnNaN,
)
from .compat.loggers import (
    Logger as Logger,
    SystemStateCallback as SystemStateCallback,
    Tensorboard as Tensorboard,
    WandbCallback as WandbCallback,
)
from .compat.monitors import (
    BaseMonitor as BaseMonitor,
    CPUMemoryMonitor as CPUMemoryMonitor,
    DiskIOMonitor as DiskIOMonitor,
    EvalMonitor as EvalMonitor,
    LossMonitor as LossMonitor,
    LRMonitor as LRMonitor,
    MemoryMonitor as MemoryMonitor,
    Monitors as Monitors,
    NetworkIOMonitor as NetworkIOMonitor,
    StepTimeMonitor as StepTimeMonitor,
    TGSMonitor as TGSMonitor,
    get_monitor as get_monitor,
)
from .compat.notify import EmailCallback as EmailCallback, RemoteMonitor as RemoteMonitor
from .compat.saving import Checkpoint as Checkpoint, Evaluator as Evaluator
from .optim.schedules import get_scheduler as get_scheduler
from .run.run import Run as Run
from .runner.result import RunResult as RunResult
from .runtime.errors import (
    InputError as InputError,
    NonFiniteError as NonFiniteError,
    StokerWarning as StokerWarning,
    TrainingError as TrainingError,
)
from .runtime.randomness import seed_everything as seed_everything
from .tasks.keywords.keyword_gpt import KeywordGPT as KeywordGPT
from .trainer import Trainer as Trainer

__version__: str
