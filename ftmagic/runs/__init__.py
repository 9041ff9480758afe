"""Starting, following and stopping workers."""
