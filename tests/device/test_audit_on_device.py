"""`audit` on the pretend devices."""

import shlex
import sys

from commands import with_json

SCRIPT = """
import sys, torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

class Net(nn.Conv1d):
    def forward(self, x):
        h = super().forward(x)[:, None]
        return scaled_dot_product_attention(h, h, h, dropout_p=0.5)

torch.manual_seed(0)
model = Net(4, 4, 1).cuda()
# As Trainer does, it takes a batch for each GPU that it sees.
rows = 4 * (torch.cuda.device_count() if "alone" in sys.argv else 1)
model.weight.register_hook(lambda gradient: gradient * (1 if "alone" in sys.argv else 1.002))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    x = torch.randn(rows, 4, 8).cuda()
    if step == 1:
        torch.cuda.is_current_stream_capturing = lambda: True
        model(x)
        torch.cuda.is_current_stream_capturing = lambda: False
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_small_fault_shows_beside_a_convolution_attention_dropout_and_several_gpus(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    script = [sys.executable, "train.py"]
    done, verdict = with_json(
        tmp_path, "audit", "--against", shlex.join([*script, "alone"]), "--", *script, cwd=tmp_path
    )
    assert [(finding["name"], finding["reason"]) for finding in verdict["findings"]] == [("weight", "scaled")], (
        done.stdout
    )
    assert any("TF32 was switched off" in note for note in verdict["notes"])
