"""A model on the Hugging Face hub, by its name."""

from pathlib import Path

from tenfold.console import say
from tenfold.errors import UserError
from tenfold.model.huggingface import read_config
from tenfold.model.huggingface.files import CONFIG, INDEX, WEIGHTS
from tenfold.pipeline.checkpoint import EXPORTED
from tenfold.pipeline.tokens.importing import is_hub_name as is_hub_name
from tenfold.pipeline.tokens.tokenizer import FILE_NAME


def download(name: str) -> Path:
    """The model's folder in the hub's own cache, which also serves when there is no network."""
    import huggingface_hub

    def fetch(*files: str) -> Path:
        try:
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(files)))
        except Exception as error:  # its errors share no base, and change with its HTTP library
            raise UserError(
                f"checkpoint={name} does not exist here, and the Hugging Face hub did not give it "
                f"({type(error).__name__}). Check the name and the network; a gated model needs `hf auth login`."
            ) from None

    say(f"Looking for {name} on the Hugging Face hub.")
    read_config(fetch(CONFIG))  # refuse a model before its weights are downloaded
    return fetch(CONFIG, FILE_NAME, WEIGHTS, INDEX, "generation_config.json", "model-*.safetensors", EXPORTED)
