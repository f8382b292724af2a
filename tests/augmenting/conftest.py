import io

import pytest
from PIL import Image


@pytest.fixture(scope="session")
def photos(real_data):
    """Real photos as small PNGs, which every decoder reads alike."""
    files = []
    for path in sorted((real_data / "imagenet").glob("*.JPEG"))[::21]:
        image = Image.open(path).convert("RGB")
        image.thumbnail((91, 83))
        image.save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    return files
