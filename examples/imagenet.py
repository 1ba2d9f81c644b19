"""Train on a folder of images: `python examples/imagenet.py ROOT`, with ROOT/train and ROOT/val.

The recipe is a bicubic random crop, a flip, RandAugment, mixup, label smoothing and a cosine
schedule. RandAugment is torchvision's; --magnitude=0 does without it. Batches travel as uint8, a
quarter of float32's bytes, and are mixed and normalised on the device. The small network stands in
for yours.
"""

from pathlib import Path

import click
import torch
from torch import nn

import dataloader as dl
from dataloader import transforms

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalize(nn.Module):
    """NHWC from 0 to 255, to NCHW. The permutation is a view, in torch's channels-last layout."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(MEAN))
        self.register_buffer("std", 255 * torch.tensor(STD))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return ((images.float() - self.mean) / self.std).permute(0, 3, 1, 2)


def network(classes: int) -> nn.Module:
    layers: list[nn.Module] = [Normalize()]
    for before, after in ((3, 32), (32, 64), (64, 128), (128, 256)):
        layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, classes))


def for_training(
    images: dl.RandomDataset, size: int, magnitude: int, cache: str | None
) -> dl.RandomDataset:
    if cache:
        images = images.map(transforms.DecodeImage()).cache(cache)
    images = images.map(transforms.RandomResizedCrop(size, interpolation="bicubic"))
    images = images.map(transforms.RandomHorizontalFlip())
    if magnitude:
        from torchvision.transforms import InterpolationMode, v2

        augment = v2.RandAugment(magnitude=magnitude, interpolation=InterpolationMode.BICUBIC)
        images = images.map(transforms.Apply(augment))
    return images.skip_errors()


def for_validation(images: dl.RandomDataset, size: int) -> dl.RandomDataset:
    images = images.map(transforms.Resize(size * 8 // 7, interpolation="bicubic"))
    return images.map(transforms.CenterCrop(size))


def mixup_loss(model: nn.Module, batch: dl.Batch, alpha: float) -> torch.Tensor:
    """Each image is blended with its neighbour in the batch, and so is its loss."""
    share = torch.distributions.Beta(alpha, alpha).sample().item() if alpha else 1.0
    images, labels = batch["data"].float(), batch["label"]
    scores = model(images.roll(1, 0).lerp(images, share))
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    return share * loss(scores, labels) + (1 - share) * loss(scores, labels.roll(1))


@click.command(context_settings={"show_default": True})
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--epochs", default=10)
@click.option("--batch-size", default=128)
@click.option("--size", default=224, help="The side of a crop.")
@click.option("--cache", metavar="LIMIT", help="Keep decoded training images, up to such as 8GB.")
@click.option("--magnitude", default=9, help="Of RandAugment, up to 30.")
@click.option("--mixup", default=0.2, help="Its alpha; 0 for none.")
def main(
    root: Path,
    epochs: int,
    batch_size: int,
    size: int,
    cache: str | None,
    magnitude: int,
    mixup: float,
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    folder, held_out = (
        dl.datasets.ImageFolder(root / "train"),
        dl.datasets.ImageFolder(root / "val"),
    )
    if folder.classes != held_out.classes:
        raise click.UsageError("train and val need the same class folders")
    train, val = for_training(folder, size, magnitude, cache), for_validation(held_out, size)

    torch.manual_seed(0)
    model = network(len(folder.classes)).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    with (
        dl.Loader(train, batch_size, shuffle=True, device=device) as training,
        dl.Loader(val, batch_size, device=device) as validation,
    ):
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(training))
        for epoch in range(epochs):
            model.train()
            for batch in training:
                with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                    loss = mixup_loss(model, batch, mixup)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
            model.eval()
            with torch.no_grad():
                right = sum((model(b["data"]).argmax(1) == b["label"]).sum() for b in validation)
            print(f"epoch {epoch}: loss {loss.item():.3f}, accuracy {right / held_out.size():.3f}")


if __name__ == "__main__":
    main()
