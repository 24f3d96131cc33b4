"""What is timed: rows, and the contenders on each."""

import random
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Row:
    name: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    training: bool = False
    way: str = "plain"  # how the layer is called: one of WAYS, NARROW or VARIANTS
    density: float = 1  # of the weights' blocks of 8 rows by 4 columns
    contenders: tuple[str, ...] = field(default=(), compare=False)

    @property
    def flops(self) -> int:
        count = 2 if self.bidirectional else 1
        inputs = self.inputs + (self.layers - 1) * count * self.hidden
        depth = inputs + self.layers * self.hidden
        return (
            6 * self.steps * self.batch * self.hidden * depth * count * (3 if self.training else 1)
        )

    @property
    def shape(self) -> str:
        layers = f" x{self.layers}" if self.layers > 1 else ""
        sizes = f"{self.steps}, {self.batch}, {self.inputs}, {self.hidden}"
        sparse = f", {self.density:.0%} dense" if self.density < 1 else ""
        return sizes + layers + (" bi" if self.bidirectional else "") + sparse


_FORECAST = Row("forecast", 96, 32, 8, 64, 2)
_SINGLE = Row("single", 200, 1, 64, 256)
_RL = Row("rl", 128, 16, 128, 128)
_SOUND_EVENTS = Row("sound-events", 156, 24, 128, 128, 2, True)
_MEDIUM = Row("medium", 100, 32, 256, 256)
_WIDE = Row("wide", 32, 64, 512, 1024)
_TINY = Row("tiny", 15, 8, 10, 32, 2)
_STREAMS = [Row("stream-16", 1, 1, 16, 16), Row("stream-256", 1, 1, 256, 256, 2)]
_ACTORS = Row("actors", 1, 64, 128, 128)

_TRAINING = [
    _TINY,
    _FORECAST,
    Row("long-audio", 2048, 8, 1, 32),
    _SINGLE,
    _RL,
    Row("language", 35, 20, 200, 200, 2),
    _SOUND_EVENTS,
    _MEDIUM,
    _WIDE,
]
_INFERENCE = [
    *_STREAMS,
    _ACTORS,
    Row("bands", 33, 611, 8, 4, 1, True),
    Row("long-audio", 2048, 1, 1, 32),
    _SINGLE,
    Row("pitch", 500, 1, 384, 256, 1, True),
    _FORECAST,
    _SOUND_EVENTS,
    _MEDIUM,
    _WIDE,
]

# Other ways to call what nn.GRU also has.
WAYS = (
    "batch_first",
    "permuted",
    "packed",
    "dropout",
    "float64",
    "compiled",
)

# Ways with 16 bits, which are also timed against float32.
NARROW = ("bfloat16", "autocast", "float16")

# Constructor options. Those without any are arguments of the call: a scale has one value for all
# units, or one for each.
VARIANTS: dict[str, dict[str, Any]] = {
    "resets": {},
    "lengths": {},
    "recurrent_dropout": {"recurrent_dropout": 0.25},
    "residual": {"residual": True},
    "coupled_gates": {"coupled_gates": True},
    "reset_before": {"reset_after": False},
    "layer_norm": {"norm": "layer"},
    "batch_norm": {"norm": "batch"},
    "zoneout": {"zoneout": 0.15},
    "relu": {"nonlinearity": "relu"},
    "update_scale_1": {},
    "update_scale_H": {},
    "state_scale_1": {},
    "state_scale_H": {},
    "states_only": {},  # no option: what the planner saves where memory is short
}


FLOAT_PEERS = ("onnxruntime", "openvino", "onednn")
NARROW_PEERS = ("openvino-bfloat16", "torch-int8")
_FROZEN = ("frozen-float32", "frozen-float16", "frozen-int8", "torch", *FLOAT_PEERS, *NARROW_PEERS)
_DENOISER = Row("denoiser", 1, 1, 384, 384, 3)  # RNNoise's


def _frozen(rows: list[Row]) -> list[Row]:
    return [replace(row, training=False, way="frozen", contenders=_FROZEN) for row in rows]


def _from_c() -> list[Row]:
    rows = [Row("amplifier", steps, 1, 1, hidden) for hidden in (32, 64) for steps in (16, 64, 512)]
    rows += [*_STREAMS, _ACTORS, _SINGLE, _MEDIUM, _DENOISER, replace(_DENOISER, density=1 / 3)]
    contenders = "c-float32", "c-float16", "c-int8", "onednn"
    return [replace(row, way="c", contenders=contenders) for row in rows]


def against_peers(row: Row, training: bool) -> Row:
    runtimes = ("onednn",) if training else FLOAT_PEERS
    return replace(row, training=training, contenders=("fused", "torch", *runtimes))


def _ways() -> list[Row]:
    calls = [(row, way) for row in (_FORECAST, _MEDIUM) for way in WAYS]
    calls = [(row, way) for row, way in calls if way != "dropout" or row.layers > 1]
    calls += [(row, "cell") for row in (_STREAMS[0], replace(_STREAMS[1], layers=1), _ACTORS)]
    calls += [(_STREAMS[0], way) for way in ("unbatched", "functional")]
    calls += [(row, "per_sample") for row in (_TINY, _FORECAST, _MEDIUM)]
    return [
        replace(row, way=way, training=training, contenders=("fused", "torch"))
        for training in (True, False)
        for row, way in calls
        if training or way != "per_sample"
    ]


def _enabled() -> list[Row]:
    """torch's classes under `enable`. Small rows show what the way in costs."""
    calls = [(row, "module") for row in (*_STREAMS, _ACTORS, _TINY, _FORECAST, _MEDIUM)]
    calls += [(_TINY, "packed"), (_STREAMS[0], "cell"), (_ACTORS, "cell")]
    calls += [(Row("one-unit", 1, 1, 1, 1), "cell")]
    return [
        replace(row, way=way, training=training, contenders=("fused", "enabled", "torch"))
        for training in (True, False)
        for row, way in calls
    ]


def _narrow() -> list[Row]:
    return [
        replace(row, way=way, training=training, contenders=("fused", "fused-plain", "torch"))
        for training in (True, False)
        for way in NARROW
        for row in (*_STREAMS, _ACTORS, _FORECAST, _MEDIUM, _WIDE)
        if row is not _WIDE or way == "bfloat16"  # nn.GRU may take 20 s a call
    ]


def _variants() -> list[Row]:
    return [
        # A residual link needs two layers.
        replace(
            row,
            layers=2 if way == "residual" else row.layers,
            way=way,
            training=training,
            contenders=("fused", "fused-plain", "loop"),
        )
        for training in (True, False)
        for way in VARIANTS
        for row in (_FORECAST, _RL, _MEDIUM, *(_STREAMS if way == "coupled_gates" else ()))
        if training or way != "states_only"
    ]


def _sweep(count: int, seed: int) -> list[Row]:
    """Shapes with sizes drawn evenly on a log scale, and at most 3 GFLOP each."""
    generator = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(low * (high / low) ** generator.random())

    rows: list[Row] = []
    while len(rows) < count:
        sizes = size(1, 1000), size(1, 2000), size(1, 512), size(4, 512)
        layers, bidirectional = generator.choice((1, 1, 2, 3)), generator.random() < 0.25
        row = Row(f"random-{len(rows)}", *sizes, layers, bidirectional)
        row = against_peers(row, training=generator.random() < 0.5)
        if row.flops <= 3e9 and row.steps * row.batch <= 50_000:
            rows.append(row)
    return rows


def rows_of(suite: str, count: int, seed: int) -> list[Row]:
    if suite in ("training", "inference"):
        training = suite == "training"
        return [against_peers(row, training) for row in (_TRAINING if training else _INFERENCE)]
    if suite == "sweep":
        return _sweep(count, seed)
    if suite == "frozen":
        return _frozen([*_INFERENCE[:3], _DENOISER, *_INFERENCE[3:]])
    if suite == "frozen-sweep":
        return _frozen(_sweep(count, seed))
    return {
        "c": _from_c,
        "ways": _ways,
        "enabled": _enabled,
        "narrow": _narrow,
        "variants": _variants,
    }[suite]()
