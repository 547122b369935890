#!/bin/sh
# An MLflow server that keeps runs in PostgreSQL and passes artifacts on to S3, so that clients need keys to neither.
# It listens on MLFLOW_HOST (127.0.0.1) and MLFLOW_PORT (5000). The database's password comes from PGPASSWORD.
set -eu
: "${MLFLOW_BACKEND_STORE_URI:?such as postgresql+psycopg2://mlflow@HOST/mlflow}"
: "${MLFLOW_ARTIFACTS_DESTINATION:?such as s3://BUCKET/mlflow}"
export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=''
export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false MLFLOW_ENABLE_AI_GATEWAY=false
exec mlflow server
