"""The server behind `fpn-trt serve`. One process's GIL cannot feed a GPU, so the work is divided:

- The command's own process runs the detector (`server`, `backend`, `worker`).
- The frontend process handles HTTP, admission control, metrics and JSON (`frontend`, `service`, `pipeline`).
- The frontend's `process_pool` decodes images, into shared memory (`slots`), and encodes masks.

`worker`, `decoding` and their imports need no `serve` extra, since recipes/triton uses them.
"""
