#!/usr/bin/env bash
# Starts Ray on one host of a private network. Further arguments go to `ray start`.
#   start.sh head HEAD_IP
#   start.sh worker HEAD_IP OWN_IP
# Workers inherit this environment: export the S3 settings and MLFLOW_TRACKING_URI first.
set -euo pipefail
usage="usage: start.sh head HEAD_IP | start.sh worker HEAD_IP OWN_IP"
role=${1:?$usage} head=${2:?$usage} port=${RAY_PORT:-6379}
: "${RAY_AUTH_TOKEN_PATH:?must name a file that holds the same secret on every host}"
# With its telemetry off, a head would still tell Ray's makers so, unless it has no address to report to.
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=''

case $role in
  head) # The head runs drivers and no workers. Its dashboard is reached through an SSH tunnel.
    exec ray start --head --node-ip-address="$head" --port="$port" --dashboard-host=127.0.0.1 \
      --num-cpus=0 --num-gpus=0 "${@:3}" ;;
  worker)
    exec ray start --address="$head:$port" --node-ip-address="${3:?$usage}" "${@:4}" ;;
  *)
    echo "$usage" >&2
    exit 2 ;;
esac
