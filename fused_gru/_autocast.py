"""A call under torch.autocast."""

import torch
from torch import Tensor

from ._call import Call
from ._torch_internals import constant_in_graphs

NARROW = (torch.float32, torch.bfloat16, torch.float16)
# Before this version nn.GRU hands cuDNN float16, whatever the autocast dtype is.
CUDNN_TAKES_AUTOCAST_DTYPE = torch.__version__ >= "2.16.0.dev"


def prepared(call: Call) -> Call:
    """The call with the dtypes that give the results of torch's own layer theirs.

    Results have the dtype of hx, or else of the input. The kernels convert the weights themselves.
    """
    input, hx = call.input, call.hx
    if not (isinstance(input, Tensor) and input.dtype in NARROW and not input.is_meta):
        return call
    device = input.device.type
    if not torch.is_autocast_enabled(device):
        return call
    dtype = torch.get_autocast_dtype(device)
    castable = isinstance(hx, Tensor) and hx.dtype in NARROW
    if device == "cuda":
        dtype = dtype if call.cell or CUDNN_TAKES_AUTOCAST_DTYPE else torch.float16
        hx = hx.to(dtype) if hx is not None and castable else hx
        return call._replace(input=input.to(dtype), hx=hx, mixed_dtypes=True)
    # On the CPU only the products are cast. Mixed with a state of the other 16-bit dtype, they
    # promote to float32.
    if hx is None and input.dtype not in (torch.float32, dtype):
        input = input.float()
    elif hx is not None and castable and hx.dtype not in (torch.float32, dtype):
        hx = hx.float()
    # An exported program may go on to run outside autocast.
    rounds = device == "cpu" and dtype == torch.bfloat16 and not _is_exporting()
    return call._replace(input=input, hx=hx, mixed_dtypes=True, bfloat16_autocast=rounds)


@constant_in_graphs
def _is_exporting() -> bool:
    """Traced as it is, this would be true in every graph of torch 2.11."""
    return torch.compiler.is_exporting()
