"""Read each built-in label format. A format's module exposes a `LabelFormat` named `FORMAT`."""
