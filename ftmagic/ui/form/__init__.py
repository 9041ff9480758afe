"""The form: widgets that write a `%%finetune` cell, and run it."""
