"""Every figure that the estimate of time assumes. A pair holds the quick end of the range, then the slow end."""

from dataclasses import dataclass

Pair = tuple[float, float]

SHORT_REPLY = 0.25  # of the limit. At the slow end every reply reaches the limit.
LONGEST_REPLY = 2  # times the mean, in a batch
FEW_TURNS = 0.5  # of env.max_turns
OBSERVATION_TOKENS = 32  # between two turns
CPU_BYTES_A_SECOND = 50e9  # from a machine's memory
LOADED_BYTES_A_SECOND: Pair = (2e9, 0.3e9)  # of weights, at the start


@dataclass(frozen=True)
class Efficiency:
    products: Pair  # share of the device's FLOP/s
    memory: Pair  # share of its bytes a second
    decoded_layer: Pair  # seconds beside those, for a layer in a decoding step
    passed_layer: Pair  # and in any other pass, forward or backward
    start: Pair  # seconds before any weights load


EFFICIENCY = {
    "cpu": Efficiency((0.7, 0.45), (1.0, 0.7), (150e-6, 250e-6), (0.5e-3, 1e-3), (8, 16)),
    "cuda": Efficiency((0.5, 0.3), (0.8, 0.5), (50e-6, 120e-6), (0.5e-3, 1.5e-3), (60, 180)),
}

# As their makers publish them: dense TFLOP/s in 16 bits and in float32, and GB/s. Of several variants, the quickest.
GPUS = {
    "h200": (989, 67, 4800),
    "h100": (989, 67, 3350),
    "a100": (312, 19.5, 2039),
    "v100": (125, 15.7, 900),
    "l40s": (362, 91.6, 864),
    "a40": (150, 37.4, 696),
    "a6000": (155, 38.7, 768),
    "a10": (125, 31.2, 600),
    "l4": (121, 30.3, 300),
    "t4": (65, 8.1, 320),
    "rtx4090": (165, 82.6, 1008),
    "rtx3090": (71, 35.6, 936),
}
