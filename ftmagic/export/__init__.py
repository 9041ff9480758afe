"""What a run becomes for use elsewhere. Each format is a class, and each export is tried."""

FORMATS = {
    "adapter": "folders:Adapter",
    "merged": "folders:Merged",
    "mlflow": "mlflow_model:MlflowTable",
    "mlflow-chat": "mlflow_model:MlflowChat",
    "gguf": "gguf:Gguf",
    "ollama": "gguf:Ollama",
    "hub": "folders:Hub",
    "script": "script:Script",
}
"""Each format's class. Its module imports torch."""
