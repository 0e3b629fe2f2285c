"""The check of a single attention layer.

The layer is compared with one device, and with the outputs that we ship.
"""

import torch

from mindspeed_mm.testing.golden.recording import Recording

from .attention_cases import GOLDEN_FOLDER, Case
from .check import Findings
from .job import Job


def attention(case: Case, job: Job, dtype: torch.dtype) -> Findings:
    output, parity = case.parity(dtype).run(job.context())
    recording = Recording.load(GOLDEN_FOLDER / f"{case.name}.safetensors")
    return {"parity": parity, "golden": recording.differences({"output": output})}
