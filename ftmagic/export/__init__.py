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
"""The class of each of a decoder's formats. Its module imports torch."""

CLASSIFIER_FORMATS = {
    "merged": "classifiers:Merged",
    "mlflow": "classifiers:ClassifierMlflow",
    "hub": "classifiers:ClassifierHub",
    "onnx": "classifiers:Onnx",
}
ALL_FORMATS = [*FORMATS | CLASSIFIER_FORMATS]
