"""Run the code path of Ampere and Ada on Hopper."""

from fpn_trt.kernels.launch.device_info import DeviceInfo

MMA_SYNC_ENVIRONMENT = {"DISABLE_MMA_V3": "1"}  # Triton then uses `mma.sync` instead of `wgmma`.


class HopperAsAda(DeviceInfo):
    """Selects Ada's kernels and configs. It keeps its compute capability, which is what they are compiled for."""

    is_hopper = supports_pdl = False
