"""Two training steps of a small convolutional network."""

import torch
from torch import nn

torch.manual_seed(0)
features = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3)]
model = nn.Sequential(*features, nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 10))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(torch.randn(4, 3, 16, 16)), torch.randint(10, (4,)))
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
