"""The built-in plugins. They use only detbench's public names, as a third party would."""
