# Databricks notebook source
# MAGIC %md
# MAGIC # From a table to a proven champion and its predictions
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
    "accuracy": "0.95",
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
accuracy = dbutils.widgets.get("accuracy")
accuracy = None if accuracy == "none" else float(accuracy)
registered_name = dbutils.widgets.get("registered_name")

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
from pyspark.sql import functions

prompt, answer = (
    functions.col(f"`{name.replace('`', '``')}`") for name in (prompt_column, answer_column)
)
# A fifth of the prompts are set aside by their hash, so no run of this job ever trains on them.
key = functions.xxhash64(functions.regexp_replace(functions.lower(prompt), r"\s", ""))
is_set_aside = functions.pmod(key, 5) == 0
unseen = table.where(is_set_aside).orderBy(key).select(prompt, answer).limit(10_000).toPandas()
# A run is known by its rows in their order, which a table does not keep. Sorted, a retry resumes.
rows = table.where(~is_set_aside).orderBy(prompt, answer)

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

# DBTITLE 1,Compare with the champion
import mlflow
from IPython import display as ipython  # the notebook's own `display` is for tables

if registered_name.count(".") == 2 and mlflow.get_registry_uri() == "databricks":
    mlflow.set_registry_uri("databricks-uc")  # which is the default only from MLflow 3
registry, champion = mlflow.MlflowClient(), f"models:/{registered_name}@champion"
try:
    version = registry.get_registered_model(registered_name).aliases.get("champion")
except mlflow.MlflowException as error:
    if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
        raise
    version = None

is_worse = False
if version:
    theirs = mlflow.pyfunc.load_model(champion).predict(unseen[[prompt_column]])
    guesses = theirs.get("best_guess", theirs.prediction)
    comparison = router.evaluate(unseen.assign(champion=guesses), against="champion")
    ipython.display(comparison)
    figures = comparison.to_dict()
    sign = -1 if figures["metric"] in ("mae", "rmse") else 1
    is_worse = sign * figures["against"]["difference"] < 0

# COMMAND ----------

# DBTITLE 1,Prove a threshold
# A promise that cannot be proven raises here, and the champion stays.
sure = router.threshold(accuracy, data=unseen) if accuracy and not is_worse else None
if sure and version:
    its_promise = registry.get_model_version(registered_name, version).tags.get("promise")
    answers_far_fewer = sure.coverage < theirs.prediction.notna().mean() - 0.1
    is_worse = its_promise == str(accuracy) and answers_far_fewer
sure

# COMMAND ----------

# DBTITLE 1,Register
if is_worse:
    print(f"The new run is worse, so version {version} stays the champion.")
else:
    # A model that does not answer as it was trained raises here, and is not registered.
    registered = router.export("mlflow", name=registered_name, threshold=sure)
    ipython.display(registered)
    version = registered.uri.rpartition("/")[2]
    registry.set_model_version_tag(registered_name, version, "promise", str(accuracy))
    registry.set_registered_model_alias(registered_name, "champion", version)

# COMMAND ----------

# DBTITLE 1,Predict with the champion
if is_worse:
    # In one partition, since each of Spark's workers would load a copy of the model.
    predict = mlflow.pyfunc.spark_udf(spark, champion)
    answered = table.coalesce(1).withColumn("_answer", predict(functions.struct(prompt)))
    predictions, taken = answered, {name.lower() for name in table.columns}
    for name in answered.schema["_answer"].dataType.names:
        free = f"prediction_{name}" if name.lower() in taken else name
        predictions = predictions.withColumn(free, answered["_answer"][name])
    predictions = predictions.drop("_answer")
else:
    predictions = router.predict(table, threshold=sure)
predictions.write.saveAsTable(target, mode="overwrite", overwriteSchema=True)

# COMMAND ----------

dbutils.notebook.exit(f"models:/{registered_name}/{version}")
