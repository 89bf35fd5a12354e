"""`python -m rollcall_runner.prefetch SPEC` downloads a job's model and data, exactly as the job would."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from rollcall.fit.data_files import names_a_file
from rollcall.spec import JobSpec, UserError
from rollcall_runner.models.files import fetch_draft_model, fetch_model
from rollcall_runner.models.teacher import fetch_teacher
from rollcall_runner.runtime.installing import install_command
from rollcall_runner.tasks.data.dataset import hub_table
from rollcall_runner.tasks.data.sources import data_sources, local_files


def main() -> None:
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE") if "--online" in sys.argv else ():
        os.environ.pop(name, None)  # they are meant for the nodes; no library has read them yet
    try:
        spec = JobSpec.read(Path(sys.argv[1]))
        model = fetch_model(spec)
        if spec.setting("teacher"):
            fetch_teacher(spec, model)
        fetch_draft_model(spec)
        for source in data_sources(spec.settings):
            if not names_a_file(source.path) and not local_files(source, Path(spec.project_dir)):
                hub_table(source)
    except UserError as error:
        sys.exit(str(error))
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. With `launcher: none`, install Rollcall's `train` extra: {install_command('train')}")


if __name__ == "__main__":
    main()
