"""The export stage: a checkpoint becomes a folder that runs on onnxruntime, numpy and tokenizers alone."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from tenfold import storage
from tenfold.backends.onnx import require_installed
from tenfold.console import say
from tenfold.errors import UnsupportedError, require, require_choice, require_positive
from tenfold.pipeline.checkpoint import Checkpoint
from tenfold.pipeline.evaluate import ValidationSet
from tenfold.pipeline.export.card import model_card
from tenfold.pipeline.export.checks import Report, check_export
from tenfold.pipeline.export.folder import SETTINGS_FILE, replacing
from tenfold.pipeline.infer import InferConfig

FORMAT_VERSION = 1
_ENGINE_MODULE = "tenfold.backends.onnx.engine"


@dataclass(frozen=True)
class ExportConfig:
    dir: str | None = None  # unset: workdir/export/<weights>
    weights: str | None = None  # fp32, fp16 or int8; unset: `precision`, or else fp32
    max_loss_change: float = 0.01  # as a share of PyTorch's validation loss
    format: str = "onnx"  # huggingface, or own for a model from own.file

    def __post_init__(self) -> None:
        require_choice("export.format", self.format, ("onnx", "huggingface", "own"))
        require(
            self.format == "onnx" or self.weights in (None, "fp32"),
            f"export.format={self.format} writes fp32. Leave export.weights={self.weights} out, or export to ONNX.",
        )
        require_choice("export.weights", self.weights or "fp32", ("fp32", "fp16", "int8"))
        require_positive("export.", self, "max_loss_change")

    def weight_format(self, precision: str) -> str:
        return self.weights or ("fp32" if precision == "auto" else precision)


def export(
    checkpoint: Checkpoint,
    folder: Path,
    weight_format: str,
    config: ExportConfig,
    generation: InferConfig,
    validation: Callable[[], ValidationSet],
) -> Report:
    """The folder changes only once the new export has passed its checks. `validation` is not called for fp32."""
    if weight_format not in ("fp32", "fp16", "int8"):
        raise UnsupportedError(f"There is no {weight_format} export. Set export.weights to fp32, fp16 or int8.")
    require_installed()
    from tenfold.backends.onnx.graph import write_graph
    from tenfold.backends.onnx.runner import GraphRunner

    with replacing(folder) as draft:
        tokenizer, weights = checkpoint.tokenizer(), checkpoint.weights()
        text = None if weight_format == "fp32" else validation()
        say(f"Exporting with {weight_format} weights. This takes a few seconds for each layer.")
        write_graph(checkpoint.model, weights, weight_format, draft)
        say("Checking it against PyTorch.")
        runner = GraphRunner(draft)
        report = check_export(runner, runner, checkpoint, weights, weight_format, text, config.max_loss_change)
        template = checkpoint.lineage.template if generation.template else None
        settings = {
            "model": asdict(checkpoint.model),
            "source": {"stage": checkpoint.lineage.stage, "step": checkpoint.progress.step},
            "end_id": tokenizer.end_id,
            "stop_ids": sorted(tokenizer.stop_ids),
            "tokenizer_size": tokenizer.size,
            "template": template and asdict(template),
            "generation": {
                "max_new_tokens": generation.max_new_tokens,
                **asdict(generation.sampling(answering=template is not None)),
            },
            "check": asdict(report),
        }
        storage.write_versioned(draft / SETTINGS_FILE, "export", FORMAT_VERSION, settings)
        tokenizer.save(draft)
        storage.write_text(draft / "README.md", model_card(checkpoint, weight_format, template is not None, report))
        _copy_scripts(draft)
    return report


def _copy_scripts(draft: Path) -> None:
    """The runner uses the very engine that was just checked, as a module beside it."""
    from tenfold.backends.onnx import engine

    runner = Path(__file__).with_name("generate.py").read_text(encoding="utf-8")
    storage.write_text(draft / "generate.py", runner.replace(f"from {_ENGINE_MODULE} import", "from engine import"))
    storage.write_text(draft / "engine.py", Path(engine.__file__).read_text(encoding="utf-8"))
