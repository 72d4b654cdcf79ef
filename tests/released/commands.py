"""What both the release and today's code are asked to do with the stored files, from inside their folder."""

import shlex

from typer.testing import CliRunner

from mmvto_fast.cli import app

_SAMPLE = "sample --checkpoint run --precision fp32 --steps 4"
_TRY_ON = "--person procedural:3 --upper procedural:7"
SAMPLE = {
    "ancestral": f"{_SAMPLE} {_TRY_ON} --lower procedural:8 --layout 'rolled sleeves, tucked in' --count 2 --seed 5",
    "ddim": f"{_SAMPLE} --person procedural:4 --full procedural:9 --sampler ddim --guidance 1 --backend reference",
    "person-file": f"{_SAMPLE} {_TRY_ON} --person-features person.safetensors --sampler dpm++",
    "manifest": f"{_SAMPLE} --data photos/labelled.jsonl --split test",
}
SAMPLE_LIST = f"{_SAMPLE} --data procedural --split test_paired --count 3 --sampler dpm++"
RESUME = "train --out run --resume"
EVALUATE = "evaluate results --metrics ssim"
LABEL = "label write --model labeller --data photos/unlabelled.jsonl --precision fp32"


def run(command):
    """Returns what `mmvto-fast COMMAND` prints."""
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
