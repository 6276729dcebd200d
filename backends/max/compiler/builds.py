"""Compiles a build into a file, which stays in the user's cache folder or is copied to another machine."""

import multiprocessing
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from tenfold import storage
from tenfold.backends.max.compiler.package import packaged
from tenfold.backends.max.installation import quiet_environment
from tenfold.caching import CacheEntry
from tenfold.console import say
from tenfold.errors import UnavailableError, UnsupportedError, UserError

_REPORT_SECONDS = 30


@dataclass(frozen=True)
class Build(ABC):
    """Graphs that are compiled into one file. The file is named by a hash of the fields and of the `sources`."""

    precision: str
    target: str  # a GPU's architecture such as sm_90a or gfx1201, or a name for this machine's CPU

    work: ClassVar[str]  # what the graphs are for, in messages and in the file's name
    # Whole folders are listed, so that a file that is moved or added is never left out.
    sources: ClassVar[tuple[str, ...]] = (
        *("model/config.py", "model/dropout.py", "model/masks.py", "model/operations.py", "model/transformer.py"),
        *("model/cache.py", "backends/optim", "backends/pytorch/decoder.py", "backends/head.py"),
        *("backends/residual.py", "backends/max/compiler", "backends/max/traces", "backends/max/kernels"),
    )

    @abstractmethod
    def graphs(self, device: Any, scratch: Path) -> tuple[Any, Path | None]:
        """Return the MAX module that holds the graphs, and the folder of the Mojo package that they call, if any."""

    def settings(self) -> dict[str, Any]:
        """Return all that the graphs depend on besides the sources."""
        return asdict(self)

    @property
    def starts_cold(self) -> bool:
        """Return whether to compile without MAX's own cache of single kernels."""
        return False

    def explain_failure(self, output: str) -> UserError:
        fix = "Use backend=eager, or stage=precompile on a machine with the whole of MAX."
        # A failed constraint comes at the end of a long chain of calls.
        cause = "; ".join(re.findall(r"constraint failed: .*", output)) or " ".join(output.split())[:1000]
        return UnsupportedError(f"MAX cannot compile {self.file_name} ({cause}). {fix}")

    @property
    def gpu_api(self) -> str | None:
        return "cuda" if self.target.startswith("sm_") else "hip" if self.target.startswith("gfx") else None

    @property
    def file_name(self) -> str:
        key = storage.digest([self.settings(), storage.code_digest(*self.sources), metadata.version("max")])
        return f"{self.work}-{self.precision}-{self.target if self.gpu_api else 'cpu'}-{key}.mef"


def compiled_file(build: Build, compiled_dir: str | None = None) -> Path:
    return cached_file(build.file_name, compiled_dir, partial(_compile_in_subprocess, build))


def cached_file(name: str, compiled_dir: str | None, compile_to: Callable[[Path], None]) -> Path:
    """Return the path of a compiled file, after compiling it if the folder has no intact copy."""
    folder = Path(compiled_dir).expanduser() if compiled_dir else storage.cache_folder() / "max"
    path = folder / name
    if not _is_intact(path):
        # Each build has its own lock, so that other builds can compile meanwhile.
        with storage.locked(folder / ".locks" / path.stem, busy_fix=None):
            for draft in folder.glob(f".{path.stem}.*"):  # left behind by a process that was killed
                draft.unlink()
            if not _is_intact(path):  # another process may have compiled it while this one waited
                started = time.monotonic()
                with storage.atomic(path) as draft:
                    compile_to(draft)
                notes = {"checksum": storage.checksum(path), "seconds": round(time.monotonic() - started, 1)}
                CacheEntry(path.with_suffix(".json"), "mef").write(notes)
    return path


def build_notes(path: Path) -> dict[str, Any]:
    """Return the checksum and the compile time that were stored beside a compiled file."""
    return CacheEntry(path.with_suffix(".json"), "mef").read() or {}


def _is_intact(path: Path) -> bool:
    """A damaged file would crash the process that loads it, so its checksum is checked first."""
    return path.is_file() and build_notes(path).get("checksum") == storage.checksum(path)


def _compile_in_subprocess(build: Build, path: Path) -> None:
    """The compiler ignores Ctrl-C, never frees its gigabytes of memory, and takes only one target in a process."""
    say(f"Compiling MAX's graphs ({build.work}, {build.precision}). This takes minutes, once for this kind of model.")
    context, started = multiprocessing.get_context("spawn"), time.monotonic()
    receiver, sender = context.Pipe(duplex=False)
    with TemporaryDirectory() as scratch:
        process = context.Process(target=_compile, args=(build, path, Path(scratch), sender))
        process.start()
        try:
            while process.join(_REPORT_SECONDS) or process.is_alive():  # type: ignore[func-returns-value]
                say(f"Still compiling, after {time.monotonic() - started:.0f} s.")
        finally:
            process.kill()
            process.join()
    # The outcome is the message and not the exit code, because MAX's threads sometimes abort as the interpreter exits.
    if not receiver.poll():
        raise UnavailableError(
            f"MAX's compiler ended with code {process.exitcode}. Free some memory, or use backend=eager."
        )
    if error := receiver.recv():
        raise error
    say(f"Compiled in {time.monotonic() - started:.0f} s.")


def _compile(build: Build, path: Path, scratch: Path, outcome: Connection) -> None:
    """Write the build to `path`, and then send None, or else the error to raise."""
    quiet_environment()
    if build.starts_cold:
        os.environ["MODULAR_CACHE_DIR"] = str(scratch)
    from max import driver, engine, graph
    from mojo.paths import MojoCompilationError

    if build.gpu_api:
        driver.set_virtual_cpu_target("x86-64-v3")
        driver.set_virtual_device_api(build.gpu_api)
        driver.set_virtual_device_target_arch(build.target)
        driver.set_virtual_device_count(1)
    device = driver.Accelerator() if build.gpu_api else driver.CPU()
    try:
        module, package = build.graphs(graph.DeviceRef.from_device(device), scratch)
        kernels = [packaged(package)] if package else []
        # MAX does this itself only for a single graph. For a module it would parse every package again, in 20 s.
        graph.KernelLibrary(kernels)._analysis.seed_kernel_decls(module.mlir_module)
        engine.InferenceSession(devices=[device]).compile(module, custom_extensions=kernels).export_mef(path)
    except UserError as error:
        outcome.send(error)
    except (RuntimeError, ValueError, MojoCompilationError) as error:
        outcome.send(build.explain_failure(str(error.__cause__ or error if isinstance(error, RuntimeError) else error)))
    else:
        outcome.send(None)
