"""Other tools' configs and scripts as recipes, with every key accounted for."""
