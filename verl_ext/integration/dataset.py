"""verl's data set, which also takes `task:NAME/SPLIT` where it takes a file."""

import hashlib
import json
import os
from pathlib import Path

from verl.utils.dataset.rl_dataset import RLHFDataset

from verl_ext.data.tasks import TASK_PREFIX, task_rows


class TaskDataset(RLHFDataset):
    def _download(self, use_origin_parquet: bool = False) -> None:
        self.data_files: list[str] = [
            self._write_task(name) if name.startswith(TASK_PREFIX) else name
            for name in self.original_data_files
        ]
        super()._download()

    def _write_task(self, name: str) -> str:
        rows = task_rows(name, **self.config.get("task_options", {}))
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path = Path(self.cache_dir) / f"task-{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Another run may be writing the same file.
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(content)
            draft.replace(path)
        return str(path)
