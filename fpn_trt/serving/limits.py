"""The server's limits. The command line imports this at its start, so it imports neither torch nor aiohttp."""

from dataclasses import dataclass

from fpn_trt.utils.cpu_count import count_usable_cores


@dataclass(frozen=True)
class Limits:
    max_requests: int = 64  # Accepted and not yet answered. This bounds memory and latency.
    max_body_bytes: int = 20 << 20
    max_pixels: int = 16_000_000  # A small file can decode to a very large image.
    upload_timeout: float = 30.0  # In seconds.
    shutdown_timeout: float = 20.0  # In seconds. The process then exits within Kubernetes' default grace period.
    decode_processes: int = min(6, count_usable_cores())  # Six decode photographs faster than a GPU runs them.
