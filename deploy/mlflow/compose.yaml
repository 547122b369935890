# MLflow on PostgreSQL and your S3 bucket. Export the variables named here, then:
#   docker compose -f deploy/mlflow/compose.yaml up --detach --build
# MLflow has no log-in, so it is published on loopback unless MLFLOW_BIND names an address of a private network.
name: slidelake-mlflow
services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose one}
    volumes: ["runs:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s
      retries: 20
  mlflow:
    build: {context: ../.., dockerfile: deploy/mlflow/Dockerfile}
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
    ports: ["${MLFLOW_BIND:-127.0.0.1}:5000:5000"]
    environment:
      MLFLOW_HOST: 0.0.0.0 # inside the container
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow@postgres/mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose one}
      MLFLOW_ARTIFACTS_DESTINATION: ${MLFLOW_ARTIFACTS_DESTINATION:?such as s3://BUCKET/mlflow}
      # Passed on, where they are set.
      MLFLOW_SERVER_ALLOWED_HOSTS:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_DEFAULT_REGION:
      AWS_ENDPOINT_URL:
volumes:
  runs:
