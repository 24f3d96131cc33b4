"""A call under torch.autocast."""

import torch
from torch import Tensor

from ._call import Call, with_mixed_dtypes
from ._torch_internals import is_exporting

NARROW = (torch.float32, torch.bfloat16, torch.float16)
# Before this version nn.GRU hands cuDNN float16, whatever the autocast dtype is.
CUDNN_TAKES_AUTOCAST_DTYPE = torch.__version__ >= "2.16.0.dev"


def prepared(call: Call) -> Call:
    """The call with the dtypes that give the results of torch's own layer theirs.

    Results have the dtype of hx, or else of the input. The kernels convert the weights themselves.
    """
    input, hx = call.input, call.hx
    if not (isinstance(input, Tensor) and input.dtype in NARROW):
        return call
    device = "cpu" if input.is_cpu else input.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return call
    dtype = torch.get_autocast_dtype(device)
    if device == "cuda":
        dtype = dtype if call.cell or CUDNN_TAKES_AUTOCAST_DTYPE else torch.float16
        hx = hx.to(dtype) if isinstance(hx, Tensor) and hx.dtype in NARROW else hx
        return with_mixed_dtypes(call, input.to(dtype), hx, False)
    # On the CPU only the products are cast. Mixed with a state of the other 16-bit dtype, they
    # promote to float32.
    other = torch.float16 if dtype == torch.bfloat16 else torch.bfloat16
    if hx is None and input.dtype == other:
        input = input.float()
    elif isinstance(hx, Tensor) and hx.dtype == other:
        hx = hx.float()
    # An exported program may go on to run outside autocast.
    rounds = device == "cpu" and dtype == torch.bfloat16 and not is_exporting()
    return with_mixed_dtypes(call, input, hx, rounds)
