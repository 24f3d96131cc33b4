"""The contenders outside torch. Each function prepares a row and returns what runs it n times."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from . import native
from .suites import Row

Run = Callable[[int], None]


def repeating(call: Callable[..., object], *arguments: object) -> Run:
    def run(calls: int) -> None:
        for _ in range(calls):
            call(*arguments)

    return run


def _onnx_model(row: Row) -> tuple[bytes, dict[str, Any]]:
    """A stack of GRU nodes that takes and returns each layer's state; and inputs for it."""
    import numpy as np  # not at the top: it would load an older C++ runtime than oneDNN needs
    from onnx import TensorProto, helper, numpy_helper

    generator = np.random.default_rng(0)
    count, hidden = 1 + row.bidirectional, row.hidden

    def random(*shape: int) -> np.ndarray:
        return (generator.uniform(-1, 1, shape) / hidden**0.5).astype(np.float32)

    def declared(name: str, shape: tuple[int, ...]) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    feeds = {"x0": generator.standard_normal((row.steps, row.batch, row.inputs), np.float32)}
    constants = {"shape": np.array([row.steps, row.batch, count * hidden])}
    results = [declared(f"x{row.layers}", (row.steps, row.batch, count * hidden))]
    nodes = []
    for i in range(row.layers):
        constants[f"w{i}"] = random(count, 3 * hidden, count * hidden if i else row.inputs)
        constants[f"r{i}"] = random(count, 3 * hidden, hidden)
        constants[f"b{i}"] = random(count, 6 * hidden)
        feeds[f"h{i}"] = random(count, row.batch, hidden)
        results.append(declared(f"final{i}", feeds[f"h{i}"].shape))
        nodes.append(
            helper.make_node(
                "GRU",
                [f"x{i}", f"w{i}", f"r{i}", f"b{i}", "", f"h{i}"],
                [f"y{i}", f"final{i}"],
                hidden_size=hidden,
                linear_before_reset=1,
                direction="bidirectional" if row.bidirectional else "forward",
            )
        )
        if row.bidirectional:
            nodes.append(helper.make_node("Transpose", [f"y{i}"], [f"t{i}"], perm=[0, 2, 1, 3]))
        nodes.append(helper.make_node("Reshape", [nodes[-1].output[0], "shape"], [f"x{i + 1}"]))
    graph = helper.make_graph(
        nodes,
        "gru",
        [declared(name, value.shape) for name, value in feeds.items()],
        results,
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString(), feeds


def onnxruntime(row: Row, threads: int) -> Run:
    import onnxruntime as ort  # type: ignore[import-untyped]

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    model, feeds = _onnx_model(row)
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return repeating(session.run, None, feeds)


def openvino(row: Row, threads: int, dtype: str = "float32") -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # no usage reports
    import openvino as ov  # type: ignore[import-untyped]

    model, feeds = _onnx_model(row)
    core = ov.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == "bfloat16" else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return repeating(functools.partial(request.infer, share_inputs=True, share_outputs=True), feeds)


@functools.cache
def _onednn_library() -> ctypes.CDLL:
    prefix = Path(os.environ.get("ONEDNN_PREFIX", sys.prefix))
    if not (prefix / "include/oneapi/dnnl/dnnl.hpp").exists():
        raise ImportError(f"no oneDNN in {prefix}; set ONEDNN_PREFIX")
    paths = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"
    return native.load(native.HERE / "onednn_gru.cpp", *paths, "-ldnnl")


def onednn(row: Row, threads: int) -> Run:
    """Takes its thread count from OMP_NUM_THREADS."""
    library = _onednn_library()
    library.prepare(*_sizes(row), row.training)
    return library.run


def _sizes(row: Row) -> tuple[int, ...]:
    return row.steps, row.batch, row.inputs, row.hidden, row.layers, 1 + row.bidirectional


@functools.cache
def _c_library() -> ctypes.CDLL:
    # Found without importing the package, which would bring torch's threads into this process.
    prefix = Path(find_spec("fused_gru").origin).with_name("c")  # type: ignore[arg-type, union-attr]
    paths = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"
    return native.load(native.HERE / "c_library.cpp", *paths, "-lfused_gru")


def c(row: Row, threads: int, dtype: str) -> Run:
    """Our C library, which runs on one thread."""
    library, constant = _c_library(), ("float32", "float16", "bfloat16", "int8").index(dtype)
    if status := library.prepare(*_sizes(row), constant, ctypes.c_double(row.density)):
        raise RuntimeError(f"the C library returned status {status}")
    return library.run


def external(row: Row, path: str) -> Run | None:
    """A library with the functions of c_library.cpp. Its `prepare` may decline a row."""
    library = ctypes.CDLL(path)
    return None if library.prepare(*_sizes(row), 0, ctypes.c_double(row.density)) else library.run
