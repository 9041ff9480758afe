"""From a run's weights to answers and exports."""
