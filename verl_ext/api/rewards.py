"""A reward that is a Python object, as a file that every worker, and a later evaluation, can load."""

import inspect
import re
import site
import sys
from base64 import b85encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import cache_from_source
from keyword import iskeyword
from pathlib import Path

import cloudpickle

from verl_ext.common.files import replacing
from verl_ext.common.secrets import redact, remember_secrets
from verl_ext.common.user_code import code_digest
from verl_ext.errors import UsageError
from verl_ext.rewards.thinking import WHOLE_RESPONSE
from verl_ext.runs.folder import RunFolder

Function = Callable[..., object]
# As REWARD has it, a function, a list of either, or a dict that gives each its weight.
Rewards = str | Function | Sequence[str | Function] | Mapping[str | Function, float]

_VERLS = ("data_source", "solution_str", "ground_truth", "extra_info")
_ANSWERS = ("answer", "truth", "target", "expected", "reference", "label", "gold")
_FILE = '''"""Written by verl_ext: a reward that was given as a Python function."""
# digest: {digest}

import base64
import pickle
import sys

sys.path += [folder for folder in {folders!r} if folder not in sys.path]
if sys.version_info[:2] != {python!r}:
    raise RuntimeError("another version of Python stored this function. Give it again, as reward=")
_function = pickle.loads(base64.b85decode({pickled!r}))


{kind}def {name}(data_source, solution_str, ground_truth, extra_info=None, **more):
    return {wait}_function({arguments})
'''


@contextmanager
def stored_rewards(rewards: Rewards | None, folder: Path) -> Iterator[dict[str, str]]:
    """Yields the variable that selects them. A refused call leaves the folder's files as they were."""
    if rewards is None or isinstance(rewards, str):
        yield {} if rewards is None else {"REWARD": rewards}
        return
    listed = (
        [(rewards, 1.0)]
        if callable(rewards)
        else rewards.items()
        if isinstance(rewards, Mapping)
        else [(r, 1.0) for r in rewards]
    )
    entries: list[str] = []
    sources: dict[Path, bytes] = {}
    for reward, weight in listed:
        if callable(reward):
            name, source = _as_module(reward, [file.stem for file in sources])
            sources[file := folder / "rewards" / f"{name}.py"] = source.encode()
            reward = f"{file}:{name}"
        entries.append(reward if callable(rewards) else f"{weight}*{reward}")
    if "," in str(folder) and sources and not callable(rewards):
        raise UsageError(f"A list of rewards cannot name a file in {folder}. Take a folder without a comma.")
    before = {file: file.read_bytes() if file.exists() else None for file in sources}
    # A run that is under way loads them again in each new process.
    with RunFolder(folder).lock():
        for file, earlier in before.items() if RunFolder(folder).begun_config() else ():
            if earlier and code_digest(earlier) != code_digest(sources[file]):
                _write({file.with_suffix(f".{code_digest(earlier)}.py"): earlier})
        _write(sources)
    try:
        yield {"REWARD": ", ".join(entries)}
    except UsageError:
        _write(before)
        raise


def _write(contents: Mapping[Path, bytes | None]) -> None:
    for path, content in contents.items():
        # Python trusts compiled code whose source has the same size and second.
        Path(cache_from_source(str(path))).unlink(missing_ok=True)
        if content is None:
            path.unlink(missing_ok=True)
        else:
            with replacing(path) as file:
                file.write(content)


def _as_module(function: Function, taken: Sequence[str]) -> tuple[str, str]:
    """The name of the function in it, and its source."""
    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__), flags=re.ASCII).strip(
        "_"
    )
    name = name if name.isidentifier() and not iskeyword(name) else "function"
    name += f"_{len(taken) + 1}" * (name in taken)
    try:
        pickled = cloudpickle.dumps(function)
    except Exception as error:
        raise UsageError(
            f"The reward {name} cannot be sent to the workers: {error}. "
            "Open files, connections and locks inside the function, not before it."
        ) from error
    remember_secrets({})
    if redact(text := pickled.decode("latin-1")) != text:
        raise UsageError(
            f"The reward {name} holds a secret of the environment, which would be stored in the run folder. "
            "Read os.environ inside the function, not before it."
        )
    digest = code_digest(re.sub(rb"ipykernel_\d+/\d+|<ipython-input-[^>]*>", b"", pickled))
    waits = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    installed = (sys.prefix, sys.base_prefix, site.getuserbase())
    # What the function imports from beside a script or a notebook.
    folders = [
        str(Path(entry).resolve())
        for entry in sys.path
        if not entry.startswith(installed) and Path(entry).is_dir()
    ]
    words = {"kind": "async " * waits, "wait": "await " * waits, "arguments": _arguments(function, name)}
    return name, _FILE.format(
        folders=folders,
        python=sys.version_info[:2],
        pickled=b85encode(pickled).decode(),
        digest=digest,
        name=name,
        **words,
    )


def _arguments(function: Function, name: str) -> str:
    """verl's by their names. Others get in order what is left of the response, the answer and the row."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    left = [key for key in _VERLS[1:] if key not in {p.name for p in plain}]
    given: dict[str, str] = {}
    for parameter in plain:
        # One with a default may be a setting, as in `lambda response, k=k`.
        wanted = parameter.default is parameter.empty or (
            parameter.name in _ANSWERS and "ground_truth" in left[:1]
        )
        if parameter.name in _VERLS:
            given[parameter.name] = parameter.name
        elif parameter.name == WHOLE_RESPONSE:
            given[parameter.name] = f"extra_info.get({WHOLE_RESPONSE!r}, solution_str)"
        elif wanted and left:
            given[parameter.name] = left.pop(0)
        elif wanted:
            given.clear()
            break
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters) and all(
        p.name in _VERLS or p.default is not p.empty for p in plain
    )
    if takes_all and all(own == key for own, key in given.items()):
        return ", ".join([*(f"{key}={key}" for key in _VERLS), "**more"])
    if not given:
        raise UsageError(f"The reward {name} must take (response, answer), or any of {', '.join(_VERLS)}.")
    return ", ".join(
        f"{p.name}=" * (p.kind is not p.POSITIONAL_ONLY) + given[p.name] for p in plain if p.name in given
    )
