FROM python:3.11-slim
COPY constraints.txt /tmp/
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt mlflow psycopg2-binary boto3 \
    && useradd --create-home --uid 1000 mlflow
COPY deploy/mlflow/serve.sh /usr/local/bin/
USER 1000
WORKDIR /home/mlflow
CMD ["serve.sh"]
