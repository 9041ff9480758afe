"""From a row to its prediction.

`predict`, the scores and an exported MLflow model all run this code. An export carries this package
and `ftmagic.messages`, so nothing here may import any other part of ftmagic.
"""
