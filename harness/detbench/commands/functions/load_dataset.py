"""`detbench.load_dataset`: read a dataset's labels in any known format."""

from detbench.commands.arguments import ClassRules, PathLike, Texts, class_groups, paths, texts
from detbench.core.dataset import Dataset
from detbench.data.labels import LabelFormat
from detbench.data.loading import Source


def load_dataset(
    source: PathLike,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    limit: int | None = None,
    classes: Texts = None,
    class_map: ClassRules = None,
    photos: bool = True,
    plugins: Texts = None,
) -> Dataset:
    """Read labels in any known format. The result's `format` and `notes` say what was read.

    Args:
        source: A file of labels, a folder that holds them, `coco-val2017` or `sample`.
        split: Default: `val`, else `test`, else the only one.
        images: The folder of images, if it is not found.
        limit: Keep a seeded sample of this many images.
        classes: Score only these classes.
        class_map: Lets one class stand for several. It applies before `classes`.
        photos: Whether to download a built-in set's images.
        plugins: `.py` files that bring formats.

    Example:
        >>> dataset = detbench.load_dataset("data.yaml", split="val")
        >>> len(dataset), dataset.class_names, dataset.objects.xywh
    """
    return dataset_source(source, plugins).load(
        split=split,
        images=images,
        limit=limit,
        classes=texts(classes),
        class_map=class_groups(class_map),
        download=photos,
    )


def dataset_source(path_or_name: PathLike, plugins: Texts) -> Source:
    """Return a dataset's `Source`, which loads the plugins only if it needs their label formats."""

    def plugin_formats() -> list[LabelFormat]:
        from detbench.models.registry import Registry

        return Registry(paths(plugins)).label_formats()

    return Source(path_or_name, plugin_formats)
