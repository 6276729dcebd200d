"""Whether a cell runs the user's model as ours, said to them and noted in its record."""

from tenfold.backends.registry import backend_info
from tenfold.console import say
from tenfold.experiments.records import Record
from tenfold.experiments.settings import Settings
from tenfold.model.own.config import OpaqueConfig
from tenfold.model.recognition import Recognition, recognize


def recognition_for(settings: Settings, record: Record) -> Recognition | None:
    """A baseline runs their code as it is written."""
    if not isinstance(config := settings.asked_model, OpaqueConfig):
        return None
    is_asked = settings.own.recognize and not backend_info(settings.backend).is_baseline
    found = recognize(config) if is_asked and not config.facts.fault else None
    record.metrics["recognized"] = isinstance(found, Recognition)
    if isinstance(found, str):
        say(f"{config.name} is not our model: {found}. It runs as it is written, with fewer of the gains.")
        record.metrics["mismatch"] = found
        return None
    if found:
        keys = (key.partition("=")[0] for key in sorted(found.config.switches()))
        spelled = ", ".join(f"{key}={str(getattr(found.config, key)).lower()}" for key in keys)
        say(f"{config.name} computes what our model does{f' with {spelled}' * bool(spelled)}, and runs as ours.")
    return found
