import pytest


@pytest.fixture
def small_torchvision(monkeypatch):
    """Shallow ResNets and fewer regions, for the vendor and for us alike. Workers lack this."""
    from torchvision import models

    resnet, get_model = models.resnet._resnet, models.get_model

    def shallow(block, layers, *rest, **settings):
        return resnet(block, [1] * len(layers), *rest, **settings)

    def with_fewer_regions(name, **settings):
        few = {"rpn_post_nms_top_n_test": 150, "box_detections_per_img": 40}
        return get_model(name, **settings | (few if "rcnn_resnet" in name else {}))

    monkeypatch.setattr(models.resnet, "_resnet", shallow)
    monkeypatch.setattr(models, "get_model", with_fewer_regions)
