import tempfile
from pathlib import Path
from typing import Annotated

import typer

from verl_ext.errors import UsageError


def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[
        Path | None, typer.Option(help="Where to write. The default is RUN/export/step_N.")
    ] = None,
    step: Annotated[int | None, typer.Option(help="Which checkpoint. The default is the last.")] = None,
) -> None:
    """Write a checkpoint as a folder that transformers loads."""
    from verl_ext.launch.display.terminal import captured_chatter
    from verl_ext.runs.folder import RunFolder

    folder = RunFolder.open(run)
    steps = folder.whole_checkpoints()
    if not steps:
        raise UsageError(
            f"{run} has no whole checkpoint. Train on until one is saved: see trainer.save_freq."
        )
    step = steps[-1] if step is None else step
    if step not in steps:
        raise UsageError(
            f"{run} has no checkpoint of step {step}. Choose from: {', '.join(map(str, steps))}."
        )
    target = (out or run / "export" / f"step_{step}").resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} already exists. Remove it, or choose another with --out.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {target.parent}: {error.strerror}. Choose another --out."
        ) from None
    # Beside the target, which so never holds half a model.
    with temporary as scratch, captured_chatter():
        from verl_ext.integration.engine.export import merge_checkpoint

        draft = Path(scratch) / "model"
        merge_checkpoint(folder.checkpoint(step) / "actor", draft, folder.read_config() or {})
        draft.replace(target)
    typer.echo(target)
