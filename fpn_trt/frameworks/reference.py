"""A PyTorch detector of any framework, called like a `Detector` so that the two can be compared."""

from typing import Any

from torch import Tensor, nn

from fpn_trt.frameworks.registry import get_framework
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import FeatureSpec
from fpn_trt.utils.aliases import Detections, Size


class ReferenceModel(nn.Module):
    """Takes a list of RGB (channels, height, width) images, uint8 or floats in [0, 1]."""

    def __init__(
        self,
        model: Any,
        input_size: Size | None = None,
        *,
        preprocessing: Preprocessing | None = None,
        features: FeatureSpec | None = None,
    ) -> None:
        """`model` is a snapshot, which is modified.

        With `input_size`, images of that (height, width) are not resized, so the model gets the same pixels as a
        standalone file. `preprocessing` has the image sizes for a model that stores none. `features` saves inferring
        the backbone's strides.
        """
        super().__init__()
        self.model, self.framework = model, get_framework(model)
        self._convert_input = self.framework.prepare_reference(model, input_size, preprocessing, features)

    def disable_score_threshold(self) -> None:
        self.framework.disable_score_threshold(self.model)

    def forward(self, images: list[Tensor]) -> list[Detections]:
        outputs = self.framework.run_reference(self.model, [self._convert_input(image) for image in images])
        return [self.framework.convert_output(output) for output in outputs]

    def make_backbone_input(self, image: Tensor) -> Tensor:
        """Return the normalized (1, channels, height, width) batch that the backbone gets for `image`."""
        return self.framework.make_backbone_input(self.model, self._convert_input(image))
