# Databricks notebook source
# MAGIC %md
# MAGIC # From a table to a registered model and its predictions
# MAGIC The job installs ftmagic. On other compute, install it first: see `docs/databricks.md`.

# COMMAND ----------

# MAGIC %load_ext ftmagic

# COMMAND ----------

# DBTITLE 1,Job parameters
defaults = {
    "table": "",
    "prompt_column": "text",
    "answer_column": "team",
    "model": "Qwen/Qwen3-1.7B",
    "epochs": "auto",
    "output": "/Volumes/main/default/ftmagic/runs",
    "registered_name": "main.default.ticket_router",
    "predictions": "main.default.ftmagic_predictions",
}
for name, default in defaults.items():
    dbutils.widgets.text(name, default)

prompt_column = dbutils.widgets.get("prompt_column")
answer_column = dbutils.widgets.get("answer_column")
model = dbutils.widgets.get("model")
epochs = dbutils.widgets.get("epochs")
output = dbutils.widgets.get("output")

# COMMAND ----------

# DBTITLE 1,The tables
source, target = dbutils.widgets.get("table"), dbutils.widgets.get("predictions")
if not source or not spark.catalog.tableExists(source):
    raise ValueError(
        f"The parameter `table` is `{source}`, which is no table. Name one that exists."
    )
table = spark.table(source)
if spark.catalog.tableExists(target):
    columns = set(spark.table(target).columns)
    if "prediction" not in columns or not columns > set(table.columns):
        raise ValueError(
            f"`{target}` holds something other than predictions for `{source}`, so it is not "
            "overwritten. Give the parameter `predictions` a new name, or drop that table."
        )

# COMMAND ----------

# DBTITLE 1,The rows
# A run is known by its rows in their order, which a table does not keep. Sorted, a retry resumes.
rows = table.orderBy(*(f"`{name.replace('`', '``')}`" for name in (prompt_column, answer_column)))

# COMMAND ----------

# DBTITLE 1,Check, then train
# MAGIC %%finetune router
# MAGIC model: $model
# MAGIC data: $rows
# MAGIC columns: {prompt: $prompt_column, completion: $answer_column}
# MAGIC epochs: $epochs
# MAGIC output: $output

# COMMAND ----------

# DBTITLE 1,Scores
router.scores

# COMMAND ----------

# DBTITLE 1,Register
# A model that does not answer as it was trained raises here, and is not registered.
registered = router.export("mlflow", name=dbutils.widgets.get("registered_name"))
registered

# COMMAND ----------

# DBTITLE 1,Predict
predictions = router.predict(table)
predictions.write.saveAsTable(target, mode="overwrite")

# COMMAND ----------

dbutils.notebook.exit(registered.uri)
