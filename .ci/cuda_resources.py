"""Checks the persistent kernels in a build log made with nvcc's --resource-usage."""

import re
import sys
from pathlib import Path

ENTRY = re.compile(
    r"entry function '(\w*?(?:block|tile)_(?:for|back)ward\w*)' for '(\w+)'"
    r".*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)

entries = ENTRY.findall(Path(sys.argv[1]).read_text())
# Three widths by three dtypes, and ten shapes by four precisions. Both passes, two architectures.
problems = [] if len(entries) == (9 + 40) * 4 else [f"found {len(entries)} kernels"]
for kernel, architecture, stack, spilled, registers in entries:
    name = f"{architecture} {kernel}"
    if int(stack) or int(spilled):
        problems.append(f"{name} has {stack} bytes of stack and spills {spilled}")
    # Each of a unit's two threads holds half of its three rows of weights.
    width = re.search(r"block_\w+?wardILi(\d+)", kernel)
    if width and int(registers) < 3 * int(width[1]) // 2:
        problems.append(f"{name} has too few registers to hold its weights")
print(f"{len(entries)} persistent kernels")
sys.exit("\n".join(problems) or None)
