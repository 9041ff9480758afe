# Databricks notebook source
# MAGIC %md
# MAGIC # An example table
# MAGIC Writes 600 model-written support tickets, unless the table exists already.
# MAGIC The job never runs this notebook: run it yourself to have a table to try the job on.

# COMMAND ----------

dbutils.widgets.text("table", "main.default.ftmagic_tickets")
table = dbutils.widgets.get("table")

# COMMAND ----------

problems = {
    "billing": ["I was charged twice", "my invoice is wrong", "I need a refund", "the price rose"],
    "delivery": ["my parcel is late", "the box came damaged", "tracking is stuck", "nothing came"],
    "account": ["I forgot my password", "I can't log in", "my email changed", "I am locked out"],
}
wordings = ["{}.", "Hello, {}.", "{}, please help.", "Hi! I think {}.", "Sadly {}. What now?"]
endings = ["", " Thank you.", " It is urgent.", " Call me back.", " This is my second message."]
rows = [
    (opening + wording.format(problem) + ending, team)
    for team, examples in problems.items()
    for problem in examples
    for wording in wordings
    for ending in endings
    for opening in ("", "Dear team: ")
]
spark.createDataFrame(rows, "text string, team string").write.mode("ignore").saveAsTable(table)
