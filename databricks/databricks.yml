# From a Unity Catalog table to a registered model and its predictions. See docs/databricks.md.
bundle:
  name: ftmagic-finetune

variables:
  catalog:
    default: main
  schema:
    default: default
  volume:
    description: A Volume in that schema. It must exist.
    default: ftmagic
  node_type:
    description: One GPU. On Azure, Standard_NV36ads_A10_v5; on GCP, g2-standard-8.
    default: g5.2xlarge

artifacts:
  ftmagic:
    type: whl
    path: .
    build: python -m pip wheel --no-deps --wheel-dir dist ..

resources:
  jobs:
    finetune:
      name: ftmagic-finetune
      max_concurrent_runs: 1
      parameters:
        - {name: table, default: ""}
        - {name: prompt_column, default: text}
        - {name: answer_column, default: team}
        - {name: model, default: Qwen/Qwen3-1.7B}
        - {name: epochs, default: auto}
        # Of the rows that are answered. With `none`, every row is, and nothing is promised.
        - {name: accuracy, default: "0.95"}
        - {name: output, default: "/Volumes/${var.catalog}/${var.schema}/${var.volume}/runs"}
        - {name: registered_name, default: "${var.catalog}.${var.schema}.ticket_router"}
        - {name: predictions, default: "${var.catalog}.${var.schema}.ftmagic_predictions"}
      job_clusters:
        - job_cluster_key: gpu
          new_cluster:
            spark_version: 17.3.x-gpu-ml-scala2.13
            node_type_id: ${var.node_type}
            num_workers: 0
            data_security_mode: SINGLE_USER
            spark_conf:
              spark.master: local[*]
              spark.databricks.cluster.profile: singleNode
            custom_tags:
              ResourceClass: SingleNode
      tasks:
        - task_key: finetune
          job_cluster_key: gpu
          notebook_task: {notebook_path: ./finetune.py}
          libraries: [{whl: ./dist/*.whl}]
          # A retry resumes from the Volume, as after a lost spot instance.
          max_retries: 1

targets:
  dev:
    mode: development
    default: true
