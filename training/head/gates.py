"""Gates, which weight a query's descriptors.

A gate takes `similarity` (..., B, m, C), `queries` (..., B, m, d) and `selected_mean` (..., d), and returns weights
that broadcast against `similarity`. The head divides by their sum.
"""

import torch
from torch import Tensor, nn

ABSENT = -1e4  # The similarity of a padding class. It is finite, because TensorRT may turn infinities into NaN.

_INITIAL_LOG_TEMPERATURE = 2.3
_INITIAL_THRESHOLD_BIAS = -1.0  # V starts near a 5-way D, where the gate has a gradient.


class OpenGate(nn.Module):
    """Weights all descriptors equally."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, similarity: Tensor, queries: Tensor, selected_mean: Tensor) -> Tensor:
        return torch.ones_like(similarity[..., :1])


class ThresholdGate(nn.Module):
    """The paper's gate: M(q) = sigmoid(lambda (D(q) - V(q))), where V is a two-layer network."""

    SHARPNESS = 20.0  # The paper's lambda.

    def __init__(self, width: int) -> None:
        super().__init__()
        self.log_temperature = nn.Parameter(torch.tensor(_INITIAL_LOG_TEMPERATURE))  # Of the class softmax in D.
        hidden_width = max(16, width // 8)
        # These are the two halves of one linear layer over [query, support].
        self.from_query = nn.Linear(width, hidden_width)
        self.from_support = nn.Linear(width, hidden_width, bias=False)
        output_layer = nn.Linear(hidden_width, 1)
        nn.init.constant_(output_layer.bias, _INITIAL_THRESHOLD_BIAS)
        self.to_threshold = nn.Sequential(nn.LeakyReLU(0.2), output_layer, nn.Sigmoid())

    def compute_discrimination(self, similarity: Tensor) -> Tensor:
        """Return D (..., B, m, 1), the largest class softmax of `similarity` (..., B, m, C)."""
        return (self.log_temperature.exp() * similarity).softmax(-1).amax(-1, keepdim=True)

    def forward(self, similarity: Tensor, queries: Tensor, selected_mean: Tensor) -> Tensor:
        threshold = self.to_threshold(self.from_query(queries) + self.from_support(selected_mean)[..., None, None, :])
        return torch.sigmoid(self.SHARPNESS * (self.compute_discrimination(similarity) - threshold))
