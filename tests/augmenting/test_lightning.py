"""A detector's augmentation under Lightning, interrupted and resumed with other workers."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchvision.transforms import v2

import shards

pytestmark = pytest.mark.filterwarnings("ignore")


class Detector(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        for key, image, own in zip(batch["__key__"], batch["image"], batch["json"], strict=True):
            rows, columns = (image[0] > 0.5).nonzero().T.tolist()
            x, y, width, height = own["annotations"][0]["bbox"]
            white = min(columns), min(rows), max(columns) + 1, max(rows) + 1
            assert (x, y, x + width, y + height) == pytest.approx(white, abs=1)
            self.seen.append((key, x, y, width, height))
        return self.weight * batch["image"].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_boxes_stay_on_their_pixels_and_a_resumed_run_sees_the_same(tmp_path):
    picture = torch.zeros(40, 60, dtype=torch.uint8)
    picture[10:30, 15:35] = 255
    objects = {"annotations": [{"iscrowd": 0, "bbox": [15, 10, 20, 20]}]}
    with shards.Writer(tmp_path / "data") as writer:
        for number in range(12):
            writer.write({"__key__": str(number), "png": picture.numpy(), "json": objects})
    steps = [v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), v2.Resize((32, 32))]
    steps += [v2.SanitizeBoundingBoxes(), v2.ToDtype(torch.float32, scale=True)]

    def fit(workers, checkpoint=None):
        stream = shards.Stream(
            tmp_path / "data", batch_size=4, shuffle=True, fields=("image", "json")
        )
        loader = shards.Loader(stream.decode(shards.Transform(v2.Compose(steps))), workers)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=saver, **quiet)
        trainer.fit(model := Detector(), loader, ckpt_path=checkpoint)
        return model.seen

    whole = fit(0)
    assert len({key for key, *_ in whole[:12]}) == 12 and len(set(whole)) > 18
    assert fit(1, tmp_path / "step=2.ckpt") == whole[8:]
