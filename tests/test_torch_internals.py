"""Each of torch's private names may go away."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fused_gru

PACKAGE = Path(fused_gru.__file__).parent
# Those that only a compiler or TorchScript needs go without a warning.
SILENT = [
    "_C._dynamo.eval_frame._FrameAction",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._get_cudnn_enabled",
    "_C._get_fp32_precision_getter",
    "_jit_internal._overload_method",
]
PROBED = re.findall(r'= _function\(\s*"(.*?)"', (PACKAGE / "_torch_internals.py").read_text())
# Only a call on cuDNN asks this one.
SILENT.append(PROBED.pop(PROBED.index("_C._autograd._get_current_graph_task_keep_graph")))
PROBED.append("autograd.forward_ad._current_level")

# Forks once for each name, so that torch is imported once. Only fused_gru sees the name missing.
SCRIPT = """
import functools, os, sys, warnings
import torch, torch._dynamo, torch.utils.flop_counter

def check(path):
    *owner, name = path.split(".")
    owner = functools.reduce(getattr, owner, torch)
    kept = getattr(owner, name)
    delattr(owner, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import fused_gru
        setattr(owner, name, kept)
        for kind in ("GRU", "GRUCell") * 2:
            ours, theirs = getattr(fused_gru, kind)(3, 5), getattr(torch.nn, kind)(3, 5)
            theirs.load_state_dict(ours.state_dict())
            input = torch.randn(4, 3, requires_grad=True)
            with torch.device("cpu"):
                grads = [torch.autograd.grad(m(input)[0].sum(), input) for m in (ours, theirs)]
            torch.testing.assert_close(*grads)
            found = torch.func.grad(lambda x: ours(x)[0].sum())(input)
            torch.testing.assert_close(found, grads[0][0])
            getattr(fused_gru, kind)(3, 5, norm="batch")(input)[0].sum().backward()
    print(path, sum(path in str(warning.message) for warning in caught), flush=True)

for path in sys.argv[1:]:
    if os.fork() == 0:
        check(path)
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_missing_name_costs_one_warning_and_no_wrong_result():
    command = [sys.executable, "-c", SCRIPT, *SILENT, *PROBED]
    result = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    expected = [f"{path} {int(path in PROBED)}" for path in (*SILENT, *PROBED)]
    assert len(PROBED) > 8 and result.stdout.splitlines() == expected, result.stderr


def test_private_names_of_torch_stand_in_one_file():
    def is_private(dotted):
        parts = dotted.split(".")
        return parts[0] == "torch" and any(re.match("_[^_]", part) for part in parts)

    for file in {*PACKAGE.glob("*.py")} - {PACKAGE / "_torch_internals.py"}:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
            assert not any(map(is_private, names)), (file.name, names)


def test_the_import_is_silent_on_a_cuda_torch_without_triton():
    script = """
import sys, torch
sys.modules["triton"], torch.version.cuda = None, "13.0"
import fused_gru
assert "torch._dynamo" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
